// How floats become int16 values, two to a word, and how the products find them laid out.
//
// Each group of 256 along the depth has its own scale, which brings its Euclidean length to a
// fixed figure. A dot product is at most the product of two lengths, so no sum leaves 32 bits.
// No value reaches 2^14, so that two can be added.
#pragma once

#include <algorithm>
#include <cmath>

#include "dot_products.h"

namespace int16 {

// int16.py, which rounds the weights, relies on these.
constexpr Index GROUP = 256;
constexpr float LENGTH = 32750, LARGEST = 16383, LEAST_SCALE = 1e-18f;

// Crossed sums (int16.h) need each factor's surplus: the sum of its even words times the odd ones.
#ifdef ZEN
constexpr bool CROSSES = true;
#else
constexpr bool CROSSES = false;
#endif

// The sums that stay in registers: so many rows, by so many vectors of columns.
struct Shape {
  Index rows, vectors;
};
constexpr Index PLAIN_ROWS = LANES == 16 ? 6 : LANES == 8 ? 3 : 2;
constexpr Shape ATTENTION_SHAPE = CROSSES ? Shape{8, 2} : Shape{PLAIN_ROWS, 4};
#if ZEN == 5
constexpr Shape LINEAR_SHAPE{5, 4};
#else
constexpr Shape LINEAR_SHAPE = ATTENTION_SHAPE;
#endif

// Words for `depth` values. Of every 2 * LANES, values j and j + LANES share one.
INLINE Index words_for(Index depth) { return divide_up(depth, 2 * LANES) * LANES; }

// Weights come in panels as wide as a shape. A group of one is a row of scales, a row of surpluses
// if sums are crossed, then rows of words.
constexpr Index HEADER_ROWS = 1 + CROSSES, GROUP_ROWS = HEADER_ROWS + GROUP / 2;
INLINE Index panel_rows(Index depth) {
  return HEADER_ROWS * divide_up(depth, GROUP) + words_for(depth);
}

// NaN and infinity spread through the scale.
INLINE float scale_for(float squares, float largest) {
  const float least = std::max(largest * (1 / LARGEST), LEAST_SCALE);
  return std::max(std::sqrt(squares) * (1 / LENGTH), least);
}

INLINE Floats scales_for(Floats squares, Floats largest) {
  Floats scales;
#pragma omp simd
  for (int lane = 0; lane < LANES; ++lane) scales[lane] = scale_for(squares[lane], largest[lane]);
  return scales;
}

INLINE Words round_pairs(Floats low, Floats high, Floats inverse_scale) {
  const Floats a = fused(low, inverse_scale, splat(ROUNDER));
  const Floats b = fused(high, inverse_scale, splat(ROUNDER));
  return ((Words)a & 0xffff) | (Words)b << 16;
}

INLINE void store_words(Word* target, Words words) { std::memcpy(target, &words, sizeof words); }

// Rounds LANES columns of `values` into those of a group of weights, and leaves their scales to
// the caller. Both have COLUMNS to a row. It zeroes the rows that pad `depth`.
template <Index COLUMNS>
INLINE void round_columns(float* values, Index depth, Floats scales, Word* group) {
  for (Index i = depth; i < 2 * words_for(depth); ++i) store(values + i * COLUMNS, Floats{});
  const Floats inverse = 1.f / scales;
  Ints surplus{};
  for (Index first = 0; first < words_for(depth); first += LANES, values += 2 * LANES * COLUMNS) {
    auto round_row = [&](Index j) {
      const Words words =
          round_pairs(load(values + j * COLUMNS), load(values + (j + LANES) * COLUMNS), inverse);
      store_words(group + (HEADER_ROWS + first + j) * COLUMNS, words);
      return words;
    };
#pragma GCC unroll 8
    for (Index j = 0; j < LANES; j += 2) {
      const Words even = round_row(j), odd = round_row(j + 1);
      if (CROSSES) surplus = add_pairs(surplus, even, odd);
    }
  }
  if (CROSSES) store_words(group + COLUMNS, (Words)surplus);
}

// One group of some rows of x, in the order of its use. A shallow one is a prefix of this.
template <Index ROWS>
struct alignas(64) StripOf {
  float scales[ROWS];
  Word surpluses[ROWS];
  alignas(64) Word words[GROUP / 2 / LANES][ROWS][LANES];

  static Index bytes(Index depth) {
    const Index unused = (GROUP / 2 - words_for(depth)) * ROWS * sizeof(Word);
    return sizeof(StripOf) - unused / alignof(StripOf) * alignof(StripOf);
  }

  void fill(Index row, const float* x, Index depth) {
    const Index count = std::min(depth, GROUP), whole = count / (2 * LANES);
    const Index rest = count % (2 * LANES);
    const Floats low = rest ? load(x + count - rest, rest) : Floats{};
    const Floats high = rest > LANES ? load(x + count - rest + LANES, rest - LANES) : Floats{};
    Floats left = low * low, right = high * high, largest = larger_size(low, high);
    for (Index i = 0; i < whole; ++i) {
      const Floats a = load(x + 2 * i * LANES), b = load(x + (2 * i + 1) * LANES);
      left = fused(a, a, left);
      right = fused(b, b, right);
      largest = larger(largest, larger_size(a, b));
    }
    scales[row] = scale_for(sum_of(left + right), largest_of(largest));

    const Floats inverse = splat(1 / scales[row]);
    Ints surplus{};
    auto put = [&](Index i, Floats a, Floats b) {
      typedef uint64_t Couples __attribute__((vector_size(4 * LANES)));
      const Words pairs = round_pairs(a, b, inverse);
      store_words(words[i][row], pairs);
      if (CROSSES) surplus = add_pairs(surplus, pairs, (Words)((Couples)pairs >> 32));
    };
    for (Index i = 0; i < whole; ++i) put(i, load(x + 2 * i * LANES), load(x + (2 * i + 1) * LANES));
    if (rest) put(whole, low, high);
    if (CROSSES) surpluses[row] = sum_of((Words)surplus);
  }
};

}  // namespace int16
