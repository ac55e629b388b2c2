// Attention in which each query sees one span of keys, and its gradient.
//
// Each lane of a vector is one query. Neighbouring queries have nearly the same span, and only that is visited, so a
// row of many short samples costs what they would cost alone.
#pragma once

#include <cmath>
#include <limits>

#include "threads.h"
#include "vectors.h"

namespace {

// queries [B, H, M, Dk], keys [B, H, S, Dk], values [B, H, S, Dv], first [B, M], last [B, M], and then others.
class SpanAttention {
public:
    explicit SpanAttention(const Call& call)
        : call_(call),
          heads_(call.arguments[0].shape[1]),
          queries_(call.arguments[0].shape[2]),
          slots_(call.arguments[1].shape[2]),
          key_size_(call.arguments[1].shape[3]),
          value_size_(call.arguments[2].shape[3]) {}

    // -> out [B, H, M, Dv], lse [B, H, M]
    void forward() const {
        const int64_t groups = divide_up(queries_, kLanes);
        share(all_heads() * groups, [&](int64_t task, Floats* scratch) {
            forward(group_at(task / groups, task % groups * kLanes), scratch);
        });
    }

    // The others are lse [B, H, M], d_out [B, H, M, Dv] and shift [B, H, M]. -> d_queries, d_keys, d_values
    // A head is one task, so that its sums have the same order in any number of threads.
    void backward() const {
        share(all_heads(), [&](int64_t head, Floats* scratch) {
            std::fill_n(result(1) + head * slots_ * key_size_, slots_ * key_size_, 0.0F);
            std::fill_n(result(2) + head * slots_ * value_size_, slots_ * value_size_, 0.0F);
            for (int64_t query = 0; query < queries_; query += kLanes) backward(group_at(head, query), scratch);
        });
    }

private:
    static constexpr int kAtOnce = 8;  // Independent sums, to hide the latency of an addition.
    static constexpr int kBlock = 32;  // Slots that are worked on while they are in the first cache.

    // A vector of queries, and the slots that any of them sees. Spare lanes see none.
    struct Group {
        int64_t query, lanes, slot, slots;  // The places of its first query and slot, over all heads, and their counts.
        Ints first, last;                   // Counted from `slot`.

        Ints sees(int64_t at) const { return (first <= static_cast<int32_t>(at)) & (static_cast<int32_t>(at) <= last); }
    };

    int64_t all_heads() const { return call_.arguments[0].shape[0] * heads_; }
    const float* argument(int index) const { return call_.arguments[index].as<float>(); }
    float* result(int index) const { return call_.results[index].as<float>(); }

    template <class Work>
    void share(int64_t count, const Work& work) const {
        const int64_t channels = key_size_ + value_size_, cost = all_heads() * queries_ * slots_ * channels;
        in_parallel(call_.pool, count, cost, (2 * channels + slots_) * kLanes, [&](Tasks& tasks, float* scratch) {
            for (int64_t task = 0; tasks.next(task);) work(task, reinterpret_cast<Floats*>(scratch));
        });
    }

    Group group_at(int64_t head, int64_t query) const {
        const int64_t lanes = std::min<int64_t>(kLanes, queries_ - query), place = head / heads_ * queries_ + query;
        const int32_t *first = call_.arguments[3].as<int32_t>() + place,
                      *last = call_.arguments[4].as<int32_t>() + place;
        const auto within = [&](int64_t slot) {
            return static_cast<int32_t>(std::clamp<int64_t>(slot, 0, slots_ - 1));
        };
        const int32_t begin = within(*std::min_element(first, first + lanes));
        const int32_t end = std::max(begin, within(*std::max_element(last, last + lanes))) + 1;
        Group group{head * queries_ + query, lanes, head * slots_ + begin, end - begin, Ints{}, ~Ints{}};
        for (int lane = 0; lane < lanes; ++lane) {
            group.first[lane] = within(first[lane]) - begin;
            group.last[lane] = within(last[lane]) - begin;
        }
        return group;
    }

    void forward(const Group& group, Floats* scratch) const {
        Floats *queries = scratch, *out = queries + key_size_, *weights = out + value_size_;
        to_lanes(argument(0), group, key_size_, queries);
        multiply(argument(1) + group.slot * key_size_, group.slots, key_size_, queries, weights);
        Floats peak = splat(std::numeric_limits<float>::lowest()), total = {};
        for (int64_t i = 0; i < group.slots; ++i) peak = larger(peak, group.sees(i) ? weights[i] : peak);
        for (int64_t i = 0; i < group.slots; ++i) {
            total += weights[i] = group.sees(i) ? exponential(weights[i] - peak) : Floats{};
        }
        std::fill_n(out, value_size_, Floats{});
        for (int64_t at = 0; at < group.slots; at += kBlock) {
            const int64_t count = std::min<int64_t>(kBlock, group.slots - at);
            add_to_lanes(argument(2) + (group.slot + at) * value_size_, count, value_size_, weights + at, out);
        }
        for (int64_t channel = 0; channel < value_size_; ++channel) out[channel] /= total > 0 ? total : splat(1);
        from_lanes(out, group, value_size_, result(0));
        for (int lane = 0; lane < group.lanes; ++lane)
            result(1)[group.query + lane] = peak[lane] + std::log(total[lane]);
    }

