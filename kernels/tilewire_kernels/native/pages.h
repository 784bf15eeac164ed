// The paged cache, a batch's place in it, and one thread's piece of attention over it.
#pragma once

#include <algorithm>
#include <cmath>

#include "multiply.h"
#include "norm.h"

constexpr Index BLOCK = 32;
constexpr Index QUERY_ROWS = 48;  // (token, head) pairs that share one pass over the cache
constexpr Index MAX_HEAD_DIM = 256;

// Off a power of two, or rows collide in the cache.
INLINE Index score_stride(Index reach) { return divide_up(reach, BLOCK) * BLOCK + 16; }

struct Heads {
  Index heads, kv_heads, head_dim;
  Norm query_norm, key_norm;  // each without a weight if there is none
};

struct Batch {
  const float* rotation;  // [tokens, head_dim], cosines then sines; or null
  const int64_t *slots, *query_starts, *context_lengths;
  Matrix<const int64_t> block_tables;
  Index sequences, causal;

  Index tokens() const { return query_starts[sequences]; }
};

template <class T>
struct PagedHeads : Heads {
  T* qkv;            // [tokens, heads + 2 * kv_heads, head_dim]
  T *keys, *values;  // [blocks, kv_heads, a page]
  T* out;            // [tokens, heads, head_dim]

  T* head(Index token, Index index) const {
    return qkv + (token * (heads + 2 * kv_heads) + index) * head_dim;
  }
  Index page(Index block, Index kv_head) const {
    return (block * kv_heads + kv_head) * BLOCK * head_dim;
  }
};

// Some rows of one sequence that read the same KV head.
template <class T>
struct AttentionTask {
  const PagedHeads<T>& paged;
  const Batch& batch;
  Index sequence, kv_head, first_row, rows;

  Index group() const { return paged.heads / paged.kv_heads; }
  Index token(Index row) const { return batch.query_starts[sequence] + (first_row + row) / group(); }
  Index head(Index row) const { return kv_head * group() + (first_row + row) % group(); }
  Index visible(Index row) const {
    const Index later = batch.causal ? batch.query_starts[sequence + 1] - 1 - token(row) : 0;
    return batch.context_lengths[sequence] - later;
  }
  Index reach() const { return visible(rows - 1); }
  Index page(Index block) const { return paged.page(batch.block_tables.row(sequence)[block], kv_head); }
  const T* keys(Index block) const { return paged.keys + page(block); }
  const T* values(Index block) const { return paged.values + page(block); }
  const T* query(Index row) const { return paged.head(token(row), head(row)); }
  T* target(Index row) const {
    return paged.out + (token(row) * paged.heads + head(row)) * paged.head_dim;
  }
};
