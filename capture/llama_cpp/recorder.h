// Turns the nodes of llama.cpp's graphs into taps.
#pragma once

#include <ggml.h>

#include <set>
#include <string>
#include <vector>

#include "../c/layerbisect.h"
#include "pixels.h"

class Recorder {
public:
    // What the graph that is about to run works on.
    enum class Phase { Idle, Tower, Text, ImageRows, Decode };
    Phase phase = Phase::Idle;
    std::string architecture;
    int layers = 0;
    PixelLayout pixel_layout;

    // `taps` is the value of --taps. Nothing is touched until `open`.
    explicit Recorder(std::string taps) : taps_(std::move(taps)) {}
    void open(const std::string &folder, const char *precision);
    void close();

    // These add `decode.` to the name in that phase.
    void append(const std::string &tap, const float *values, size_t rows, size_t width);
    void append(const std::string &tap, const std::vector<int32_t> &ids);
    void append_positions(const int32_t *t, const int32_t *h, const int32_t *w, size_t rows);

    // A cb_eval callback, whose user data is a Recorder.
    static bool on_node(ggml_tensor *node, bool ask, void *recorder);

    bool has(const std::string &tap) const { return written_.count(tap) > 0; }

private:
    std::string tap_of(const ggml_tensor *node) const;
    void record(const std::string &tap, const ggml_tensor *node);
    std::string in_phase(const std::string &tap) const;

    std::string taps_;
    layerbisect_dump dump_{};
    std::set<std::string> written_;
};