    void backward(const Group& group, Floats* scratch) const {
        Floats *queries = scratch, *d_queries = queries + key_size_, *d_out = d_queries + key_size_, lse, shift;
        to_lanes(argument(0), group, key_size_, queries);
        to_lanes(argument(5), group, 1, &lse);
        to_lanes(argument(6), group, value_size_, d_out);
        to_lanes(argument(7), group, 1, &shift);
        std::fill_n(d_queries, key_size_, Floats{});
        for (int64_t at = 0; at < group.slots; at += kBlock) {
            const int64_t count = std::min<int64_t>(kBlock, group.slots - at), slot = group.slot + at;
            Floats weights[kBlock], d_scores[kBlock];
            multiply(argument(1) + slot * key_size_, count, key_size_, queries, weights);
            multiply(argument(2) + slot * value_size_, count, value_size_, d_out, d_scores);
            for (int i = 0; i < count; ++i) {
                weights[i] = group.sees(at + i) ? exponential(weights[i] - lse) : Floats{};
                d_scores[i] = weights[i] * (d_scores[i] - shift);
            }
            add_to_lanes(argument(1) + slot * key_size_, count, key_size_, d_scores, d_queries);
            add_to_slots(argument(0), group, key_size_, d_scores, count, result(1) + slot * key_size_);
            add_to_slots(argument(6), group, value_size_, weights, count, result(2) + slot * value_size_);
        }
        from_lanes(d_queries, group, key_size_, result(0));
    }

    static void to_lanes(const float* by_query, const Group& group, int64_t size, Floats* lanes) {
        std::fill_n(lanes, size, Floats{});
        for (int lane = 0; lane < group.lanes; ++lane) {
            for (int64_t i = 0; i < size; ++i) lanes[i][lane] = by_query[(group.query + lane) * size + i];
        }
    }

    static void from_lanes(const Floats* lanes, const Group& group, int64_t size, float* by_query) {
        for (int lane = 0; lane < group.lanes; ++lane) {
            for (int64_t i = 0; i < size; ++i) by_query[(group.query + lane) * size + i] = lanes[i][lane];
        }
    }

    // Calls `use(first, count)` for runs that cover `total` things. Each count is a constant, kAtOnce or 1.
    template <class Use>
    static INLINE void in_runs(int64_t total, const Use& use) {
        int64_t first = 0;
        for (; first + kAtOnce <= total; first += kAtOnce) use(first, std::integral_constant<int, kAtOnce>());
        for (; first < total; ++first) use(first, std::integral_constant<int, 1>());
    }

    // products [count] = slots [count, size] times lanes [size]
    static void multiply(const float* slots, int64_t count, int64_t size, const Floats* lanes, Floats* products) {
        in_runs(count, [&](int64_t first, auto constant) {
            constexpr int run = constant;
            Floats sums[run] = {};
            for (int64_t channel = 0; channel < size; ++channel) {
                const float* column = slots + first * size + channel;
                UNROLLED for (int i = 0; i < run; ++i) sums[i] =
                    multiply_add(splat(column[i * size]), lanes[channel], sums[i]);
            }
            UNROLLED for (int i = 0; i < run; ++i) products[first + i] = sums[i];
        });
    }

    // lanes [size] += weights [count] times slots [count, size]
    static void add_to_lanes(const float* slots, int64_t count, int64_t size, const Floats* weights, Floats* lanes) {
        in_runs(size, [&](int64_t first, auto constant) {
            constexpr int run = constant;
            Floats sums[run];
            UNROLLED for (int i = 0; i < run; ++i) sums[i] = lanes[first + i];
            for (int64_t slot = 0; slot < count; ++slot) {
                const float* row = slots + slot * size + first;
                UNROLLED for (int i = 0; i < run; ++i) sums[i] = multiply_add(splat(row[i]), weights[slot], sums[i]);
            }
            UNROLLED for (int i = 0; i < run; ++i) lanes[first + i] = sums[i];
        });
    }

    // slots [count, size] += the sum over lanes of weights [count] times the group's rows of by_query [size]
    static void add_to_slots(const float* by_query, const Group& group, int64_t size, const Floats* weights,
                             int64_t count, float* slots) {
        const float *rows = by_query + group.query * size, *each = reinterpret_cast<const float*>(weights);
        const int64_t whole = size / kLanes * kLanes;
        in_runs(count, [&](int64_t first, auto constant) {
            constexpr int run = constant;
            for (int64_t channel = 0; channel < whole; channel += kLanes) {
                float* to = slots + first * size + channel;
                Floats sums[run];
                UNROLLED for (int i = 0; i < run; ++i) sums[i] = load(to + i * size);
                for (int lane = 0; lane < group.lanes; ++lane) {
                    const Floats row = load(rows + lane * size + channel);
                    UNROLLED for (int i = 0; i < run; ++i) sums[i] =
                        multiply_add(splat(each[(first + i) * kLanes + lane]), row, sums[i]);
                }
                UNROLLED for (int i = 0; i < run; ++i) store(to + i * size, sums[i]);
            }
        });
        for (int64_t channel = whole; channel < size; ++channel) {
            for (int64_t slot = 0; slot < count; ++slot) {
                for (int lane = 0; lane < group.lanes; ++lane) {
                    slots[slot * size + channel] += weights[slot][lane] * rows[lane * size + channel];
                }
            }
        }
    }

    const Call& call_;
    const int64_t heads_, queries_, slots_, key_size_, value_size_;
};

}  // namespace
