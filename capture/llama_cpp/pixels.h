// llama.cpp feeds each crop as three planes. The `pixels` tap has the order of transformers' processor.
#pragma once

#include <string>
#include <vector>

class PixelLayout {
public:
    PixelLayout() = default;
    explicit PixelLayout(const std::string &mmproj);

    // Takes the input of one convolution.
    void add(std::vector<float> planes, size_t height, size_t width);

    // Empty if the order of this projector's processor isn't known.
    std::vector<float> packed() const;

private:
    struct Crop {
        std::vector<float> planes;
        size_t height, width;
    };
    enum class Order { Unknown, Planes, Strip, Patches };

    void append_line(const Crop &crop, size_t channel, size_t y, size_t column, std::vector<float> &out) const;
    void append_strip(std::vector<float> &out) const;
    void append_patches(const Crop &crop, std::vector<float> &out) const;

    Order order_ = Order::Unknown;
    size_t patch_ = 1, calls_ = 0;
    std::vector<Crop> crops_;
};
