#include "options.h"

#include <algorithm>
#include <filesystem>
#include <sstream>
#include <thread>

const char *const USAGE = R"(Runs a model in llama.cpp and writes a layerbisect dump.

usage: llama-capture MODEL.gguf INPUT --dump DIR [OPTIONS]

input, one of:
  --prompt TEXT        one user turn, after the pictures, through llama.cpp's built-in chat template
      --raw            skip the template and the start token; <__media__> marks each picture
      --image FILE     a picture; repeatable; needs --mmproj
      --mmproj FILE    the tower and projector
  --inputs-from DUMP   the ids, positions, image rows and decode ids of a dump: tests the text model alone

options:
  --taps SET           pixels (stops before the tower), inputs (stops after it), layers (default) or all
  --decode N           run N greedy steps as well
  --image-token TEXT   the token that image rows replace (default: <|image_pad|>, <image_soft_token> or <image>)
  --ubatch-size N      rows in a micro-batch (default: 512)
  --gpu-layers N       layers to offload (default: 0, which keeps everything on the CPU)
  --flash-attn MODE    on, off or auto (default)
  --threads N, --rope-freq-base X, --rope-freq-scale X     as in llama-cli
  --verbose            show llama.cpp's log

examples:
  llama-capture model.gguf --inputs-from ref/ --dump ours/
  llama-capture model.gguf --mmproj mmproj.gguf --image photo.jpg --prompt "Describe it." --dump ours/
)";

namespace {

template <typename Number>
Number number(const std::string &flag, const std::string &text, Number least, Number most) {
    std::istringstream stream(text);
    Number value{};
    std::ostringstream problem;
    problem << flag << " wants a number from " << least << " to " << most;
    require(stream >> value && stream.eof() && value >= least && value <= most, problem.str());
    return value;
}

std::string one_of(const std::string &flag, const std::string &text, const std::vector<std::string> &choices) {
    std::string listed;
    for (const std::string &choice : choices) listed += (listed.empty() ? "" : ", ") + choice;
    require(std::count(choices.begin(), choices.end(), text) > 0, flag + " wants one of " + listed);
    return text;
}

std::string file(const std::string &path) {
    require(std::filesystem::is_regular_file(path), path + ": there is no such file");
    return path;
}

void check(const Options &options) {
    require(!options.model.empty(), "MODEL.gguf is missing (see --help)");
    require(!options.dump.empty(), "--dump wants a folder");
    require(options.prompt.empty() != options.inputs_from.empty(), "give either --prompt or --inputs-from");
    require(options.images.empty() || options.inputs_from.empty(), "--image can't be used with --inputs-from");
    require(options.images.empty() || !options.mmproj.empty(), "--image needs --mmproj");
    std::error_code absent;
    require(!std::filesystem::equivalent(options.dump, options.inputs_from, absent),
            "--dump would replace the dump that --inputs-from reads; give it another folder");
}

}  // namespace

Options parse_options(const std::vector<std::string> &words) {
    Options options;
    options.threads = static_cast<int>(std::clamp(std::thread::hardware_concurrency(), 1u, 16u));
    for (size_t at = 0; at < words.size(); at++) {
        const std::string &flag = words[at];
        const auto value = [&] {
            require(++at < words.size(), flag + " wants a value");
            return words[at];
        };
        if (flag == "--help" || flag == "-h") options.help = true;
        else if (flag == "--prompt") options.prompt = value();
        else if (flag == "--raw") options.raw = true;
        else if (flag == "--image") options.images.push_back(file(value()));
        else if (flag == "--mmproj") options.mmproj = file(value());
        else if (flag == "--inputs-from") options.inputs_from = value();
        else if (flag == "--dump") options.dump = value();
        else if (flag == "--taps") options.taps = one_of(flag, value(), {"pixels", "inputs", "layers", "all"});
        else if (flag == "--decode") options.decode = number(flag, value(), 0, 100'000);
        else if (flag == "--image-token") options.image_token = value();
        else if (flag == "--ubatch-size") options.ubatch = number(flag, value(), 1, 100'000);
        else if (flag == "--gpu-layers") options.gpu_layers = number(flag, value(), 0, 100'000);
        else if (flag == "--flash-attn") options.flash_attention = one_of(flag, value(), {"on", "off", "auto"});
        else if (flag == "--threads") options.threads = number(flag, value(), 1, 512);
        else if (flag == "--rope-freq-base") options.rope_base = number(flag, value(), 1.0f, 1e12f);
        else if (flag == "--rope-freq-scale") options.rope_scale = number(flag, value(), 1e-4f, 1e4f);
        else if (flag == "--verbose") options.verbose = true;
        else if (options.model.empty() && flag.rfind('-', 0) != 0) options.model = file(flag);
        else require(false, flag + " is not an option (see --help)");
    }
    if (!options.help) check(options);
    return options;
}
