// Attention over a paged cache, for prefill, decode and vision tiles alike.
#pragma once

#include "float_attention.h"
#ifdef __AVX512BF16__
#include "pair_attention.h"  // its overloads take over for bfloat16
#endif

template <class T>
INLINE void rotate(T* head, const float* angles, Index half) {
  for (Index d = 0; d < half; d += LANES) {
    const Floats cos = load(angles + d), sin = load(angles + half + d);
    const Floats low = load(head + d), high = load(head + half + d);
    store(head + d, low * cos - high * sin);
    store(head + half + d, high * cos + low * sin);
  }
}

// Norms and rotates queries and keys in place, and files keys and values.
template <class T>
static void rotate_and_store(Team& team, const PagedHeads<T>& paged, const Batch& batch) {
  const Index dim = paged.head_dim, tokens = batch.tokens();
  team.share(divide_up(tokens, BLOCK), [&](Index task) {
    const Index first = task * BLOCK, end = std::min(tokens, first + BLOCK);
    for (Index token = first; batch.rotation && token < end; ++token)
      for (Index index = 0; index < paged.heads + paged.kv_heads; ++index) {
        T* head = paged.head(token, index);
        const Norm& norm = index < paged.heads ? paged.query_norm : paged.key_norm;
        if (norm.weight) normalize_row(norm, head, head, dim);
        rotate(head, batch.rotation + token * dim, dim / 2);
      }

    // Head by head, so that the page being transposed into stays in the L1 cache.
    for (Index kv_head = 0; kv_head < paged.kv_heads; ++kv_head)
      for (Index token = first; token < end; ++token) {
        const Index slot = batch.slots[token], page = paged.page(slot / BLOCK, kv_head);
        const T* key = paged.head(token, paged.heads + kv_head);
        store_token(paged.keys + page, paged.values + page, slot % BLOCK, key,
                    key + paged.kv_heads * dim, dim);
      }
  });
}

template <class T>
static void attention(Team& team, const PagedHeads<T>& paged, const Batch& batch) {
  rotate_and_store(team, paged, batch);
  std::vector<AttentionTask<T>> tasks;
  for (Index sequence = 0; sequence < batch.sequences; ++sequence) {
    const Index tokens = batch.query_starts[sequence + 1] - batch.query_starts[sequence];
    const Index rows = tokens * (paged.heads / paged.kv_heads);
    for (Index kv_head = 0; kv_head < paged.kv_heads; ++kv_head)
      for (Index row = 0; row < rows; row += QUERY_ROWS)
        tasks.push_back({paged, batch, sequence, kv_head, row, std::min(QUERY_ROWS, rows - row)});
  }
  attend(team, tasks);
}
