// Finding, writing and moving the slots of a paged cache.
#pragma once

#include "threads.h"
#include "vectors.h"

namespace {

// A pool [G, P, heads, page_size, width] with its table [B, entries].
struct Pages {
    float* data;
    const int32_t* table;
    int64_t count, heads, page_size, width, entries, rows_per_group;

    Pages(const Array& pool, const Array& page_table)
        : data(pool.as<float>()),
          table(page_table.as<int32_t>()),
          count(pool.shape[1]),
          heads(pool.shape[2]),
          page_size(pool.shape[3]),
          width(pool.shape[4]),
          entries(page_table.shape[1]),
          rows_per_group(page_table.shape[0] / pool.shape[0]) {}

    int64_t slots() const { return entries * page_size; }
    int64_t head_stride() const { return page_size * width; }

    // Null for a slot that the table does not reach, or whose page is not in the pool.
    float* find(int64_t row, int64_t head, int64_t slot) const {
        const int64_t page = slot >= 0 && slot < slots() ? table[row * entries + slot / page_size] : -1;
        if (page < 0 || page >= count) return nullptr;
        return data + ((row / rows_per_group * count + page) * heads + head) * head_stride() + slot % page_size * width;
    }
};

// pool, table, keys [B, T, heads, Dk], values [B, T, heads, Dv], start [B] -> the same pool
inline void write_slots(const Call& call) {
    const Pages pages(call.results[0], call.arguments[1]);
    const Array &keys = call.arguments[2], &values = call.arguments[3];
    const int64_t length = keys.shape[1], key_size = keys.shape[3], value_size = values.shape[3];
    for (int64_t token = 0; token < keys.shape[0] * length; ++token) {
        const int64_t row = token / length;
        float* slot = pages.find(row, 0, call.arguments[4].as<int32_t>()[row] + token % length);
        for (int64_t head = 0; slot && head < pages.heads; ++head) {
            float* to = slot + head * pages.head_stride();
            const int64_t from = token * pages.heads + head;
            // Where the two overlap, the key wins.
            std::copy_n(values.as<float>() + from * value_size, value_size, to + pages.width - value_size);
            std::copy_n(keys.as<float>() + from * key_size, key_size, to);
        }
    }
}

// table, prefix [B], path [B, L], pools... -> the same pools. A path rises, so no slot is read after it was replaced.
inline void gather_path(const Call& call) {
    const Array& path = call.arguments[2];
    const int64_t rows = path.shape[0], length = path.shape[1], pools = static_cast<int64_t>(call.results.size());
    const int64_t cost = 16 * pools * rows * length * call.results[0].shape[2] * call.results[0].shape[4];
    in_parallel(call.pool, pools, cost, 0, [&](Tasks& tasks, float*) {
        for (int64_t index = 0; tasks.next(index);) {
            const Pages pages(call.results[index], call.arguments[0]);
            for (int64_t place = 0; place < rows * length; ++place) {
                const int64_t row = place / length, prefix = call.arguments[1].as<int32_t>()[row];
                const float* from = pages.find(row, 0, prefix + path.as<int32_t>()[place]);
                float* to = pages.find(row, 0, prefix + place % length);
                for (int64_t head = 0; from && to && from != to && head < pages.heads; ++head) {
                    std::copy_n(from + head * pages.head_stride(), pages.width, to + head * pages.head_stride());
                }
            }
        }
    });
}

}  // namespace
