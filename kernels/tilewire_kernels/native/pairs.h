// Products by the instruction that multiplies two pairs of bfloat16 and adds both to a float32.
#pragma once

#include "dot_linear.h"

// Sums of ROWS rows by one panel, in registers.
template <int ROWS>
struct PairSums {
  Floats left[ROWS] = {}, right[ROWS] = {};

  // Adds a word of each row times a row of a panel.
  __attribute__((always_inline)) void add(const Word* words, Index stride, __m512bh low,
                                          __m512bh high) {
#pragma GCC unroll 16
    for (int r = 0; r < ROWS; ++r) {
      const auto pair = (__m512bh)_mm512_set1_epi32(words[r * stride]);
      left[r] = _mm512_dpbf16_ps(left[r], low, pair);
      right[r] = _mm512_dpbf16_ps(right[r], high, pair);
    }
  }

  // Adds a line of each row times as many rows of a panel. `stride` is in words.
  __attribute__((always_inline)) void add(const Word* lines, Index stride, const Word* panel,
                                          Prefetch& ahead) {
#pragma GCC unroll 2
    for (Index k = 0; k < LINE_WORDS; ++k) {
      const auto low = read_as<__m512bh>(panel + k * PANEL);
      const auto high = read_as<__m512bh>(panel + k * PANEL + LANES);
      ahead.advance();
      add(lines + k, stride, low, high);
    }
  }

  __attribute__((always_inline)) void write(Matrix<float> sums) const {
#pragma GCC unroll 16
    for (int r = 0; r < ROWS; ++r) {
      store(sums.row(r), left[r]);
      store(sums.row(r) + LANES, right[r]);
    }
  }
};

struct Bfloat16Pairs {
  static constexpr Index GROUP = 2 * LINE_WORDS, ROWS = STRIP_ROWS, ROW_BYTES = PANEL_ROW_BYTES;

  struct Inputs {
    Word lines[ROWS][LINE_WORDS];

    void fill(Index row, const Bfloat16* x, Index count) {
      const __mmask32 present = count >= GROUP ? ~0u : (1u << count) - 1;
      _mm512_store_si512(lines[row], _mm512_maskz_loadu_epi16(present, x));
    }
  };

  struct Weights {
    Word words[LINE_WORDS * PANEL];
  };

  template <int HEIGHT>
  static void multiply(const Inputs* x, const Weights* weights, Index groups, Prefetch ahead,
                       Matrix<float> out) {
    PairSums<HEIGHT> sums;
    for (Index g = 0; g < groups; ++g) sums.add(x[g].lines[0], LINE_WORDS, weights[g].words, ahead);
    sums.write(out);
  }
};
