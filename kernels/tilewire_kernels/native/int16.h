// Products of int16 values, two to a word, which many CPUs do at twice the rate of float32.
//
// Each group of 256 along the depth has its own scale, which brings its Euclidean length to a
// fixed figure. A dot product is at most the product of two lengths, so no sum leaves 32 bits.
#pragma once

#include <algorithm>
#include <cmath>

#include "dot_products.h"
#include "multiply.h"

namespace int16 {

constexpr Index GROUP = 256;  // int16.py, which rounds the weights, relies on it and on LENGTH
constexpr float LENGTH = 32750, LEAST_SCALE = 1e-18f;
constexpr Index VECTORS = 4, COLUMNS = VECTORS * LANES, ROWS = LANES == 16 ? 6 : 2;
constexpr Index ROW_BYTES = COLUMNS * sizeof(Word);

// Words for `depth` values. Of every 2 * LANES, values j and j + LANES share one.
INLINE Index words_for(Index depth) { return divide_up(depth, 2 * LANES) * LANES; }

// Weights come in wide panels of COLUMNS. A group of one is a row of scales, then rows of words.
constexpr Index GROUP_WORDS = (1 + GROUP / 2) * COLUMNS;
INLINE Index panel_words(Index depth) {
  return (divide_up(depth, GROUP) + words_for(depth)) * COLUMNS;
}

// NaN and infinity spread through the scale.
INLINE float scale_for(float squares) { return std::max(std::sqrt(squares) / LENGTH, LEAST_SCALE); }

INLINE void store_pairs(Word* words, Floats low, Floats high, Floats inverse_scale) {
  const Floats a = low * inverse_scale + ROUNDER, b = high * inverse_scale + ROUNDER;
  const Words pairs = ((Words)a & 0xffff) | (Words)b << 16;
  std::memcpy(words, &pairs, sizeof pairs);
}

// Rounds up to a group of values into words, and returns their scale.
INLINE float round_group(const float* x, Index count, Word* words) {
  const Index whole = count / (2 * LANES) * (2 * LANES), rest = count - whole;
  const Floats low = rest ? load(x + whole, rest) : Floats{};
  const Floats high = rest > LANES ? load(x + whole + LANES, rest - LANES) : Floats{};
  Floats left = low * low, right = high * high;
  for (Index i = 0; i < whole; i += 2 * LANES) {
    left += load(x + i) * load(x + i);
    right += load(x + i + LANES) * load(x + i + LANES);
  }
  const float scale = scale_for(sum_of(left + right));
  const Floats inverse = splat(1 / scale);
  for (Index i = 0; i < whole; i += 2 * LANES)
    store_pairs(words + i / 2, load(x + i), load(x + i + LANES), inverse);
  if (rest) store_pairs(words + whole / 2, low, high, inverse);
  return scale;
}

// One group of some rows of x.
struct alignas(64) Strip {
  Word words[ROWS][GROUP / 2];
  float scales[ROWS];

  void fill(Index row, const float* x, Index count) {
    scales[row] = round_group(x, std::min(count, GROUP), words[row]);
  }
};

// sums[HEIGHT, COLUMNS] (+)= x * a group of weights, of which `depth` values are left.
// `fetch(step)` runs before every STEP_WORDS rows, so that prefetches hide among the products.
template <int HEIGHT, Index STEP_WORDS, class Fetch>
INLINE void multiply(const Strip& x, const Word* weights, Index depth, Matrix<float> sums,
                     bool resume, Fetch fetch) {
  Ints whole[HEIGHT][VECTORS];  // with `= {}`, GCC may leave them in memory
#pragma GCC unroll 32
  for (int i = 0; i < HEIGHT * VECTORS; ++i) whole[i / VECTORS][i % VECTORS] = Ints{};
  const Index steps = words_for(std::min(depth, GROUP)) / STEP_WORDS;
  const Word *row = weights + COLUMNS, *pairs = x.words[0];
  for (Index step = 0; step < steps; ++step) {
    fetch(step);
#pragma GCC unroll 1
    for (Index k = 0; k < STEP_WORDS; ++k, ++pairs, row += COLUMNS) {
      Words columns[VECTORS];
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) columns[v] = read_as<Words>(row + v * LANES);
#pragma GCC unroll 8
      for (int r = 0; r < HEIGHT; ++r) {
        const Words pair = pairs[r * (GROUP / 2)] + Words{};
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; ++v) whole[r][v] = add_pairs(whole[r][v], columns[v], pair);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < HEIGHT; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) {
      float* sum = sums.row(r) + v * LANES;
      const Floats scale = read_as<Floats>(weights + v * LANES) * x.scales[r];
      const Floats before = resume ? load(sum) : Floats{};
      store(sum, __builtin_convertvector(whole[r][v], Floats) * scale + before);
    }
}

}  // namespace int16
