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
                      float* stream, T* normed) {
  const Index rows = batch.tokens(), width = layers->qkv.depth;
  T* qkv = scratch<T, struct Qkv>(rows * layers->qkv.columns);
  T* inner = scratch<T, struct Inner>(rows * std::max(layers->out.depth, layers->down.depth));
  Team::run(true, [&](Team& team) {
    for (Index i = 0; i < count; ++i) {
      const DecoderLayer& layer = layers[i];
      linear<T, T>(team, layer.qkv, normed, nullptr, qkv, rows);
      attention<T>(team, {layer.heads, qkv, caches[2 * i], caches[2 * i + 1], inner}, batch);
      linear(team, layer.out, inner, stream, stream, rows);
      normalize(team, layer.mlp_norm, stream, normed, rows, width);
      linear<T, T>(team, layer.gate_up, normed, nullptr, inner, rows);
      linear(team, layer.down, inner, stream, stream, rows);
      normalize(team, layer.next_norm, stream, normed, rows, width);
    }
  });
}
