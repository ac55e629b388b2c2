// The small steps between a layer's products.
#pragma once

#include <cmath>

#include "threads.h"
#include "vectors.h"

namespace {

// Calls `use(row)` for rows of `size` numbers.
template <class Use>
void for_rows(const Call& call, int64_t rows, int64_t size, const Use& use) {
    constexpr int64_t kTaskRows = 8, kCostOfNumber = 4;
    in_parallel(call.pool, divide_up(rows, kTaskRows), kCostOfNumber * rows * size, 0, [&](Tasks& tasks, float*) {
        for (int64_t task = 0; tasks.next(task);) {
            for (int64_t row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) use(row);
        }
    });
}

// Sets `out` to `combine` of the vectors at the same place in each of `rows`.
template <class Combine, class... Rows>
INLINE void map_vectors(float* out, int64_t size, const Combine& combine, const Rows*... rows) {
    int64_t place = 0;
    for (; place + kLanes <= size; place += kLanes) store(out + place, combine(load(rows + place)...));
    if (place == size) return;
    const Floats last = combine(load_first(rows + place, size - place, 0)...);
    std::memcpy(out + place, &last, (size - place) * sizeof(float));
}

// x [..., size], weight [size] -> [..., size]
inline void rms_norm(const Call& call) {
    const int64_t size = call.arguments[1].shape[0];
    const auto eps = static_cast<float>(call.number("eps"));
    for_rows(call, call.arguments[0].vectors(), size, [&](int64_t row) {
        const float* x = call.arguments[0].as<float>() + row * size;
        Floats squares = {};
        for_vectors(x, size, 0, [&](Floats values, int64_t) { squares = multiply_add(values, values, squares); });
        const float scale = 1 / std::sqrt(fold<1>(squares, add)[0] / static_cast<float>(size) + eps);
        const auto scaled = [&](Floats values, Floats weight) { return weight * (values * scale); };
        map_vectors(call.results[0].as<float>() + row * size, size, scaled, x, call.arguments[1].as<float>());
    });
}

// heads [..., B, T, H, 2 * half], cos and sin [B, T, 1, half] -> the shape of heads
inline void rotate_halves(const Call& call) {
    const Array& in = call.arguments[0];
    const int64_t heads = in.shape[in.rank - 2], half = call.arguments[1].shape[3], waves = call.arguments[1].vectors();
    const auto new_first = [](Floats a, Floats b, Floats cos, Floats sin) { return a * cos - b * sin; };
    const auto new_second = [](Floats a, Floats b, Floats cos, Floats sin) { return b * cos + a * sin; };
    for_rows(call, in.vectors() / heads, heads * 2 * half, [&](int64_t token) {
        const float* cos = call.arguments[1].as<float>() + token % waves * half;
        const float* sin = call.arguments[2].as<float>() + token % waves * half;
        for (int64_t head = token * heads; head < (token + 1) * heads; ++head) {
            const float* x = in.as<float>() + head * 2 * half;
            float* out = call.results[0].as<float>() + head * 2 * half;
            map_vectors(out, half, new_first, x, x + half, cos, sin);
            map_vectors(out + half, half, new_second, x, x + half, cos, sin);
        }
    });
}

// gate and up [..., 2, size] -> [..., size]
inline void swiglu(const Call& call) {
    const Array& out = call.results[0];
    const int64_t size = out.shape[out.rank - 1];
    const auto gated = [](Floats gate, Floats up) {
        const Floats small = exponential(gate < 0 ? gate : -gate);
        return gate * ((gate < 0 ? small : splat(1)) / (1 + small)) * up;
    };
    for_rows(call, out.vectors(), 4 * size, [&](int64_t row) {
        const float* gate = call.arguments[0].as<float>() + row * 2 * size;
        map_vectors(out.as<float>() + row * size, size, gated, gate, gate + size);
    });
}

}  // namespace
