#include "engine.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "given.h"

namespace {

using Phase = Recorder::Phase;

llama_flash_attn_type flash_attention(const Options &options) {
    if (options.flash_attention == "auto") return LLAMA_FLASH_ATTN_TYPE_AUTO;
    return options.flash_attention == "on" ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
}

void show_progress(size_t done, size_t rows) {
    if (!isatty(STDERR_FILENO)) return;
    if (done < rows) std::fprintf(stderr, "\rrow %zu of %zu", done, rows);
    else std::fputs("\r\033[K", stderr);
}

}  // namespace

Engine::Engine(const Options &options) : options_(options), recorder_(options.taps) {
    load_model();
    if (!options.images.empty()) load_vision();
    const bool is_given = !options.inputs_from.empty();
    prompt_ = is_given ? read_inputs(options, model_.get()) : tokenize(options, model_.get(), vision_.get());
    require(rows() > 0, "--prompt gives no tokens");
    if (options.taps == "layers" || options.taps == "all") make_context();
}

void Engine::load_model() {
    static ggml_backend_dev_t no_devices[] = {nullptr};
    llama_model_params settings = llama_model_default_params();
    settings.n_gpu_layers = options_.gpu_layers;
    if (options_.gpu_layers == 0) settings.devices = no_devices;
    model_.reset(llama_model_load_from_file(options_.model.c_str(), settings));
    require(model_ != nullptr, options_.model + ": llama.cpp can't load it as a model");
    recorder_.architecture = metadata(model_.get(), "general.architecture");
    recorder_.layers = llama_model_n_layer(model_.get());
    width_ = static_cast<size_t>(llama_model_n_embd(model_.get()));
    input_width_ = static_cast<size_t>(llama_model_n_embd_inp(model_.get()));
}

void Engine::load_vision() {
    mtmd_context_params settings = mtmd_context_params_default();
    settings.use_gpu = options_.gpu_layers > 0;
    settings.n_threads = options_.threads;
    settings.flash_attn_type = flash_attention(options_);
    settings.warmup = false;
    settings.cb_eval = Recorder::on_node;
    settings.cb_eval_user_data = &recorder_;
    vision_.reset(mtmd_init_from_file(options_.mmproj.c_str(), model_.get(), settings));
    require(vision_ && mtmd_support_vision(vision_.get()),
            options_.mmproj + ": llama.cpp can't load it as this model's tower");
    recorder_.pixel_layout = PixelLayout(options_.mmproj);
}

// Whether the rows of a picture attend to each other in both directions. Rows from a dump come with no tower to ask.
bool Engine::sees_ahead(const Span &span) const {
    if (span.chunk) return mtmd_decode_use_non_causal(vision_.get(), span.chunk);
    return span.is_image && recorder_.architecture == "gemma3";
}

void Engine::make_context() {
    for (const Span &span : prompt_.spans) {
        require(!sees_ahead(span) || span.ids.size() <= static_cast<size_t>(options_.ubatch),
                "--ubatch-size must hold a whole picture for this model: " + std::to_string(span.ids.size()) + " rows");
    }
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = static_cast<uint32_t>(rows() + static_cast<size_t>(options_.decode));
    settings.n_batch = settings.n_ubatch = static_cast<uint32_t>(options_.ubatch);
    settings.n_threads = settings.n_threads_batch = options_.threads;
    settings.flash_attn_type = flash_attention(options_);
    settings.rope_freq_base = options_.rope_base;
    settings.rope_freq_scale = options_.rope_scale;
    settings.cb_eval = Recorder::on_node;
    settings.cb_eval_user_data = &recorder_;
    context_.reset(llama_init_from_model(model_.get(), settings));
    require(context_ != nullptr, options_.model + ": llama.cpp can't make a context for it");
}

const char *Engine::precision() const {
    const std::string type = metadata(model_.get(), "general.file_type");
    if (type.empty()) return nullptr;
    switch (std::atoi(type.c_str())) {
        case LLAMA_FTYPE_ALL_F32:  // the KV cache is f16 even then
        case LLAMA_FTYPE_MOSTLY_F16:
            return "f16";
        case LLAMA_FTYPE_MOSTLY_BF16:
            return "bf16";
        case LLAMA_FTYPE_MOSTLY_Q8_0:
            return "q8";
        default:
            return "q4";
    }
}

void Engine::run() {
    recorder_.open(options_.dump, precision());
    size_t done = 0;
    for (Span &span : prompt_.spans) {
        show_progress(done, rows());
        if (span.chunk) encode(span);
        record_inputs(span);
        if (context_) feed(span);
        done += span.ids.size();
    }
    show_progress(done, rows());
    if (const auto pixels = recorder_.pixel_layout.packed(); !pixels.empty())
        recorder_.append("pixels", pixels.data(), pixels.size(), 1);
    if (context_) decode();
    recorder_.close();
    point_out_missing_taps();
}

