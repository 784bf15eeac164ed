// Products of int8 values, four to a word. Each group of 64 along the depth has its own scale, in
// the weights and in every row of x, so an outlier coarsens only its own group.
#pragma once

#include "dot_linear.h"

struct Int8Quads {
  static constexpr Index GROUP = 4 * LINE_WORDS, ROWS = LANES == 16 ? 8 : 4;
  static constexpr Index ROW_BYTES = PANEL_ROW_BYTES;

  struct Inputs {
    int8_t lines[ROWS][GROUP];
    float scales[ROWS];
    int32_t starts[ROWS];  // they cancel the 128 that makes each weight unsigned

    template <class T>
    void fill(Index row, const T* x, Index count) {
      Floats values[GROUP / LANES];
      Ints magnitudes{};  // as integers, NaN is the largest, and so spreads through the scale
      for (Index i = 0; i < GROUP / LANES; ++i) {
        values[i] = i * LANES < count ? load(x + i * LANES, count - i * LANES) : Floats{};
        const Ints magnitude = (Ints)values[i] & 0x7fffffff;
        magnitudes = magnitude > magnitudes ? magnitude : magnitudes;
      }
      int32_t largest = 0;
      for (int lane = 0; lane < LANES; ++lane) largest = std::max(largest, +magnitudes[lane]);
      const float scale = scales[row] = std::max(read_as<float>(&largest) / 127, 1e-30f);

      typedef int8_t Bytes __attribute__((vector_size(LANES)));
      Words totals{};  // unsigned, since a NaN's bits may overflow it
      for (Index i = 0; i < GROUP / LANES; ++i) {
        const Words whole = (Words)(values[i] / scale + ROUNDER) - (Words)splat(ROUNDER);
        const Bytes bytes = __builtin_convertvector(whole, Bytes);
        std::memcpy(lines[row] + i * LANES, &bytes, LANES);
        totals += whole;
      }
      starts[row] = -128u * sum_of(totals);
    }
  };

  struct Weights {
    Word words[LINE_WORDS * PANEL];
    float scales[PANEL];
  };

  template <int HEIGHT>
  static void multiply(const Inputs* x, const Weights* weights, Index groups, Prefetch ahead,
                       Matrix<float> out) {
    for (int r = 0; r < HEIGHT; ++r) std::fill_n(out.row(r), PANEL, 0.f);
    for (; groups--; ++x, ++weights) {
      Ints left[HEIGHT], right[HEIGHT];
#pragma GCC unroll 16
      for (int r = 0; r < HEIGHT; ++r) left[r] = right[r] = x->starts[r] + Ints{};
#ifdef __AVX512VNNI__
#pragma GCC unroll 16
#else  // GCC would multiply far ahead of the additions, and keep the products in memory
#pragma GCC unroll 1
#endif
      for (Index k = 0; k < LINE_WORDS; ++k) {
        const Words low = read_as<Words>(weights->words + k * PANEL);
        const Words high = read_as<Words>(weights->words + k * PANEL + LANES);
        ahead.advance();
#pragma GCC unroll 16
        for (int r = 0; r < HEIGHT; ++r) {
          const Words quad = read_as<uint32_t>(x->lines[r] + 4 * k) + Words{};
          left[r] = add_quads(left[r], low, quad);
          right[r] = add_quads(right[r], high, quad);
        }
      }
      ahead.advance();  // the scales are as long as a row of words
      const Floats low = load(weights->scales), high = load(weights->scales + LANES);
#pragma GCC unroll 16
      for (int r = 0; r < HEIGHT; ++r) {
        float *sums = out.row(r), scale = x->scales[r];
        store(sums, fused(__builtin_convertvector(left[r], Floats), low * scale, load(sums)));
        sums += LANES;
        store(sums, fused(__builtin_convertvector(right[r], Floats), high * scale, load(sums)));
      }
    }
  }
};
