// The C interface that library.py binds. `bfloat16` tells the element type behind the void pointers.
#pragma once

#include "stack.h"

template <class Call>
static void with_type(bool bfloat16, Call call) {
  bfloat16 ? call(Bfloat16{}) : call(float{});
}

extern "C" {

Index tilewire_lanes() { return LANES; }

void tilewire_linear(const LinearLayer* layer, const void* x, const void* residual, void* out,
                     Index rows, Index bfloat16) {
  with_type(bfloat16, [&](auto element) {
    using T = decltype(element);
    linear(*layer, (const T*)x, (const T*)residual, (T*)out, rows);
  });
}

void tilewire_norm(const Norm* norm, const void* x, void* out, Index rows, Index width,
                   Index bfloat16) {
  with_type(bfloat16, [&](auto element) {
    using T = decltype(element);
    normalize(*norm, (const T*)x, (T*)out, rows, width);
  });
}

void tilewire_attention(const Heads* heads, const Batch* batch, void* qkv, void* keys, void* values,
                        void* out, Index bfloat16) {
  with_type(bfloat16, [&](auto element) {
    using T = decltype(element);
    attention<T>({*heads, (T*)qkv, (T*)keys, (T*)values, (T*)out}, *batch);
  });
}

void tilewire_stack(const DecoderLayer* layers, void* const* caches, const Batch* batch,
                    void* stream, void* normed, Index count, Index bfloat16) {
  with_type(bfloat16, [&](auto element) {
    using T = decltype(element);
    run_stack(layers, count, (T* const*)caches, *batch, (T*)stream, (T*)normed);
  });
}
}
