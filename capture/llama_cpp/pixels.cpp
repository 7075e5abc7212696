#include "pixels.h"

#include <ggml-cpp.h>
#include <gguf.h>

namespace {

// Qwen's towers take two frames at a time, in blocks of two by two patches. A still picture is both frames.
constexpr size_t FRAMES = 2, BLOCK = 2;

int64_t key_of_type(const gguf_context *file, const char *name, gguf_type type) {
    const int64_t key = gguf_find_key(file, name);
    return key >= 0 && gguf_get_kv_type(file, key) == type ? key : -1;
}

}  // namespace

PixelLayout::PixelLayout(const std::string &mmproj) {
    const gguf_context_ptr file(gguf_init_from_file(mmproj.c_str(), {true, nullptr}));
    if (!file) return;
    const int64_t type = key_of_type(file.get(), "clip.projector_type", GGUF_TYPE_STRING);
    const int64_t patch = key_of_type(file.get(), "clip.vision.patch_size", GGUF_TYPE_UINT32);
    if (type < 0 || patch < 0) return;
    patch_ = gguf_get_val_u32(file.get(), patch);
    const std::string projector = gguf_get_val_str(file.get(), type);
    if (projector == "idefics3" || projector == "gemma3") order_ = Order::Planes;
    if (projector.rfind("minicpmv4_", 0) == 0) order_ = Order::Strip;
    if (projector.rfind("qwen", 0) == 0 && projector.find("vl_merger") != std::string::npos) order_ = Order::Patches;
}

void PixelLayout::add(std::vector<float> planes, size_t height, size_t width) {
    const bool is_second_frame = order_ == Order::Patches && calls_++ % FRAMES != 0;
    if (order_ != Order::Unknown && !is_second_frame) crops_.push_back({std::move(planes), height, width});
}

std::vector<float> PixelLayout::packed() const {
    std::vector<float> out;
    if (order_ == Order::Strip) append_strip(out);
    for (const Crop &crop : crops_) {
        if (order_ == Order::Planes) out.insert(out.end(), crop.planes.begin(), crop.planes.end());
        if (order_ == Order::Patches) append_patches(crop, out);
    }
    return out;
}

// One line of the patch in the given column of patches.
void PixelLayout::append_line(const Crop &crop, size_t channel, size_t y, size_t column,
                              std::vector<float> &out) const {
    const float *line = &crop.planes[(channel * crop.height + y) * crop.width + column * patch_];
    out.insert(out.end(), line, line + patch_);
}

// The patches of all crops side by side.
void PixelLayout::append_strip(std::vector<float> &out) const {
    for (size_t line = 0; line < 3 * patch_; line++) {
        for (const Crop &crop : crops_) {
            const size_t columns = crop.width / patch_;
            for (size_t at = 0; at < crop.height / patch_ * columns; at++) {
                append_line(crop, line / patch_, at / columns * patch_ + line % patch_, at % columns, out);
            }
        }
    }
}

// A row for each patch: channel, frame, y, x.
void PixelLayout::append_patches(const Crop &crop, std::vector<float> &out) const {
    const size_t across = crop.width / patch_ / BLOCK, down = crop.height / patch_ / BLOCK;
    for (size_t at = 0; at < across * down * BLOCK * BLOCK; at++) {
        const size_t block = at / (BLOCK * BLOCK);
        const size_t row = block / across * BLOCK + at / BLOCK % BLOCK, column = block % across * BLOCK + at % BLOCK;
        for (size_t line = 0; line < 3 * FRAMES * patch_; line++) {
            append_line(crop, line / (FRAMES * patch_), row * patch_ + line % patch_, column, out);
        }
    }
}
