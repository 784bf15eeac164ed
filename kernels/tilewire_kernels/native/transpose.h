#pragma once

#include <algorithm>
#include <utility>

#include "multiply.h"

// Lanes from FIRST on, of `a` and `b` in turn. Compilers make this one shuffle.
template <size_t FIRST, size_t... LANE>
INLINE Floats interleave(Floats a, Floats b, std::index_sequence<LANE...>) {
  return Floats{(LANE % 2 ? b[FIRST + LANE / 2] : a[FIRST + LANE / 2])...};
}

// Each pass shifts the bits of (row, lane) round by one, until the two have changed places.
INLINE void transpose(Floats (&square)[LANES]) {
#pragma GCC unroll 4
  for (int pass = 0; pass < __builtin_ctz(LANES); ++pass) {
    Floats next[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; ++i) {
      constexpr auto lanes = std::make_index_sequence<LANES>{};
      next[2 * i] = interleave<0>(square[i], square[i + LANES / 2], lanes);
      next[2 * i + 1] = interleave<LANES / 2>(square[i], square[i + LANES / 2], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; ++i) square[i] = next[i];
  }
}

// `rows` and `columns` are the source's.
static void transpose(Matrix<const float> source, Index rows, Index columns, Matrix<float> target) {
  const Index whole_rows = rows / LANES * LANES, whole_columns = columns / LANES * LANES;
  for (Index row = 0; row < whole_rows; row += LANES)
    for (Index column = 0; column < whole_columns; column += LANES) {
      Floats square[LANES];
#pragma GCC unroll 16
      for (int i = 0; i < LANES; ++i) square[i] = load(source.row(row + i) + column);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < LANES; ++i) store(target.row(column + i) + row, square[i]);
    }
  for (Index row = 0; row < rows; ++row)
    for (Index column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
      target.row(column)[row] = source.row(row)[column];
}
