// The C interface that library.py binds. `bfloat16` tells the element type behind the void pointers.
#pragma once

#include "attention.h"
#include "linear.h"
#include "norm.h"

template <class Call>
static void with_type(bool bfloat16, Call call) {
  bfloat16 ? call(Bfloat16{}) : call(float{});
}

extern "C" {

Index tilewire_lanes() { return LANES; }

void tilewire_linear(const float* x, const void* weights, const float* bias, const float* scale,
                     const float* residual, float* out, Index rows, Index depth, Index columns,
                     Activation activation, Index bfloat16) {
  const LinearCall call{x, bias, scale, residual, out, rows, depth, columns, activation};
  if (bfloat16)
    linear(call, static_cast<const PairedBfloat16*>(weights));
  else
    linear(call, static_cast<const float*>(weights));
}

void tilewire_rms_norm(const void* x, const void* weight, void* out, Index rows, Index width,
                       float epsilon, Index bfloat16) {
  with_type(bfloat16, [&](auto element) {
    using T = decltype(element);
    rms_norm((const T*)x, (const T*)weight, (T*)out, rows, width, epsilon);
  });
}

void tilewire_attention(void* qkv, void* keys, void* values, void* out, const float* rotation,
                        const int64_t* slots, const int64_t* query_starts,
                        const int64_t* context_lengths, const int64_t* block_tables,
                        Index table_width, Index sequences, Index heads, Index kv_heads,
                        Index head_dim, Index causal, Index bfloat16) {
  with_type(bfloat16, [&](auto element) {
    using T = decltype(element);
    const PagedHeads<T> paged{(T*)qkv, (T*)keys, (T*)values, heads, kv_heads, head_dim};
    rotate_and_store(paged, rotation, slots, query_starts[sequences]);
    attention(paged, {query_starts, context_lengths, {block_tables, table_width}, sequences}, causal,
              (T*)out);
  });
}
}
