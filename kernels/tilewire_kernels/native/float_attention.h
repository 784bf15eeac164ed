// Attention by float32 multiplication.
// A page of keys is [head_dim, BLOCK] and one of values [BLOCK, head_dim]: panels for `multiply`.
#pragma once

#include "pages.h"

template <class T>
INLINE void store_token(T* keys, T* values, Index offset, const T* key, const T* value, Index dim) {
  for (Index d = 0; d < dim; ++d) keys[d * BLOCK + offset] = key[d];
  std::copy_n(value, dim, values + offset * dim);
}

// Turns the first `visible` scores into unnormalized weights, zeroes the rest, returns the sum.
template <class Power>
INLINE float soften(float* scores, Index visible, Index padded, Power power) {
  std::fill(scores + visible, scores + padded, -INFINITY);
  Floats left = splat(-INFINITY), right = left, sum{};
  for (Index i = 0; i < padded; i += PANEL) {
    left = larger(load(scores + i), left);
    right = larger(load(scores + i + LANES), right);
  }
  const float peak = largest_of(larger(left, right));
#pragma GCC unroll 2
  for (Index i = 0; i < padded; i += LANES) {
    const Floats weight = power(load(scores + i) - peak);
    store(scores + i, weight);
    sum += weight;
  }
  return sum_of(sum);
}

template <class T>
static void attend(const AttentionTask<T>& task) {
  const Index dim = task.paged.head_dim, reach = task.reach(), blocks = divide_up(reach, BLOCK);
  auto bytes_to_next = [&](Index block) {
    return (task.page(std::min(block + 1, blocks - 1)) - task.page(block)) * Index(sizeof(T));
  };

  alignas(64) float queries[QUERY_ROWS * MAX_HEAD_DIM], mixed[QUERY_ROWS * MAX_HEAD_DIM];
  const Index stride = blocks * BLOCK + 16;  // off a power of two, or rows collide in the cache
  const Matrix<float> scores{scratch<float, struct Scores>(QUERY_ROWS * stride), stride};

  const float scale = LOG2_E / std::sqrt(float(dim));  // so that weights are powers of two
  for (Index row = 0; row < task.rows; ++row) {
    const T* query = task.query(row);
    for (Index d = 0; d < dim; d += LANES) store(queries + row * dim + d, load(query + d) * scale);
  }

  for (Index block = 0; block < blocks; ++block)
    for (Index column = 0; column < BLOCK; column += PANEL)
      for (Index row = 0; row < task.rows; row += STRIP_ROWS)
        multiply<T>({queries + row * dim, dim}, {task.keys(block) + column, BLOCK},
                    scores.at(row, block * BLOCK + column), task.rows - row, dim, false,
                    bytes_to_next(block));

  float totals[QUERY_ROWS];
  for (Index row = 0; row < task.rows; ++row)
    totals[row] = soften(scores.row(row), task.visible(row), blocks * BLOCK,
                         [](Floats x) { return power_of_two(x); });

  // Slots past `reach` hold leftovers, maybe NaN, which even a zero weight would let through.
  for (Index block = 0; block < blocks; ++block)
    for (Index row = 0; row < task.rows; row += STRIP_ROWS)
      for (Index column = 0; column < dim; column += PANEL)
        multiply<T>({scores.row(row) + block * BLOCK, stride}, {task.values(block) + column, dim},
                    {mixed + row * dim + column, dim}, task.rows - row,
                    std::min(BLOCK, reach - block * BLOCK), block > 0, bytes_to_next(block));

  for (Index row = 0; row < task.rows; ++row) {
    T* target = task.target(row);
    for (Index d = 0; d < dim; d += LANES)
      store(target + d, load(mixed + row * dim + d) / totals[row]);
  }
}
