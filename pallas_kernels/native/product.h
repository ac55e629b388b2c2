// x @ weight.T, for float32 x and row-major weights of bfloat16 or float32.
//
// Each result is one dot product, summed in an order that depends only on its length. So its bits do not depend on
// the other rows, on the threads, or on how the weights are stored.
#pragma once

#include "threads.h"
#include "vectors.h"

namespace {

constexpr int kStep = 2 * kLanes;  // Inputs that one load of bfloat16 holds.
constexpr int kTileOutputs = 4;    // A tile's sums stay in registers.
constexpr int kTileRows = kRegisters == 32 ? 6 : 3;
constexpr int kTaskOutputs = 32;           // A task's weights stay in the first cache, or the second.
constexpr int64_t kBlockFloats = 1 << 17;  // A block of rows stays in the second cache.
constexpr int64_t kLeastBlockRows = 48;    // Fewer would not hide the time to read the weights again.

// Rows that meet the same weights.
template <class Weight>
struct Block {
    const float* x;
    int64_t rows;
    const Weight* weight;
    float* out;
};

// Calls `use(first, count)` for tiles of nearly equal size.
template <class Use>
INLINE void for_row_tiles(int64_t rows, const Use& use) {
    for (int64_t first = 0, left = divide_up(rows, kTileRows); left > 0; --left) {
        const int64_t count = divide_up(rows - first, left);
        use(first, count);
        first += count;
    }
}

// Lays each tile out as [step][parity][row][lane], padded with zeros: the order in which `multiply_tile` reads it.
inline void pack_rows(const float* x, int64_t rows, int64_t inputs, float* packed) {
    for_row_tiles(rows, [&](int64_t first, int64_t count) {
        for (int64_t row = 0; row < count; ++row) {
            const float* from = x + (first + row) * inputs;
            float* to = packed + first * round_up(inputs, kStep) + row * kLanes;
            const auto pack_step = [&](const float* step) {
                store(to, load_alternate<0>(step));
                store(to + count * kLanes, load_alternate<1>(step));
                to += count * kStep;
            };
            int64_t input = 0;
            for (; input + kStep <= inputs; input += kStep) pack_step(from + input);
            if (input == inputs) continue;
            float last[kStep] = {};
            std::copy(from + input, from + inputs, last);
            pack_step(last);
        }
    });
}

// Whether a tile's sums, its rows and one vector of weights take every register, so that none is left for a mask.
template <int rows, class Weight>
constexpr bool kIsTight = (rows * (kTileOutputs + 1) + 1 == kRegisters) && std::is_same<Weight, BFloat16>::value;

// An `overlapping` tile needs no mask: it reads the odd weights as the even ones of one place later. So it reads one
// weight past its own.
template <int parity, bool overlapping, int rows, class Weight>
INLINE void accumulate(Floats (&sums)[rows][kTileOutputs], const float* x, const Weight* const (&weights)[kTileOutputs],
                       int64_t input) {
    asm volatile("" : "+r"(input));  // Both parities load the weights, as there is no register to keep them in.
    if constexpr (rows < kTileOutputs) {
        Floats held[rows];
        UNROLLED for (int row = 0; row < rows; ++row) pin<overlapping>(held[row] = load(x + row * kLanes));
        UNROLLED for (int output = 0; output < kTileOutputs; ++output) {
            const Weight* from = weights[output] + input;
            const Floats weight = overlapping ? load_alternate<0>(from + parity) : load_alternate<parity>(from);
            UNROLLED for (int row = 0; row < rows; ++row) {
                pin<overlapping>(sums[row][output] = multiply_add(held[row], weight, sums[row][output]));
            }
        }
    } else {
        Floats held[kTileOutputs];
        UNROLLED for (int output = 0; output < kTileOutputs; ++output) {
            held[output] = load_alternate<parity>(weights[output] + input);
        }
        UNROLLED for (int row = 0; row < rows; ++row) {
            const Floats value = load(x + row * kLanes);
            UNROLLED for (int output = 0; output < kTileOutputs; ++output) {
                sums[row][output] = multiply_add(value, held[output], sums[row][output]);
            }
        }
    }
}

// When all rows fit one tile, memory sets the pace, and it serves several streams faster than one. So each row of
// weights is fetched a little ahead of its use, and then the row that takes its place.
struct FetchEachRow {
    int64_t inputs;

