// The calls of libmtmd that differ between build 9222 and commit f5e6915c2. Overloads pick the one that the headers have.
#pragma once

#include <mtmd-helper.h>
#include <mtmd.h>

#include <string>

namespace releases {

inline mtmd_bitmap *load(mtmd_bitmap *(*from_file)(mtmd_context *, const char *), mtmd_context *vision,
                         const char *file) {
    return from_file(vision, file);
}

// The options are those of videos, which are not read here.
template <typename Wrapper, typename Settings>
mtmd_bitmap *load(Wrapper (*from_file)(const mtmd_context *, const char *, bool, Settings), mtmd_context *vision,
                  const char *file) {
    const Wrapper loaded = from_file(vision, file, false, Settings{});
    return loaded.video_ctx ? nullptr : loaded.bitmap;
}

template <typename Text>
auto set_length(Text &input, size_t length, int) -> decltype(void(input.text_len)) {
    input.text_len = length;
}

template <typename Text>
void set_length(Text &, size_t, long) {}

}  // namespace releases

// Null if the file is no picture or sound.
inline mtmd_bitmap *load_bitmap(mtmd_context *vision, const std::string &file) {
    return releases::load(mtmd_helper_bitmap_init_from_file, vision, file.c_str());
}

// The fields are set by name, since a newer one lies between the older ones.
inline mtmd_input_text input_text(const std::string &text, bool add_special) {
    mtmd_input_text input{};
    input.text = text.c_str();
    input.add_special = add_special;
    input.parse_special = true;
    releases::set_length(input, text.size(), 0);
    return input;
}
