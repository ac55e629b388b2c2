// The widest vector of floats that the compiler's flags allow, in GCC's and Clang's vector extensions.
// This is the only file that differs between instruction sets.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using FourFloats = float __attribute__((vector_size(16)));
using BFloat16 = uint16_t;  // The upper half of a float.

// a * b + c. It is spelled out, since a compiler that chose where to fuse could round two rows differently.
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// If `wanted`, has `value` computed by now and held in a register. Where all 16 of AVX2's are needed, GCC would
// otherwise reorder the work, and then spill sums or load an operand for each use.
template <bool wanted>
INLINE void pin([[maybe_unused]] Floats& value) {
#if defined(__AVX2__)
    if constexpr (wanted) asm volatile("" : "+x"(value));
#endif
}

template <class Vector = Floats>
INLINE Vector load(const void* from) {
    Vector value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(float* to, Floats value) { std::memcpy(to, &value, sizeof value); }

INLINE Floats splat(float value) { return value - Floats{}; }

INLINE Floats load_first(const float* from, int64_t count, float padding) {
    Floats value = splat(padding);
    std::memcpy(&value, from, count * sizeof(float));
    return value;
}

// Calls `use(values, place)` for each vector of a row. The last is filled up with `padding`.
template <class Use>
INLINE void for_vectors(const float* row, int64_t size, float padding, const Use& use) {
    int64_t place = 0;
    for (; place + kLanes <= size; place += kLanes) use(load(row + place), place);
    if (place < size) use(load_first(row + place, size - place, padding), place);
}

template <int (*source)(int), int... lanes>
INLINE Floats shuffle(Floats a, Floats b, std::integer_sequence<int, lanes...>) {
    return __builtin_shufflevector(a, b, source(lanes)...);
}

// Lane i of the result is lane `source(i)` of a and b laid end to end.
template <int (*source)(int)>
INLINE Floats shuffle(Floats a, Floats b) {
    return shuffle<source>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int parity>
constexpr int alternate(int lane) {
    return 2 * lane + parity;
}

// Of 2 * kLanes numbers, those at even or at odd places. For bfloat16 that is one shift or one mask.
template <int parity>
INLINE Floats load_alternate(const float* from) {
    return shuffle<alternate<parity>>(load(from), load(from + kLanes));
}

template <int parity>
INLINE Floats load_alternate(const BFloat16* from) {
    static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
    return reinterpret_cast<Floats>(parity ? load<Bits>(from) & 0xffff0000U : load<Bits>(from) << 16);
}

template <int parity>
constexpr int alternate_in_fours(int lane) {
    return lane / 4 * 4 + lane % 2 * 2 + parity + (lane % 4 < 2 ? 0 : kLanes);
}

INLINE Floats add_neighbours(Floats a, Floats b) {
    return shuffle<alternate_in_fours<0>>(a, b) + shuffle<alternate_in_fours<1>>(a, b);
}

template <int distance>
constexpr int opposite(int lane) {
    return lane ^ distance;
}

// Combines all lanes that lie a multiple of `last` apart.
template <int last, int distance = kLanes / 2, class Combine>
INLINE Floats fold(Floats value, Combine combine) {
    if constexpr (distance < last) {
        return value;
    } else {
        return fold<last, distance / 2>(combine(value, shuffle<opposite<distance>>(value, value)), combine);
    }
}

constexpr auto add = [](Floats a, Floats b) { return a + b; };
constexpr auto larger = [](Floats a, Floats b) { return b > a ? b : a; };

// The sum of each vector's lanes, in an order that is the same for all four.
INLINE FourFloats sum_each(const Floats (&four)[4]) {
    const Floats sums =
        fold<4>(add_neighbours(add_neighbours(four[0], four[1]), add_neighbours(four[2], four[3])), add);
    return __builtin_shufflevector(sums, sums, 0, 1, 2, 3);
}

// e^x for x up to 88, within two units in the last place. It is 0 below -87, and NaN stays NaN.
INLINE Floats exponential(Floats x) {
    constexpr float kRounder = 0x1.8p23F;  // Adding it leaves a whole number in the low bits.
    const Floats shifted = multiply_add(x, splat(1.44269504F), splat(kRounder)), whole = shifted - kRounder;
    // ln 2 in two parts, the first of which multiplies exactly.
    const Floats rest = multiply_add(whole, splat(-1.42860677e-6F), multiply_add(whole, splat(-0x1.62e4p-1F), x));
    Floats series = splat(1.0F / 5040);
    UNROLLED for (const float factor : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
        series = multiply_add(series, rest, splat(factor));
    }
    const auto power_of_two = reinterpret_cast<Floats>((reinterpret_cast<Bits>(shifted) + 127) << 23);
    return x < -87.0F ? Floats{} : series * power_of_two;
}

constexpr int kFirstCache = 3, kSecondCache = 2;  // As `__builtin_prefetch` numbers them.

// Asks memory for what is needed next, evenly over the present arithmetic, so that the two overlap.
struct Prefetcher {
    uintptr_t address, stride;

    template <int count, int cache = kSecondCache>
    INLINE void advance() {
        UNROLLED for (int i = 0; i < count; ++i, address += stride) {
            __builtin_prefetch(reinterpret_cast<const void*>(address), 0, cache);
        }
    }
};

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }

// Calls `use` with `count`, from 1 to `most`, as a constant of the compiler's.
template <int most, class Use>
INLINE void with_constant(int64_t count, const Use& use) {
    if constexpr (most > 1) {
        if (count < most) return with_constant<most - 1>(count, use);
    }
    use(std::integral_constant<int, most>());
}

}  // namespace
