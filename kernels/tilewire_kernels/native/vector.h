// Portable SIMD on the compiler's vector types. The including file sets LANES and STRIP_ROWS.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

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
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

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
  Halves halves = __builtin_convertvector(round_to_top_half((Words)value), Halves);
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

INLINE float sum_of(Floats value) {
  float sum = 0;
  for (int lane = 0; lane < LANES; ++lane) sum += value[lane];
  return sum;
}

INLINE float largest_of(Floats value) {
  float largest = value[0];
  for (int lane = 1; lane < LANES; ++lane) largest = value[lane] > largest ? value[lane] : largest;
  return largest;
}

// e^x within about one unit in the last place; 0 below e^-80, which keeps slow denormals away.
INLINE Floats exponential(Floats x) {
  const Ints vanishes = x < -80.f;
  x = x > 88.f ? splat(88.f) : x;
  const float rounder = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  const Floats shifted = x * 1.44269504f + rounder;
  const Floats twos = shifted - rounder;
  const Floats rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = series * rest + term;
  const Floats power = (Floats)(((Words)shifted + 127) << 23);
  return (Floats)((Ints)(series * power) & ~vanishes);
}

INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exponential(-x)); }
