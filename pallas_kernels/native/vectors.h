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
#define UNROLLED _Pragma("GCC unroll 16")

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

// Stops the compiler from loading a value again for each use.
INLINE void keep_in_register([[maybe_unused]] Floats& value) {
#if defined(__x86_64__)
    asm("" : "+v"(value));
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

// The sum of each vector's lanes, in an order that is the same for all four.
INLINE FourFloats sum_each(const Floats (&four)[4]) {
    const Floats sums =
        fold<4>(add_neighbours(add_neighbours(four[0], four[1]), add_neighbours(four[2], four[3])), add);
    return __builtin_shufflevector(sums, sums, 0, 1, 2, 3);
}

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
