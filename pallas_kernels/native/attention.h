// Tree attention over pages, with a running softmax.
//
// Each lane of a vector is one query, and all of them share a KV head. Keys and values are read as they lie, one
// number at a time, so any head size works and nothing is summed across lanes.
#pragma once

#include <numeric>

#include "pages.h"

namespace {

constexpr int kBlockSlots = 32;  // The softmax is brought up to date after so many, while they are in the first cache.
constexpr int kChains = 8;       // Independent sums, to hide the latency of an addition.
constexpr float kMasked = -1e30F;

class RunningSoftmax {
public:
    // `queries` [key_size] are scaled already. `out` [value_size] is where the weighted values add up.
    RunningSoftmax(const Floats* queries, int64_t key_size, Floats* out, int64_t value_size, int64_t width)
        : queries_(queries), out_(out), key_size_(key_size), value_size_(value_size), width_(width) {
        std::fill_n(out, value_size, Floats{});
    }

    void add_sinks(Floats logits) {
        peak_ = logits;
        total_ = splat(1);
    }

    // Some lane must see the slot: one that none sees may hold NaN, which a weight of zero would not hide.
    INLINE void add(const float* slot, Ints is_seen) {
        slots_[count_] = slot;
        is_seen_[count_] = is_seen;
        if (++count_ == kBlockSlots) add_block();
    }

    // Where the block after the present one probably begins. It is fetched while the present one is worked on.
    void expect(const float* slot) { upcoming_ = reinterpret_cast<uintptr_t>(slot ? slot : slots_[0]); }

    // Returns what `out` must be divided by.
    Floats finish() {
        if (count_) add_block();
        return total_;
    }

private:
    void add_block() {
        Floats weights[kBlockSlots];
        Prefetcher prefetcher{upcoming_, kChains * sizeof(float)};
        std::fill(slots_ + count_, slots_ + round_up(count_, kChains), slots_[0]);
        for (int first = 0; first < count_; first += kChains) score(slots_ + first, weights + first, prefetcher);
        Floats peak = peak_;
        for (int i = 0; i < count_; ++i) peak = larger(peak, is_seen_[i] ? weights[i] : splat(kMasked));
        const Floats decay = exponential(peak_ - peak);
        peak_ = peak;
        Floats total = total_ * decay;
        for (int i = 0; i < count_; ++i) total += weights[i] = is_seen_[i] ? exponential(weights[i] - peak) : Floats{};
        total_ = total;
        int64_t channel = 0;
        for (; channel + kChains <= value_size_; channel += kChains)
            add_values<kChains>(channel, weights, decay, prefetcher);
        for (; channel < value_size_; ++channel) add_values<1>(channel, weights, decay, prefetcher);
        count_ = 0;
    }

    INLINE void score(const float* const* slots, Floats* scores, Prefetcher& prefetcher) const {
        Floats sums[kChains];
        UNROLLED for (int i = 0; i < kChains; ++i) sums[i] = Floats{};
        for (int64_t channel = 0; channel < key_size_; ++channel) {
            const Floats query = queries_[channel];
            prefetcher.advance<1>();
            UNROLLED for (int i = 0; i < kChains; ++i) sums[i] = multiply_add(splat(slots[i][channel]), query, sums[i]);
        }
        UNROLLED for (int i = 0; i < kChains; ++i) scores[i] = sums[i];
    }

    template <int channels>
    INLINE void add_values(int64_t first, const Floats* weights, Floats decay, Prefetcher& prefetcher) {
        Floats sums[channels];
        UNROLLED for (int i = 0; i < channels; ++i) sums[i] = out_[first + i] * decay;
        for (int slot = 0; slot < count_; ++slot) {
            const float* values = slots_[slot] + width_ - value_size_ + first;
            prefetcher.advance<1>();
            UNROLLED for (int i = 0; i < channels; ++i) sums[i] =
                multiply_add(splat(values[i]), weights[slot], sums[i]);
        }
        UNROLLED for (int i = 0; i < channels; ++i) out_[first + i] = sums[i];
    }

    Floats peak_ = splat(kMasked), total_ = {};
    Ints is_seen_[kBlockSlots];
    const float* slots_[kBlockSlots] = {};
    uintptr_t upcoming_ = 0;
    const Floats* queries_;
    Floats* out_;
    int64_t key_size_, value_size_, width_;
    int count_ = 0;
};

// queries [B, T, Hq, Dk], pool, table, prefix [B], mask [B, T, N], first [B, T] or none, sinks [B, Hq] or none
// -> [B, T, Hq, Dv]. Of the prefix, a query sees the slots from its `first` on, and those below `keep_first`.
class TreeAttention {
public:
    explicit TreeAttention(const Call& call)
        : call_(call),
          queries_(call.arguments[0]),
          mask_(call.arguments[4]),
          pages_(call.arguments[1], call.arguments[2]),
          length_(queries_.shape[1]),
          group_(queries_.shape[2] / pages_.heads),
          key_size_(queries_.shape[3]),
          value_size_(call.results[0].shape[3]),
          keep_first_(call.integer("keep_first")),
          scale_(static_cast<float>(call.number("scale"))),
          prefix_(call.arguments[3].as<int32_t>()),
          first_(call.integer("has_window") ? call.arguments[5].as<int32_t>() : nullptr),
          sinks_(call.integer("has_sinks") ? call.arguments.back().as<float>() : nullptr) {}

