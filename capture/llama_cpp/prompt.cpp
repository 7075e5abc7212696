#include "prompt.h"

#include <algorithm>

#include "releases.h"

namespace {

std::vector<llama_token> ids_of(const llama_model *model, const std::string &text, bool add_start) {
    std::vector<llama_token> ids(text.size() + 8);
    const int count = llama_tokenize(llama_model_get_vocab(model), text.data(), static_cast<int>(text.size()),
                                     ids.data(), static_cast<int>(ids.size()), add_start, true);
    ids.resize(static_cast<size_t>(std::max(count, 0)));
    return ids;
}

std::string render(const Options &options, const llama_model *model) {
    const std::string marker = mtmd_default_marker();
    std::string text = options.prompt;
    if (text.find(marker) == std::string::npos) {
        for (size_t count = 0; count < options.images.size(); count++) text = marker + text;
    }
    if (options.raw) return text;
    const llama_chat_message message{"user", text.c_str()};
    const char *form = llama_model_chat_template(model, nullptr);
    std::string rendered(text.size() + 4096, '\0');
    const int room = static_cast<int>(rendered.size());
    const int length = form ? llama_chat_apply_template(form, &message, 1, true, rendered.data(), room) : -1;
    require(length >= 0 && length <= room,
            options.model + ": libllama doesn't know its chat template; write the turn out and pass --raw");
    return rendered.substr(0, static_cast<size_t>(length));
}

void add_text(Prompt &prompt, std::vector<llama_token> ids) {
    Span span;
    span.ids = std::move(ids);
    for (size_t row = 0; row < span.ids.size(); row++, prompt.next_position++) {
        for (auto &plane : span.planes) plane.push_back(prompt.next_position);
    }
    prompt.spans.push_back(std::move(span));
}

// MiniCPM-V 4.7's chunk also holds the tokens between its tiles. libmtmd gives no ids for them, but their number tells.
void name_separators(Span &span, const llama_model *model) {
    static const char *const AFTER_OVERVIEW[] = {"</image>", "</image><slice>", ""};
    static const char *const AFTER_SLICE[] = {"</slice>", "</slice><slice>", "</slice>\n<slice>"};
    const auto is_separator = [&](size_t row) { return row < span.ids.size() && span.planes[0][row] == span.slots[row]; };
    for (size_t row = 0, runs = 0; row < span.ids.size(); row++) {
        size_t length = 0;
        while (is_separator(row + length)) length++;
        if (length == 0) continue;
        const auto ids = ids_of(model, length > 3 ? "" : (runs++ == 0 ? AFTER_OVERVIEW : AFTER_SLICE)[length - 1], false);
        require(ids.size() == length, "--image: libmtmd puts other tokens between the tiles than MiniCPM-V 4.7 has");
        for (const llama_token id : ids) span.ids[row++] = id;
    }
}

void add_picture(Prompt &prompt, const mtmd_input_chunk *chunk, const llama_model *model, bool has_planes) {
    const llama_pos start = prompt.next_position;
    add_text(prompt, std::vector<llama_token>(mtmd_input_chunk_get_n_tokens(chunk), prompt.image_id));
    Span &span = prompt.spans.back();
    span.is_image = true;
    span.chunk = chunk;
    const bool has_slots = has_planes && keeps_time_last(model);
    for (size_t row = 0; has_planes && row < span.ids.size(); row++) {
        const auto at = mtmd_image_tokens_get_decoder_pos(mtmd_input_chunk_get_tokens_image(chunk), start, row);
        const uint32_t planes[] = {has_slots ? at.z : at.t, at.y, at.x};
        for (size_t plane = 0; plane < 3; plane++) span.planes[plane][row] = static_cast<llama_pos>(planes[plane]);
        if (has_slots) span.slots.push_back(static_cast<llama_pos>(at.t));
    }
    if (has_slots) name_separators(span, model);
    prompt.next_position = start + mtmd_input_chunk_get_n_pos(chunk);
}

mtmd::input_chunks_ptr split_at_pictures(const Options &options, const std::string &text, mtmd_context *vision) {
    mtmd::bitmaps pictures;
    for (const std::string &file : options.images) {
        mtmd_bitmap *picture = load_bitmap(vision, file);
        require(picture && !mtmd_bitmap_is_audio(picture), file + ": llama.cpp can't read it as a picture");
        pictures.entries.emplace_back(picture);
    }
    mtmd::input_chunks_ptr chunks(mtmd_input_chunks_init());
    const mtmd_input_text input = input_text(text, !options.raw);
    const int failure = mtmd_tokenize(vision, chunks.get(), &input, pictures.c_ptr().data(), options.images.size());
    require(failure != 1,
            "--prompt must have one " + std::string(mtmd_default_marker()) + " for each --image, or none");
    require(failure == 0, "--image: llama.cpp can't preprocess the pictures");
    return chunks;
}

}  // namespace

llama_token find_placeholder(const Options &options, const llama_model *model) {
    std::vector<std::string> names = {"<|image_pad|>", "<image_soft_token>", "<image>"};
    if (!options.image_token.empty()) names = {options.image_token};
    for (const std::string &name : names) {
        if (const auto ids = ids_of(model, name, false); ids.size() == 1) return ids[0];
    }
    return LLAMA_TOKEN_NULL;
}

llama_token placeholder(const Options &options, const llama_model *model) {
    const llama_token id = find_placeholder(options, model);
    require(id != LLAMA_TOKEN_NULL, "--image-token wants the text of the one token that image rows replace");
    return id;
}

std::string metadata(const llama_model *model, const std::string &key) {
    char value[64] = "";
    llama_model_meta_val_str(model, key.c_str(), value, sizeof value);
    return value;
}

bool keeps_time_last(const llama_model *model) {
    return metadata(model, metadata(model, "general.architecture") + ".rope.section_order") == "zyxt";
}

size_t Prompt::rows() const {
    size_t count = 0;
    for (const Span &span : spans) count += span.ids.size();
    return count;
}

Prompt tokenize(const Options &options, const llama_model *model, mtmd_context *vision) {
    Prompt prompt;
    const std::string text = render(options, model);
    if (!vision) {
        add_text(prompt, ids_of(model, text, !options.raw));
        return prompt;
    }
    prompt.image_id = placeholder(options, model);
    prompt.chunks = split_at_pictures(options, text, vision);
    for (size_t index = 0; index < mtmd_input_chunks_size(prompt.chunks.get()); index++) {
        const mtmd_input_chunk *chunk = mtmd_input_chunks_get(prompt.chunks.get(), index);
        if (mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_TEXT) {
            size_t count = 0;
            const llama_token *ids = mtmd_input_chunk_get_tokens_text(chunk, &count);
            require(std::count(ids, ids + count, LLAMA_TOKEN_NULL) == 0,
                    options.model + ": its vocabulary lacks a token that libmtmd puts around pictures");
            add_text(prompt, {ids, ids + count});
        } else {
            add_picture(prompt, chunk, model, mtmd_decode_use_mrope(vision));
        }
    }
    return prompt;
}
