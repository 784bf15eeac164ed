// All of a language model's layers in one call. Between a decode step's short products, Python
// would take longer than they do.
#pragma once

#include "attention.h"
#include "linear.h"

struct DecoderLayer {
  LinearLayer qkv, out, gate_up, down;
  Heads heads;
  Norm mlp_norm, next_norm;
};

// caches: each layer's keys, then its values. `stream` and `normed` are updated in place.
template <class T>
static void run_stack(const DecoderLayer* layers, Index count, T* const* caches, const Batch& batch,
                      T* stream, T* normed) {
  const Index rows = batch.tokens(), width = layers->qkv.depth;
  T* qkv = scratch<T, struct Qkv>(rows * layers->qkv.columns);
  T* inner = scratch<T, struct Inner>(rows * std::max(layers->out.depth, layers->down.depth));
  for (const DecoderLayer* layer = layers; layer < layers + count; ++layer, caches += 2) {
    linear<T>(layer->qkv, normed, nullptr, qkv, rows);
    attention<T>({layer->heads, qkv, caches[0], caches[1], inner}, batch);
    linear<T>(layer->out, inner, stream, stream, rows);
    normalize(layer->mlp_norm, stream, normed, rows, width);
    linear<T>(layer->gate_up, normed, nullptr, inner, rows);
    linear<T>(layer->down, inner, stream, stream, rows);
    normalize(layer->next_norm, stream, normed, rows, width);
  }
}
