// What the text model is fed, and llama.cpp's own way to make it.
#pragma once

#include <llama.h>
#include <mtmd.h>

#include <array>
#include <vector>

#include "options.h"

// Neighbouring rows that are all ids or all embeddings, as a llama.cpp batch must be.
struct Span {
    std::vector<llama_token> ids;
    std::array<std::vector<llama_pos>, 3> planes;
    // Where the model `keeps_time_last`: each image row's place in the cache, which is not its time.
    std::vector<llama_pos> slots;
    bool is_image = false;
    // For each image row its `pooled` row, then its deepstack rows. Made from `chunk` where there is one.
    std::vector<float> rows;
    const mtmd_input_chunk *chunk = nullptr;
};

struct Prompt {
    std::vector<Span> spans;
    std::vector<llama_token> decode_ids;
    llama_pos next_position = 0;
    // Added to every position that the rope sees, which changes no attention. It puts tokens beyond the `slots`.
    llama_pos offset = 0;
    llama_token image_id = LLAMA_TOKEN_NULL;
    mtmd::input_chunks_ptr chunks;  // what the spans point into

    size_t rows() const;
};

// `vision` is null without pictures.
Prompt tokenize(const Options &options, const llama_model *model, mtmd_context *vision);

// llama.cpp gives image rows no id, but the reference's `ids` hold a placeholder for each.
// The first of these gives LLAMA_TOKEN_NULL for a model that has none, and the second refuses it.
llama_token find_placeholder(const Options &options, const llama_model *model);
llama_token placeholder(const Options &options, const llama_model *model);

// Empty if the model's file has no such key.
std::string metadata(const llama_model *model, const std::string &key);

// Whether the rope reads the time of image rows from the fourth plane of a batch, as MiniCPM-V 4.7's does.
bool keeps_time_last(const llama_model *model);