void Engine::point_out_missing_taps() const {
    const auto look_for = [&](const std::string &tap, int count, const char *reason) {
        std::string missing;
        for (int index = 0; index < count; index++) {
            std::string name = tap;
            if (const size_t mark = name.find('#'); mark != std::string::npos) name.replace(mark, 1, std::to_string(index));
            if (!recorder_.has(name)) missing += (missing.empty() ? "" : ", ") + name;
        }
        if (!missing.empty()) std::fprintf(stderr, "note: did not get %s: %s\n", missing.c_str(), reason);
    };
    const char *const unnamed = "this model's graph has no node of the usual name";
    const bool has_tower = vision_ && options_.taps != "pixels";
    look_for("pixels", vision_ != nullptr, "the order in which transformers packs them is not known for this projector");
    look_for("vision.embed", has_tower, unnamed);
    look_for("vision.layer.#.out", has_tower, unnamed);
    if (!context_) return;
    look_for("embed", 1, unnamed);
    look_for("layer.#.out", recorder_.layers, unnamed);
    look_for("final_norm", 1, unnamed);
    for (const char *block : {"layer.#.attn", "layer.#.mlp"})
        look_for(block, options_.taps == "all" ? recorder_.layers : 0, "no node is known to be that block's output");
}

void Engine::encode(Span &span) {
    recorder_.phase = Phase::Tower;
    require(mtmd_encode_chunk(vision_.get(), span.chunk) == 0, options_.mmproj + ": llama.cpp failed to run the tower");
    const float *rows = mtmd_get_output_embd(vision_.get());
    if (options_.taps != "pixels") span.rows.assign(rows, rows + span.ids.size() * input_width_);
}

void Engine::record_inputs(const Span &span) {
    recorder_.append("ids", span.ids);
    recorder_.append_positions(span.planes[0].data(), span.planes[1].data(), span.planes[2].data(), span.ids.size());
    for (size_t row = 0; !span.rows.empty() && row < span.ids.size(); row++) {
        const float *values = &span.rows[row * input_width_];
        if (context_) recorder_.append("embed", values, 1, width_);
        for (size_t set = 0; span.ids[row] == prompt_.image_id && set < input_width_ / width_; set++)
            recorder_.append(set == 0 ? "pooled" : "deepstack." + std::to_string(set - 1), values + set * width_, 1, width_);
    }
}

void Engine::feed(const Span &span) {
    recorder_.phase = span.is_image ? Phase::ImageRows : Phase::Text;
    if (sees_ahead(span)) llama_set_causal_attn(context_.get(), false);
    const size_t step = static_cast<size_t>(options_.ubatch);
    for (size_t start = 0; start < span.ids.size(); start += step)
        feed_batch(span, start, std::min(step, span.ids.size() - start));
    if (sees_ahead(span)) llama_set_causal_attn(context_.get(), true);
}

// Asks for the logits of every row, or the last layer would keep only some. mtmd's own helper asks for none.
void Engine::feed_batch(const Span &span, size_t start, size_t count) {
    std::vector<llama_pos> positions;  // M-RoPE models read four planes for image rows; all else reads the first
    for (const auto &plane : span.planes)
        positions.insert(positions.end(), plane.data() + start, plane.data() + start + count);
    for (llama_pos &position : positions) position += prompt_.offset;
    positions.resize(4 * count);
    if (!span.slots.empty()) {
        std::copy_n(positions.data(), count, positions.data() + 3 * count);
        std::copy_n(span.slots.data() + start, count, positions.data());
    }
    std::vector<int8_t> wanted(count, 1);
    llama_batch batch{};
    batch.n_tokens = static_cast<int32_t>(count);
    if (span.is_image) batch.embd = const_cast<float *>(&span.rows[start * input_width_]);
    else batch.token = const_cast<llama_token *>(&span.ids[start]);
    batch.pos = positions.data();
    batch.logits = wanted.data();
    require(llama_decode(context_.get(), batch) == 0, options_.model + ": llama.cpp refused a batch");
    record_head(count);
}

void Engine::record_head(size_t count) {
    const size_t vocabulary = static_cast<size_t>(llama_vocab_n_tokens(llama_model_get_vocab(model_.get())));
    const float *logits = llama_get_logits(context_.get());
    std::vector<llama_token> choices;
    for (const float *row = logits; row < logits + count * vocabulary; row += vocabulary) {
        choices.push_back(static_cast<llama_token>(std::max_element(row, row + vocabulary) - row));
    }
    if (options_.taps == "all") recorder_.append("logits", logits, count, vocabulary);
    recorder_.append("argmax", choices);
    choice_ = choices.back();
}

void Engine::decode() {
    recorder_.phase = Phase::Decode;
    for (size_t step = 0; step < static_cast<size_t>(options_.decode); step++) {
        Span span;
        span.ids = {step < prompt_.decode_ids.size() ? prompt_.decode_ids[step] : choice_};
        span.planes.fill({prompt_.next_position++});
        record_inputs(span);
        feed_batch(span, 0, 1);
    }
}
