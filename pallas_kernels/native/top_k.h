// The largest log-probabilities of each row of logits.
#pragma once

#include <cmath>

#include "threads.h"
#include "vectors.h"

namespace {

inline void top_of_row(const float* logits, int64_t size, int64_t count, float* best, int32_t* columns) {
    Floats peaks = splat(-INFINITY), totals = {};
    for_vectors(logits, size, -INFINITY, [&](Floats values, int64_t) { peaks = larger(peaks, values); });
    const Floats peak = fold<1>(peaks, larger);
    for_vectors(logits, size, -INFINITY, [&](Floats values, int64_t) { totals += exponential(values - peak); });
    const float log_total = std::log(fold<1>(totals, add)[0]);
    int64_t found = 0;
    std::fill_n(best, count, -INFINITY);
    for_vectors(logits, size, -INFINITY, [&](Floats values, int64_t place) {
        const Floats log_probs = values - peak - log_total;
        if (!(fold<1>(log_probs, larger)[0] > best[count - 1])) return;
        for (int lane = 0; lane < kLanes; ++lane) {
            if (!(log_probs[lane] > best[count - 1])) continue;
            int64_t rank = std::min(found++, count - 1);
            for (; rank > 0 && best[rank - 1] < log_probs[lane]; --rank) {
                best[rank] = best[rank - 1];
                columns[rank] = columns[rank - 1];
            }
            best[rank] = log_probs[lane];
            columns[rank] = static_cast<int32_t>(place + lane);
        }
    });
    // The rest tie at minus infinity, so they are the lowest columns that are left.
    for (int64_t column = 0; found < count; ++column) {
        if (std::find(columns, columns + found, column) == columns + found || column >= size) {
            columns[found++] = static_cast<int32_t>(std::min(column, size - 1));
        }
    }
}

// logits [rows, C] -> values [rows, count], columns [rows, count]
inline void top_k(const Call& call) {
    const Array& logits = call.arguments[0];
    const int64_t rows = logits.shape[0], size = logits.shape[1], count = call.results[0].shape[1];
    in_parallel(call.pool, rows, 32 * rows * size, 0, [&](Tasks& tasks, float*) {
        for (int64_t row = 0; tasks.next(row);) {
            top_of_row(logits.as<float>() + row * size, size, count, call.results[0].as<float>() + row * count,
                       call.results[1].as<int32_t>() + row * count);
        }
    });
}

}  // namespace
