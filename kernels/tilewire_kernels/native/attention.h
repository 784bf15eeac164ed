// Attention over a paged cache, for prefill, decode and vision tiles alike.
// keys: [blocks, kv_heads, head_dim, BLOCK]; values: [blocks, kv_heads, BLOCK, head_dim].
// Stored so, a block of either is a ready panel for `multiply`.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "multiply.h"

constexpr Index BLOCK = 32;
constexpr Index QUERY_ROWS = 48;  // (token, head) pairs that share one pass over the cache
constexpr Index MAX_HEAD_DIM = 256;

template <class T>
struct PagedHeads {
  T* qkv;  // [tokens, heads + 2 * kv_heads, head_dim]
  T *keys, *values;
  Index heads, kv_heads, head_dim;

  T* head(Index token, Index index) const {
    return qkv + (token * (heads + 2 * kv_heads) + index) * head_dim;
  }
  Index page(Index block, Index kv_head) const {
    return (block * kv_heads + kv_head) * BLOCK * head_dim;
  }
};

struct Sequences {
  const int64_t *query_starts, *context_lengths;
  Matrix<const int64_t> block_tables;
  Index count;
};

// angles: [head_dim], cosines then sines.
template <class T>
INLINE void rotate(T* head, const float* angles, Index half) {
  for (Index d = 0; d < half; d += LANES) {
    const Floats cos = load(angles + d), sin = load(angles + half + d);
    const Floats low = load(head + d), high = load(head + half + d);
    store(head + d, low * cos - high * sin);
    store(head + half + d, high * cos + low * sin);
  }
}

// Rotates queries and keys in place, unless `rotation` is null, and files keys and values.
template <class T>
static void rotate_and_store(PagedHeads<T> paged, const float* rotation, const int64_t* slots,
                             Index tokens) {
  const Index dim = paged.head_dim;
#pragma omp parallel for if (tokens > BLOCK)
  for (Index first = 0; first < tokens; first += BLOCK) {
    const Index end = std::min(tokens, first + BLOCK);
    for (Index token = first; rotation && token < end; ++token)
      for (Index index = 0; index < paged.heads + paged.kv_heads; ++index)
        rotate(paged.head(token, index), rotation + token * dim, dim / 2);

    // Head by head, so that the page being transposed into stays in the L1 cache.
    for (Index kv_head = 0; kv_head < paged.kv_heads; ++kv_head)
      for (Index token = first; token < end; ++token) {
        const Index page = paged.page(slots[token] / BLOCK, kv_head), offset = slots[token] % BLOCK;
        const T* key = paged.head(token, paged.heads + kv_head);
        for (Index d = 0; d < dim; ++d) paged.keys[page + d * BLOCK + offset] = key[d];
        std::copy_n(key + paged.kv_heads * dim, dim, paged.values + page + offset * dim);
      }
  }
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

struct AttentionTask {
  Index sequence, kv_head, first_row, rows;
};

template <class T>
static void attend(const PagedHeads<T>& paged, const Sequences& sequences, AttentionTask task,
                   bool causal, T* out) {
  const Index dim = paged.head_dim, group = paged.heads / paged.kv_heads;
  const Index context = sequences.context_lengths[task.sequence];
  const Index first_token = sequences.query_starts[task.sequence];
  const Index end_token = sequences.query_starts[task.sequence + 1];
  const int64_t* table = sequences.block_tables.row(task.sequence);
  auto token_of = [&](Index row) { return first_token + (task.first_row + row) / group; };
  auto head_of = [&](Index row) { return task.kv_head * group + (task.first_row + row) % group; };
  auto visible = [&](Index row) { return context - (causal ? end_token - 1 - token_of(row) : 0); };

  const Index reach = visible(task.rows - 1), blocks = divide_up(reach, BLOCK);
  auto page = [&](Index block) { return paged.page(table[block], task.kv_head); };
  auto bytes_to_next = [&](Index block) {
    return (page(std::min(block + 1, blocks - 1)) - page(block)) * Index(sizeof(T));
  };

  alignas(64) float queries[QUERY_ROWS * MAX_HEAD_DIM], mixed[QUERY_ROWS * MAX_HEAD_DIM];
  static thread_local std::vector<float> storage;
  const Index stride = blocks * BLOCK + 16;  // off a power of two, or rows collide in the cache
  if (Index(storage.size()) < QUERY_ROWS * stride) storage.resize(QUERY_ROWS * stride);
  const Matrix<float> scores{storage.data(), stride};

  const float scale = LOG2_E / std::sqrt(float(dim));  // so that weights are powers of two
  for (Index row = 0; row < task.rows; ++row) {
    const T* query = paged.head(token_of(row), head_of(row));
    for (Index d = 0; d < dim; d += LANES) store(queries + row * dim + d, load(query + d) * scale);
  }

  for (Index block = 0; block < blocks; ++block)
    for (Index column = 0; column < BLOCK; column += PANEL)
      for (Index row = 0; row < task.rows; row += STRIP_ROWS)
        multiply<T>({queries + row * dim, dim}, {paged.keys + page(block) + column, BLOCK},
                    scores.at(row, block * BLOCK + column), task.rows - row, dim, false,
                    bytes_to_next(block));

  float totals[QUERY_ROWS];
  for (Index row = 0; row < task.rows; ++row)
    totals[row] = soften(scores.row(row), visible(row), blocks * BLOCK);

  // Slots past `reach` hold leftovers, maybe NaN, which even a zero weight would let through.
  for (Index block = 0; block < blocks; ++block)
    for (Index row = 0; row < task.rows; row += STRIP_ROWS)
      for (Index column = 0; column < dim; column += PANEL)
        multiply<T>({scores.row(row) + block * BLOCK, stride},
                    {paged.values + page(block) + column, dim}, {mixed + row * dim + column, dim},
                    task.rows - row, std::min(BLOCK, reach - block * BLOCK), block > 0,
                    bytes_to_next(block));

  for (Index row = 0; row < task.rows; ++row) {
    T* target = out + (token_of(row) * paged.heads + head_of(row)) * dim;
    for (Index d = 0; d < dim; d += LANES) store(target + d, load(mixed + row * dim + d) / totals[row]);
  }
}

template <class T>
static void attention(PagedHeads<T> paged, Sequences sequences, bool causal, T* out) {
  std::vector<AttentionTask> tasks;
  for (Index sequence = 0; sequence < sequences.count; ++sequence) {
    const Index tokens = sequences.query_starts[sequence + 1] - sequences.query_starts[sequence];
    const Index rows = tokens * (paged.heads / paged.kv_heads);
    for (Index kv_head = 0; kv_head < paged.kv_heads; ++kv_head)
      for (Index row = 0; row < rows; row += QUERY_ROWS)
        tasks.push_back({sequence, kv_head, row, std::min(QUERY_ROWS, rows - row)});
  }
#pragma omp parallel for schedule(dynamic)
  for (size_t i = 0; i < tasks.size(); ++i) attend(paged, sequences, tasks[i], causal, out);
}