    template <class Weight>
    INLINE void operator()(const Weight* const (&weights)[kTileOutputs], int64_t input) const {
        constexpr int line = 64 / sizeof(Weight);
        int64_t ahead = input + 16 * line;
        if (ahead >= inputs) ahead += (kTileOutputs - 1) * inputs;
        UNROLLED for (int i = 0; i < kTileOutputs; ++i) {
            Prefetcher{reinterpret_cast<uintptr_t>(weights[i]) + ahead * sizeof(Weight), 64}
                .advance<divide_up(kStep, line), kFirstCache>();
        }
    }
};

// With several tiles, arithmetic sets the pace. They fetch the next task's weights, in the fewest instructions.
struct FetchNextTask {
    Prefetcher prefetcher;

    template <class Weight>
    INLINE void operator()(const Weight* const (&)[kTileOutputs], int64_t) {
        prefetcher.advance<divide_up(kTileOutputs * kStep * sizeof(Weight), 64)>();
    }
};

template <int rows, bool overlapping, class Weight, class Fetch>
void multiply_tile(const float* x, const Weight* weight, int64_t inputs, int64_t outputs, float* out,
                   int64_t out_stride, Fetch& shared_fetch) {
    Fetch fetch = shared_fetch;  // A copy stays in registers.
    const Weight* weights[kTileOutputs];
    UNROLLED for (int i = 0; i < kTileOutputs; ++i) weights[i] = weight + std::min<int64_t>(i, outputs - 1) * inputs;
    Floats sums[rows][kTileOutputs];
    UNROLLED for (int i = 0; i < rows * kTileOutputs; ++i) sums[i / kTileOutputs][i % kTileOutputs] = Floats{};
    const int64_t whole = inputs / kStep * kStep;
    if (__builtin_expect(whole < inputs, 0)) {  // Inputs that do not fill a step come first, from a padded copy.
        Weight padded[kTileOutputs][kStep + 1] = {};
        for (int i = 0; i < kTileOutputs; ++i) {
            std::copy_n(weight + std::min<int64_t>(i, outputs - 1) * inputs + whole, inputs - whole, padded[i]);
        }
        const Weight* const copies[kTileOutputs] = {padded[0], padded[1], padded[2], padded[3]};
        accumulate<0, overlapping>(sums, x + whole * rows, copies, 0);
        accumulate<1, overlapping>(sums, x + whole * rows + rows * kLanes, copies, 0);
    }
    for (int64_t input = 0; input < whole; input += kStep, x += rows * kStep) {
        fetch(weights, input);
        accumulate<0, overlapping>(sums, x, weights, input);
        accumulate<1, overlapping>(sums, x + rows * kLanes, weights, input);
    }
    FourFloats found[rows];
    UNROLLED for (int row = 0; row < rows; ++row) found[row] = sum_each(sums[row]);
    if (__builtin_expect(outputs >= kTileOutputs, 1)) {
        UNROLLED for (int row = 0; row < rows; ++row) std::memcpy(out + row * out_stride, &found[row], sizeof *found);
    } else {
        for (int row = 0; row < rows; ++row) std::memcpy(out + row * out_stride, &found[row], outputs * sizeof(float));
    }
    shared_fetch = fetch;
}

// The outputs from `begin` to `end`, for all of a block's rows.
template <class Weight>
void multiply_task(const Block<Weight>& block, const float* packed, int64_t inputs, int64_t outputs, int64_t begin,
                   int64_t end) {
    const auto multiply_tiles = [&](auto fetch) {
        using Fetch = decltype(fetch);
        for_row_tiles(block.rows, [&](int64_t first, int64_t count) {
            with_constant<kTileRows>(count, [&](auto rows) {
                for (int64_t output = begin; output < end; output += kTileOutputs) {
                    const bool has_last_weight = output + kTileOutputs >= outputs;
                    const auto multiply = has_last_weight
                                              ? multiply_tile<rows(), false, Weight, Fetch>
                                              : multiply_tile<rows(), kIsTight<rows(), Weight>, Weight, Fetch>;
                    multiply(packed + first * round_up(inputs, kStep), block.weight + output * inputs, inputs,
                             end - output, block.out + first * outputs + output, outputs, fetch);
                }
            });
        });
    };
    const int64_t tiles = divide_up(block.rows, kTileRows);
    if (tiles == 1) return multiply_tiles(FetchEachRow{inputs});
    const uintptr_t next = reinterpret_cast<uintptr_t>(block.weight) + (begin + kTaskOutputs) * inputs * sizeof(Weight);
    const uintptr_t stride = divide_up(std::min<int64_t>(64, kTileOutputs * kStep * sizeof(Weight)), tiles);
    multiply_tiles(FetchNextTask{{next, stride}});
}

// `block_at(i)` gives each of `blocks` blocks, which have at most `rows` rows.
template <class BlockAt>
void multiply_blocks(const Pool& pool, int64_t blocks, int64_t rows, int64_t inputs, int64_t outputs,
                     const BlockAt& block_at) {
    const int64_t per_block = divide_up(outputs, kTaskOutputs);
    const int64_t cost = blocks * (rows + 4) * inputs * outputs;  // Reading a weight costs about four rows.
    in_parallel(pool, blocks * per_block, cost, rows * round_up(inputs, kStep), [&](Tasks& tasks, float* packed) {
        for (int64_t task = 0, packed_block = -1; tasks.next(task);) {
            const int64_t index = task / per_block, begin = task % per_block * kTaskOutputs;
            const auto block = block_at(index);
            if (std::exchange(packed_block, index) != index) pack_rows(block.x, block.rows, inputs, packed);
            multiply_task(block, packed, inputs, outputs, begin, std::min(begin + kTaskOutputs, outputs));
        }
    });
}

// x [rows, in], weight [*out, in] -> [rows, *out]
template <class Weight>
void product(const Call& call) {
    const Array &x = call.arguments[0], &weight = call.arguments[1];
    const int64_t inputs = x.shape[x.rank - 1], rows = x.vectors(), outputs = weight.vectors();
    const int64_t even = divide_up(rows, divide_up(rows, std::max(kLeastBlockRows, kBlockFloats / inputs)));
    const int64_t size = std::min(rows, round_up(even, kTileRows));
    multiply_blocks(call.pool, divide_up(rows, size), size, inputs, outputs, [&](int64_t index) {
        const int64_t first = index * size;
        return Block<Weight>{x.as<float>() + first * inputs, std::min(size, rows - first), weight.as<Weight>(),
                             call.results[0].as<float>() + first * outputs};
    });
}

// tiles [tiles, rows, in], weights [E, out, in], groups [tiles], used [] -> [tiles, rows, out]
template <class Weight>
void grouped_product(const Call& call) {
    const Array &tiles = call.arguments[0], &weights = call.arguments[1];
    const int64_t rows = tiles.shape[1], inputs = tiles.shape[2], outputs = weights.shape[1];
    const int64_t used = std::clamp<int64_t>(*call.arguments[3].as<int32_t>(), 0, tiles.shape[0]);
    float* out = call.results[0].as<float>();
    std::fill(out + used * rows * outputs, out + tiles.shape[0] * rows * outputs, 0.0F);
    multiply_blocks(call.pool, used, rows, inputs, outputs, [&](int64_t index) {
        const int64_t group = std::clamp<int64_t>(call.arguments[2].as<int32_t>()[index], 0, weights.shape[0] - 1);
        return Block<Weight>{tiles.as<float>() + index * rows * inputs, rows,
                             weights.as<Weight>() + group * outputs * inputs, out + index * rows * outputs};
    });
}

}  // namespace
