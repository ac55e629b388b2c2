// The largest numbers of each row, or the largest of its log-softmax. The lower column wins a tie.
#pragma once

#include <cmath>

#include "threads.h"
#include "vectors.h"

namespace {

inline Floats largest(const float* row, int64_t size) {
    Floats peaks = splat(-INFINITY);
    for_vectors(row, size, -INFINITY, [&](Floats values, int64_t) { peaks = larger(peaks, values); });
    return fold<1>(peaks, larger);
}

inline void top_of_row(const float* row, int64_t size, bool as_log_probs, int64_t count, float* best,
                       int32_t* columns) {
    Floats peak = {}, totals = {};
    if (as_log_probs) {
        peak = largest(row, size);
        for_vectors(row, size, -INFINITY, [&](Floats values, int64_t) { totals += exponential(values - peak); });
    }
    const float log_total = as_log_probs ? std::log(fold<1>(totals, add)[0]) : 0;
    int64_t found = 0;
    std::fill_n(best, count, -INFINITY);
    for_vectors(row, size, -INFINITY, [&](Floats values, int64_t place) {
        const Floats scores = values - peak - log_total;
        if (!(fold<1>(scores, larger)[0] > best[count - 1])) return;
        for (int lane = 0; lane < kLanes; ++lane) {
            if (!(scores[lane] > best[count - 1])) continue;
            int64_t rank = std::min(found++, count - 1);
            for (; rank > 0 && best[rank - 1] < scores[lane]; --rank) {
                best[rank] = best[rank - 1];
                columns[rank] = columns[rank - 1];
            }
            best[rank] = scores[lane];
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

// [..., C] -> values [..., count], columns [..., count]
inline void top_k(const Call& call) {
    const Array& in = call.arguments[0];
    const int64_t size = in.shape[in.rank - 1], count = call.results[0].shape[in.rank - 1];
    in_parallel(call.pool, in.vectors(), 32 * in.vectors() * size, 0, [&](Tasks& tasks, float*) {
        for (int64_t row = 0; tasks.next(row);) {
            top_of_row(in.as<float>() + row * size, size, call.integer("as_log_probs"), count,
                       call.results[0].as<float>() + row * count, call.results[1].as<int32_t>() + row * count);
        }
    });
}

// A row with a NaN gives its last column.
inline int64_t argmax_of_row(const float* row, int64_t size) {
    const Floats peak = largest(row, size);
    Ints lanes, first = Ints{} + static_cast<int32_t>(size - 1), has_nan = {};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    for_vectors(row, size, -INFINITY, [&](Floats values, int64_t place) {
        const Ints columns = values == peak ? lanes + static_cast<int32_t>(place) : first;
        first = columns < first ? columns : first;
        has_nan |= values != values;
    });
    int64_t column = size - 1;
    for (int lane = 0; lane < kLanes; ++lane) {
        if (has_nan[lane]) return size - 1;
        column = std::min<int64_t>(column, first[lane]);
    }
    return column;
}

// [..., C] -> [...]
inline void argmax(const Call& call) {
    const Array& in = call.arguments[0];
    const int64_t size = in.shape[in.rank - 1];
    in_parallel(call.pool, in.vectors(), 8 * in.vectors() * size, 0, [&](Tasks& tasks, float*) {
        for (int64_t row = 0; tasks.next(row);) {
            call.results[0].as<int32_t>()[row] = static_cast<int32_t>(argmax_of_row(in.as<float>() + row * size, size));
        }
    });
}

}  // namespace