    void run() const {
        const int64_t rows = queries_.shape[0], vectors = divide_up(length_ * group_, kLanes);
        const int64_t slots = std::accumulate(prefix_, prefix_ + rows, rows * mask_.shape[2]);
        const int64_t per_row = pages_.heads * vectors, channels = key_size_ + value_size_;
        const int64_t cost = slots * per_row * channels * kLanes;
        in_parallel(call_.pool, rows * per_row, cost, channels * kLanes, [&](Tasks& tasks, float* scratch) {
            for (int64_t task = 0; tasks.next(task);) {
                attend(task / per_row, task % per_row / vectors, task % vectors * kLanes,
                       reinterpret_cast<Floats*>(scratch));
            }
        });
    }

private:
    // One vector of a KV head's queries, which are numbered by token and then by head. Spare lanes see what the last
    // does.
    void attend(int64_t row, int64_t head, int64_t first_query, Floats* scratch) const {
        const int64_t lanes = std::min<int64_t>(kLanes, length_ * group_ - first_query), heads = queries_.shape[2];
        int64_t tokens[kLanes], places[kLanes];
        Floats *queries = scratch, *out = scratch + key_size_, sinks = {};
        for (int lane = 0; lane < kLanes; ++lane) {
            const int64_t query = first_query + std::min<int64_t>(lane, lanes - 1),
                          own_head = head * group_ + query % group_;
            tokens[lane] = row * length_ + query / group_;
            places[lane] = tokens[lane] * heads + own_head;
            sinks[lane] = sinks_ ? sinks_[row * heads + own_head] : 0;
        }
        std::fill_n(queries, key_size_, Floats{});
        for (int lane = 0; lane < lanes; ++lane) {
            const float* from = queries_.as<float>() + places[lane] * key_size_;
            for (int64_t channel = 0; channel < key_size_; ++channel) queries[channel][lane] = from[channel] * scale_;
        }
        RunningSoftmax softmax(queries, key_size_, out, value_size_, pages_.width);
        if (sinks_) softmax.add_sinks(sinks);
        add_slots(softmax, row, head, tokens);
        const Floats total = softmax.finish();
        for (int64_t channel = 0; channel < value_size_; ++channel) out[channel] /= total > 0 ? total : splat(1);
        for (int lane = 0; lane < lanes; ++lane) {
            float* to = call_.results[0].as<float>() + places[lane] * value_size_;
            for (int64_t channel = 0; channel < value_size_; ++channel) to[channel] = out[channel][lane];
        }
    }

    void add_slots(RunningSoftmax& softmax, int64_t row, int64_t head, const int64_t (&tokens)[kLanes]) const {
        const int64_t prefix = std::max(prefix_[row], 0), nodes = mask_.shape[2];
        Ints first = {};
        int64_t oldest = prefix;
        for (int lane = 0; lane < kLanes; ++lane) {
            first[lane] = first_ ? std::max(first_[tokens[lane]], 0) : 0;
            oldest = std::min<int64_t>(oldest, first[lane]);
        }
        const int64_t kept = std::min(keep_first_, oldest);
        for_slots(softmax, row, head, 0, kept, [&](const float* data, int64_t) { softmax.add(data, ~Ints{}); });
        for_slots(softmax, row, head, oldest, prefix, [&](const float* data, int64_t slot) {
            softmax.add(data, slot < keep_first_ ? ~Ints{} : first <= static_cast<int32_t>(slot));
        });
        for_slots(softmax, row, head, prefix, prefix + nodes, [&](const float* data, int64_t slot) {
            alignas(Ints) int32_t is_seen[kLanes];
            int32_t any = 0;
            for (int lane = 0; lane < kLanes; ++lane) {
                any |= is_seen[lane] = -(mask_.as<uint8_t>()[tokens[lane] * nodes + slot - prefix] != 0);
            }
            if (any) softmax.add(data, load<Ints>(is_seen));
        });
    }

    // Calls `use(data, slot)` for each slot from `begin` to `end` that has a page.
    template <class Use>
    INLINE void for_slots(RunningSoftmax& softmax, int64_t row, int64_t head, int64_t begin, int64_t end,
                          const Use& use) const {
        for (end = std::min(end, pages_.slots()); begin < end;) {
            const int64_t stop =
                std::min({end, round_up(begin + 1, kBlockSlots), round_up(begin + 1, pages_.page_size)});
            const float* data = pages_.find(row, head, begin);
            softmax.expect(pages_.find(row, head, stop));
            for (; data && begin < stop; ++begin, data += pages_.width) use(data, begin);
            begin = stop;
        }
    }

    const Call& call_;
    const Array &queries_, &mask_;
    const Pages pages_;
    const int64_t length_, group_, key_size_, value_size_, keep_first_;
    const float scale_;
    const int32_t *prefix_, *first_;
    const float* sinks_;
};

}  // namespace
