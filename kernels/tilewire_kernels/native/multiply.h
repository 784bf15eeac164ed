// The inner product loop that linear layers and attention share: a strip of rows times a panel
// of columns, summed in registers. Each sum runs in the order of its terms whatever the strip's
// height, so a row's result does not depend on the rows that it is batched with.
#pragma once

#include "vector.h"

constexpr Index PANEL = 2 * LANES;

// A panel row whose 32-bit words each hold columns j and j + LANES: one load widens to both.
struct PairedBfloat16 {
  uint16_t bits;
};

template <class T>
INLINE void load_panel_row(const T* source, Floats& left, Floats& right) {
  left = load(source);
  right = load(source + LANES);
}

INLINE void load_panel_row(const PairedBfloat16* source, Floats& left, Floats& right) {
  const Words words = read_as<Words>(source);
  left = (Floats)(words << 16);
  right = (Floats)(words & 0xffff0000u);
}

template <class T>
struct Matrix {
  T* data;
  Index stride;
  T* row(Index index) const { return data + index * stride; }
  Matrix at(Index index, Index column) const { return {row(index) + column, stride}; }
};

// sums[rows, PANEL] (+)= strip[rows, depth] * panel[depth, PANEL]
// Memory `ahead` bytes past each panel row is prefetched.
template <class T, int ROWS = STRIP_ROWS>
static void multiply(Matrix<const float> strip, Matrix<const T> panel, Matrix<float> sums,
                     Index rows, Index depth, bool resume, Index ahead) {
  if constexpr (ROWS > 1)
    if (rows < ROWS) return multiply<T, ROWS - 1>(strip, panel, sums, rows, depth, resume, ahead);

  Floats left_sums[ROWS], right_sums[ROWS];
#pragma GCC unroll 16
  for (int r = 0; r < ROWS; ++r) {
    left_sums[r] = resume ? load(sums.row(r)) : Floats{};
    right_sums[r] = resume ? load(sums.row(r) + LANES) : Floats{};
  }
#pragma GCC unroll 8
  for (Index k = 0; k < depth; ++k) {
    Floats left, right;
    load_panel_row(panel.row(k), left, right);
    prefetch<L1>(reinterpret_cast<const char*>(panel.row(k)) + ahead, PANEL * sizeof(T));
#pragma GCC unroll 16
    for (int r = 0; r < ROWS; ++r) {
      const Floats factor = splat(strip.row(r)[k]);
      left_sums[r] = fused(factor, left, left_sums[r]);
      right_sums[r] = fused(factor, right, right_sums[r]);
    }
  }
#pragma GCC unroll 16
  for (int r = 0; r < ROWS; ++r) {
    store(sums.row(r), left_sums[r]);
    store(sums.row(r) + LANES, right_sums[r]);
  }
}
