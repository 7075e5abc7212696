// A loaded llama.cpp model, and how rows are fed to it.
#pragma once

#include <llama-cpp.h>
#include <mtmd.h>

#include "prompt.h"
#include "recorder.h"

class Engine {
public:
    // Loads the model and reads all input. The dump is not touched before `run`.
    explicit Engine(const Options &options);
    void run();
    size_t rows() const { return prompt_.rows(); }

private:
    void load_model();
    void load_vision();
    bool sees_ahead(const Span &span) const;
    void make_context();
    const char *precision() const;

    void encode(Span &span);
    void record_inputs(const Span &span);
    void feed(const Span &span);
    void feed_batch(const Span &span, size_t start, size_t count);
    void record_head(size_t count);
    void decode();
    void point_out_missing_taps() const;

    const Options options_;
    Recorder recorder_;
    llama_model_ptr model_;
    mtmd::context_ptr vision_;
    llama_context_ptr context_;
    Prompt prompt_;
    size_t width_ = 0, input_width_ = 0;  // they differ by the deepstack rows
    llama_token choice_ = 0;              // the argmax of the latest row
};
