// The command line.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

struct Options {
    std::string model, mmproj, dump, prompt, inputs_from, image_token;
    std::vector<std::string> images;
    std::string taps = "layers", flash_attention = "auto";
    bool raw = false, verbose = false, help = false;
    int ubatch = 512, decode = 0, gpu_layers = 0, threads = 0;
    float rope_base = 0, rope_scale = 0;  // 0 takes the model's
};

extern const char *const USAGE;

// Like everything in this program, it throws std::runtime_error with a message that names the flag or file.
Options parse_options(const std::vector<std::string> &words);

inline void require(bool holds, const std::string &problem) {
    if (!holds) throw std::runtime_error(problem);
}
