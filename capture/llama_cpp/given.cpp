#include "given.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

namespace {

// Empty if there is no such file. Otherwise it must hold `count` values, unless that is 0.
template <typename Value>
std::vector<Value> read_tap(const Options &options, const std::string &name, size_t count = 0) {
    const auto path = std::filesystem::path(options.inputs_from) / name;
    if (!std::filesystem::is_regular_file(path)) return {};
    const size_t bytes = std::filesystem::file_size(path);
    require(bytes % sizeof(Value) == 0 && (count == 0 || bytes == count * sizeof(Value)),
            path.string() + ": its size doesn't fit the dump's ids and this model's width");
    std::vector<Value> values(bytes / sizeof(Value));
    std::ifstream file(path, std::ios::binary);
    file.read(reinterpret_cast<char *>(values.data()), static_cast<std::streamsize>(bytes));
    require(file.good(), path.string() + ": can't be read");
    return values;
}

std::vector<llama_token> read_ids(const Options &options, const llama_model *model, const std::string &name) {
    const auto ids = read_tap<llama_token>(options, name);
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    require(std::all_of(ids.begin(), ids.end(), [&](llama_token id) { return id >= 0 && id < vocabulary; }),
            options.inputs_from + "/" + name + ": has ids outside this model's vocabulary");
    return ids;
}

// `pooled`, then as many deepstack sets as the model takes.
std::vector<std::vector<float>> read_image_rows(const Options &options, const llama_model *model, size_t rows) {
    const int width = llama_model_n_embd(model);
    std::vector<std::vector<float>> sets;
    for (int set = 0; rows > 0 && set < llama_model_n_embd_inp(model) / width; set++) {
        const std::string name = set == 0 ? "pooled.f32" : "deepstack." + std::to_string(set - 1) + ".f32";
        sets.push_back(read_tap<float>(options, name, rows * static_cast<size_t>(width)));
        require(!sets.back().empty(),
                options.inputs_from + ": has no " + name + "; dump it with --taps inputs or more");
    }
    return sets;
}

// A token can have only one position, which must also be beyond all that are in the cache. MiniCPM-V 4.7 gives the
// tokens between its tiles three, so the rows up to the last of those are fed as embeddings.
size_t end_of_canvas(const std::vector<llama_pos> &positions) {
    const size_t rows = positions.size() / 3;
    size_t end = rows;
    while (end > 0 && positions[end - 1] == positions[rows + end - 1] && positions[end - 1] == positions[2 * rows + end - 1])
        end--;
    return end;
}

std::vector<float> read_embed(const Options &options, size_t count) {
    auto embed = read_tap<float>(options, "embed.f32", count);
    require(!embed.empty(), options.inputs_from + ": has no embed.f32; dump it with --taps layers");
    return embed;
}

}  // namespace

Prompt read_inputs(const Options &options, const llama_model *model) {
    require(!std::filesystem::exists(options.inputs_from + "/.unfinished"), options.inputs_from + ": is unfinished");
    const auto ids = read_ids(options, model, "ids.i32");
    require(!ids.empty(), options.inputs_from + ": has no ids.i32; --inputs-from wants a dump of reference or probe");
    const auto positions = read_tap<llama_pos>(options, "positions.i32", 3 * ids.size());
    const bool has_picture = std::count(ids.begin(), ids.end(), find_placeholder(options, model)) > 0 ||
                             !read_tap<float>(options, "pooled.f32").empty();
    const llama_token image_id = has_picture ? placeholder(options, model) : LLAMA_TOKEN_NULL;
    const auto sets =
        read_image_rows(options, model, static_cast<size_t>(std::count(ids.begin(), ids.end(), image_id)));
    require(has_picture != sets.empty(), options.inputs_from + ": no id is the image placeholder; pass --image-token");

    Prompt prompt;
    prompt.image_id = image_id;
    prompt.decode_ids = read_ids(options, model, "decode.ids.i32");
    const size_t width = static_cast<size_t>(llama_model_n_embd(model));
    const size_t canvas_end = keeps_time_last(model) ? end_of_canvas(positions) : 0;
    const auto embed = canvas_end > 0 ? read_embed(options, ids.size() * width) : std::vector<float>();
    for (size_t row = 0, image_row = 0; row < ids.size(); row++) {
        const bool is_image = ids[row] == image_id || row < canvas_end;
        if (prompt.spans.empty() || prompt.spans.back().is_image != is_image)
            prompt.spans.emplace_back().is_image = is_image;
        Span &span = prompt.spans.back();
        span.ids.push_back(ids[row]);
        for (size_t plane = 0; plane < 3; plane++) {
            span.planes[plane].push_back(positions.empty() ? static_cast<llama_pos>(row)
                                                           : positions[plane * ids.size() + row]);
            prompt.next_position = std::max(prompt.next_position, span.planes[plane].back() + 1);
        }
        if (row < canvas_end) {
            span.slots.push_back(static_cast<llama_pos>(row));
            span.rows.insert(span.rows.end(), embed.data() + row * width, embed.data() + (row + 1) * width);
            prompt.offset = std::max(0, static_cast<llama_pos>(canvas_end) - span.planes[0].back());
            continue;
        }
        if (!is_image) continue;
        for (const auto &set : sets)
            span.rows.insert(span.rows.end(), set.data() + image_row * width, set.data() + (image_row + 1) * width);
        image_row++;
    }
    return prompt;
}
