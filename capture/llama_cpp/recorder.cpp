#include "recorder.h"

#include <ggml-backend.h>

#include <map>
#include <regex>

#include "options.h"

namespace {

// llama.cpp calls the node of layer N `name-N`. Where one tensor has several names, it keeps the last.
const std::map<std::string, std::string> TEXT_NODES = {
    {"embd", "embed"},        {"inp_scaled", "embed"},       {"model.input_embed", "embed"},
    {"l_out", "layer.#.out"}, {"result_norm", "final_norm"},
    {"ffn_moe_logits", "layer.#.router"},
    {"ffn_moe_topk", "layer.#.experts"},
};
const std::map<std::string, std::string> BLOCK_NODES = {{"attn_out", "layer.#.attn"}, {"ffn_out", "layer.#.mlp"}};
const std::map<std::string, std::string> TOWER_NODES = {
    {"pos_embed", "vision.embed"},
    {"inp_pos_emb", "vision.embed"},
    {"layer_out", "vision.layer.#.out"},
};

std::string look_up(const std::map<std::string, std::string> &nodes, const std::string &name) {
    const size_t dash = name.rfind('-');
    const auto found = nodes.find(name.substr(0, dash));
    if (found == nodes.end()) return "";
    const std::string layer = dash == std::string::npos ? "" : name.substr(dash + 1);
    std::string tap = found->second;
    const size_t mark = tap.find('#');
    // Views and copies of a node are called `name-N (view)`.
    if ((mark == std::string::npos) != layer.empty() || layer.find_first_not_of("0123456789") != std::string::npos)
        return "";
    return layer.empty() ? tap : tap.replace(mark, 1, layer);
}

// A graph's inputs never reach the callback, so the pixels are found as an operand of the patch embedding.
const ggml_tensor *pixels_of(const ggml_tensor *node) {
    const ggml_tensor *operand = node->src[1];
    return operand && std::string(operand->name).find("inp_raw") != std::string::npos ? operand : nullptr;
}

// Only for architectures whose blocks add their last product straight to the residual.
std::string block_tap(const ggml_tensor *node, const std::string &architecture) {
    if (architecture == "llama") return look_up(BLOCK_NODES, node->name);
    const bool is_dense_qwen = architecture.rfind("qwen", 0) == 0 && architecture.find("moe") == std::string::npos;
    if (!is_dense_qwen || node->op != GGML_OP_MUL_MAT) return "";
    // These graphs leave the product unnamed, so it goes by its matrix.
    static const std::regex matrix(R"(blk\.(\d+)\.(attn_output|ssm_out|(ffn_down))\.weight)");
    std::cmatch found;
    if (!std::regex_search(node->src[0]->name, found, matrix)) return "";
    return "layer." + found.str(1) + (found[3].matched ? ".mlp" : ".attn");
}

// The rows of a view may lie apart.
template <typename Value = float>
std::vector<Value> values_of(const ggml_tensor *node) {
    const size_t width = static_cast<size_t>(node->ne[0]), rows = static_cast<size_t>(ggml_nrows(node));
    std::vector<Value> values(rows * width);
    for (size_t row = 0; row < rows; row++) {
        ggml_backend_tensor_get(node, &values[row * width], row * node->nb[1], width * sizeof(Value));
    }
    return values;
}

}  // namespace

void Recorder::open(const std::string &folder, const char *precision) {
    layerbisect_open(&dump_, folder.c_str(), precision);
    require(!dump_.error[0], dump_.error);
}

void Recorder::close() {
    layerbisect_close(&dump_);
    require(!dump_.error[0], dump_.error);
}

std::string Recorder::in_phase(const std::string &tap) const { return phase == Phase::Decode ? "decode." + tap : tap; }

// None of these throws, because they may run inside ggml. A failure is remembered, and `close` reports it.
void Recorder::append(const std::string &tap, const float *values, size_t rows, size_t width) {
    written_.insert(tap);
    layerbisect_append(&dump_, in_phase(tap).c_str(), LAYERBISECT_F32, values, rows, width);
}

void Recorder::append(const std::string &tap, const std::vector<int32_t> &ids) {
    layerbisect_append(&dump_, in_phase(tap).c_str(), LAYERBISECT_I32, ids.data(), ids.size(), 1);
}

void Recorder::append_positions(const int32_t *t, const int32_t *h, const int32_t *w, size_t rows) {
    layerbisect_append_positions(&dump_, in_phase("positions").c_str(), t, h, w, rows);
}

std::string Recorder::tap_of(const ggml_tensor *node) const {
    if (phase == Phase::Idle) return "";
    if (phase == Phase::Tower && pixels_of(node)) return "pixels";
    if (node->type != GGML_TYPE_F32 && node->type != GGML_TYPE_I32) return "";
    if (architecture.rfind("gemma", 0) == 0 && std::string(node->name) == "embd") return "";  // not scaled yet
    // The graph renames the last layer's l_out.
    if (std::string(node->name) == "h_pre_norm") return "layer." + std::to_string(layers - 1) + ".out";
    const std::string tap = look_up(phase == Phase::Tower ? TOWER_NODES : TEXT_NODES, node->name);
    if (tap.empty() && phase != Phase::Tower && taps_ == "all") return block_tap(node, architecture);
    // Image rows are fed as they are, so their `embed` is written from the input.
    return tap == "embed" && phase == Phase::ImageRows ? "" : tap;
}

void Recorder::record(const std::string &tap, const ggml_tensor *node) {
    if (tap == "pixels") {
        const ggml_tensor *crop = pixels_of(node);
        const std::vector<float> batch = values_of(crop);
        const size_t height = static_cast<size_t>(crop->ne[1]), width = static_cast<size_t>(crop->ne[0]);
        for (const float *one = batch.data(); one < batch.data() + batch.size(); one += 3 * height * width)
            pixel_layout.add({one, one + 3 * height * width}, height, width);
        return;
    }
    const size_t rows = static_cast<size_t>(ggml_nrows(node)), width = static_cast<size_t>(node->ne[0]);
    if (node->type == GGML_TYPE_I32) {
        layerbisect_append(&dump_, in_phase(tap).c_str(), LAYERBISECT_I32, values_of<int32_t>(node).data(), rows, width);
    } else {
        append(tap, values_of(node).data(), rows, width);
    }
}

bool Recorder::on_node(ggml_tensor *node, bool ask, void *recorder) {
    Recorder &self = *static_cast<Recorder *>(recorder);
    const std::string tap = self.tap_of(node);
    if (ask) return !tap.empty();
    if (!tap.empty()) self.record(tap, node);
    return self.taps_ != "pixels";  // false ends the graph
}
