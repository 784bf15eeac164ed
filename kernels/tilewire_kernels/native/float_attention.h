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
INLINE float soften(float* scores, Index visible, Index padded) {
  std::fill(scores + visible, scores + padded, -INFINITY);
  Floats left = splat(-INFINITY), right = left, sum{};
  for (Index i = 0; i < padded; i += PANEL) {
    left = larger(load(scores + i), left);
    right = larger(load(scores + i + LANES), right);
  }
  const float peak = largest_of(larger(left, right));
#pragma GCC unroll 2
  for (Index i = 0; i < padded; i += LANES) {
    const Floats weight = power_of_two(load(scores + i) - peak);
    store(scores + i, weight);
    sum += weight;
  }
  return sum_of(sum);
}

template <class T>
INLINE Index bytes_to_next(const AttentionTask<T>& task, Index block, Index end_block) {
  return (task.page(std::min(block + 1, end_block - 1)) - task.page(block)) * Index(sizeof(T));
}

template <class T>
static void score(const AttentionTask<T>& task, Matrix<float> scores, Index first_block,
                  Index end_block) {
  const Index dim = task.paged.head_dim;
  const float scale = LOG2_E / std::sqrt(float(dim));  // so that weights are powers of two
  alignas(64) float queries[QUERY_ROWS * MAX_HEAD_DIM];
  for (Index row = 0; row < task.rows; ++row) {
    const T* query = task.query(row);
    for (Index d = 0; d < dim; d += LANES) store(queries + row * dim + d, load(query + d) * scale);
  }

  for (Index block = first_block; block < end_block; ++block)
    for (Index column = 0; column < BLOCK; column += PANEL)
      for (Index row = 0; row < task.rows; row += STRIP_ROWS)
        multiply<T>({queries + row * dim, dim}, {task.keys(block) + column, BLOCK},
                    scores.at(row, block * BLOCK + column), task.rows - row, dim, false,
                    bytes_to_next(task, block, end_block));
}

// Writes some columns of the output, and spoils `scores`.
template <class T>
static void mix(const AttentionTask<T>& task, Matrix<float> scores, Index first, Index end) {
  const Index dim = task.paged.head_dim, reach = task.reach(), blocks = divide_up(reach, BLOCK);
  alignas(64) float mixed[QUERY_ROWS * MAX_HEAD_DIM], totals[QUERY_ROWS];
  for (Index row = 0; row < task.rows; ++row)
    totals[row] = soften(scores.row(row), task.visible(row), blocks * BLOCK);

  // Slots past `reach` hold leftovers, maybe NaN, which even a zero weight would let through.
  for (Index block = 0; block < blocks; ++block)
    for (Index row = 0; row < task.rows; row += STRIP_ROWS)
      for (Index column = first; column < end; column += PANEL)
        multiply<T>({scores.row(row) + block * BLOCK, scores.stride},
                    {task.values(block) + column, dim}, {mixed + row * dim + column, dim},
                    task.rows - row, std::min(BLOCK, reach - block * BLOCK), block > 0,
                    bytes_to_next(task, block, blocks));

  for (Index row = 0; row < task.rows; ++row) {
    T* target = task.target(row);
    for (Index d = first; d < end; d += LANES)
      store(target + d, load(mixed + row * dim + d) / totals[row]);
  }
}

// A lone decode has one task for each KV head, which would leave threads idle. So its scores are
// shared out by blocks and its output by columns, and every sum keeps its order.
template <class T>
static void attend_in_parts(Team& team, const std::vector<AttentionTask<T>>& tasks, Index rows) {
  Index stride = 0;
  for (const auto& task : tasks) stride = std::max(stride, score_stride(task.reach()));
  const Index count = tasks.size(), parts = team.threads, panels = tasks[0].paged.head_dim / PANEL;
  const Matrix<float> all{team.shared_floats(count * rows * stride), stride};

  team.share(count * parts, [&](Index i) {
    const Index blocks = divide_up(tasks[i / parts].reach(), BLOCK), part = i % parts;
    score(tasks[i / parts], all.at(i / parts * rows, 0), part * blocks / parts,
          (part + 1) * blocks / parts);
  });
  team.share(count * panels, [&](Index i) {
    float* scores = scratch<float, struct Scores>(rows * stride);
    std::copy_n(all.row(i / panels * rows), rows * stride, scores);
    mix(tasks[i / panels], {scores, stride}, i % panels * PANEL, (i % panels + 1) * PANEL);
  });
}

template <class T>
static void attend(Team& team, const std::vector<AttentionTask<T>>& tasks) {
  constexpr Index MOST_SHARED_ROWS = 4 * QUERY_ROWS;  // all their scores are held at once
  const Index count = tasks.size();
  Index rows = 0;
  for (const auto& task : tasks) rows = std::max(rows, task.rows);
  if (count < 2 * team.threads && count % team.threads && count * rows <= MOST_SHARED_ROWS)
    return attend_in_parts(team, tasks, rows);
  team.share(count, [&](Index i) {
    const Index reach = tasks[i].reach(), stride = score_stride(reach);
    const Matrix<float> scores{scratch<float, struct Scores>(QUERY_ROWS * stride), stride};
    score(tasks[i], scores, 0, divide_up(reach, BLOCK));
    mix(tasks[i], scores, 0, tasks[i].paged.head_dim);
  });
}
