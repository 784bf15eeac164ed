// Portable SIMD on the compiler's vector types. The including file sets LANES and STRIP_ROWS.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <vector>

#ifdef __SSE2__
// GCC 12 warns about its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))

using Index = int64_t;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

struct Bfloat16 {
  uint16_t bits;
};

INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
INLINE Floats splat(float value) { return value - Floats{}; }

// `b` if either is NaN. An intrinsic, since GCC compares and blends where one is a constant.
INLINE Floats larger(Floats a, Floats b) {
#if defined(__AVX512F__) && LANES == 16
  return _mm512_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// a * b + c. Left to the compiler, it may round once in one copy of a loop and twice in another.
INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__) && LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__) && LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && LANES == 4
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The larger magnitude. It may drop a NaN.
INLINE Floats larger_size(Floats a, Floats b) {
#if defined(__AVX512DQ__) && LANES == 16
  return _mm512_range_ps(a, b, 0b1011);
#else
  return larger((Floats)((Words)a & 0x7fffffff), (Floats)((Words)b & 0x7fffffff));
#endif
}

template <class To, class From>
INLINE To read_as(const From* source) {
  To value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

// Rounds to nearest even. A NaN that arithmetic made has its top mantissa bit set, so stays NaN.
template <class Bits>
INLINE Bits round_to_top_half(Bits bits) {
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

INLINE Floats load(const float* source) { return read_as<Floats>(source); }
INLINE Floats load(const Bfloat16* source) {
  return (Floats)(__builtin_convertvector(read_as<Halves>(source), Words) << 16);
}
INLINE void store(float* target, Floats value) { std::memcpy(target, &value, sizeof value); }
INLINE void store(Bfloat16* target, Floats value) {
#ifdef __AVX512BF16__
  const auto halves = _mm512_cvtneps_pbh(value);
#else
  const Halves halves = __builtin_convertvector(round_to_top_half((Words)value), Halves);
#endif
  std::memcpy(target, &halves, sizeof halves);
}

// The same for the ragged end of a row: only the first `count` lanes touch memory.
template <class T>
INLINE Floats load(const T* source, Index count) {
  if (count >= LANES) return load(source);
  T padded[LANES] = {};
  std::memcpy(padded, source, count * sizeof(T));
  return load(padded);
}
template <class T>
INLINE void store(T* target, Floats value, Index count) {
  if (count >= LANES) return store(target, value);
  T padded[LANES];
  store(padded, value);
  std::memcpy(target, padded, count * sizeof(T));
}

// Joins a vector's halves until one lane is left.
template <class Vector, class Join>
INLINE auto fold(Vector value, Join join) {
  using Lane = std::remove_reference_t<decltype(value[0])>;
  if constexpr (sizeof value == 2 * sizeof(Lane)) {
    return join(value[0], value[1]);
  } else {
    typedef Lane Half __attribute__((vector_size(sizeof value / 2)));
    Half halves[2];
    std::memcpy(halves, &value, sizeof value);
    return fold(join(halves[0], halves[1]), join);
  }
}

template <class Vector>
INLINE auto sum_of(Vector value) {
  return fold(value, [](auto a, auto b) { return a + b; });
}

INLINE float largest_of(Floats value) {
  return fold(value, [](auto a, auto b) { return a > b ? a : b; });
}

enum Cache { L2 = 2, L1 = 3 };  // as __builtin_prefetch numbers them

template <Cache CACHE>
INLINE void prefetch(const void* start, Index bytes) {
#pragma GCC unroll 4
  for (Index i = 0; i < bytes; i += 64)
    __builtin_prefetch(static_cast<const char*>(start) + i, 0, CACHE);
}

// Room for `count` of T, aligned to a cache line, until this thread asks for the same `Use` again.
template <class T, class Use = T>
static T* scratch(Index count) {
  struct alignas(64) Line {
    char bytes[64];
  };
  static thread_local std::vector<Line> lines;
  const size_t needed = divide_up(count * sizeof(T), sizeof(Line));
  if (lines.size() < needed) lines.resize(needed);
  return reinterpret_cast<T*>(lines.data());
}

// Calls `work` with `rows`, which is at most MOST, as a constant, so that its sums get registers.
template <int MOST, class Work>
INLINE void with_height(Index rows, Work work) {
  if constexpr (MOST > 1)
    if (rows < MOST) return with_height<MOST - 1>(rows, work);
  work(std::integral_constant<int, MOST>{});
}

constexpr float LOG2_E = 1.44269504f;
constexpr float ROUNDER = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits

// 2^x for x up to 127, within 2e-7 of the true value. Below -110 it gives 0: denormals are slow.
INLINE Floats power_of_two(Floats x) {
  const Floats shifted = x + (ROUNDER + 127);
  const Floats rest = x - (shifted - (ROUNDER + 127));
  Floats fit = splat(0.00132186725f);  // least squares on [-0.5, 0.5]
  for (float term : {0.00967169794f, 0.0555089295f, 0.24022238f, 0.693146856f, 1.f})
    fit = fit * rest + term;
  return (Floats)((Ints)(fit * (Floats)((Words)shifted << 23)) & ~(x < -110.f));
}

// 2^max(x, least) for x up to 0, within 1e-4, for what is then rounded to 16 bits. 2^-127 gives 0.
INLINE Floats rough_power_of_two(Floats x, float least) {
  x = larger(splat(least), x);  // keeps NaN
  const Floats shifted = x + (ROUNDER + 127), rest = x - (shifted - (ROUNDER + 127));
  const Floats fit = ((0.0551716f * rest + 0.2426111f) * rest + 0.6932610f) * rest + 0.9999281f;
  return fit * (Floats)((Words)shifted << 23);
}

// x * sigmoid(y), where `twos` is y * -LOG2_E.
INLINE Floats damped(Floats x, Floats twos) {
  return x / (1.f + power_of_two(twos > 100.f ? splat(100.f) : twos));
}
