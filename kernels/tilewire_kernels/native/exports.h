// The C interface that library.py binds. `bfloat16` tells the element type behind the void pointers.
#pragma once

#include "drawing.h"
#include "finite.h"
#include "int16_attention.h"
#include "stack.h"

template <class Call>
static void with_type(bool bfloat16, Call call) {
  bfloat16 ? call(Bfloat16{}) : call(float{});
}

// With `wide`, the second type is float even beside bfloat16.
template <class Call>
static void with_types(bool bfloat16, bool wide, Call call) {
  with_type(bfloat16, [&](auto element) { wide ? call(element, float{}) : call(element, element); });
}

extern "C" {

#ifdef CHECKSUM
Index tilewire_checksum() { return CHECKSUM; }  // see sources.py
#endif
Index tilewire_lanes() { return LANES; }
Index tilewire_crosses() { return int16::CROSSES; }
Index tilewire_int16_panels() { return int16::layers::PANELS; }

// False in a build that is tuned for another CPU. Of AMD's, Zen 5 is the first with VP2INTERSECT.
Index tilewire_suits_cpu() {
#if defined(ZEN) && defined(__x86_64__)
  return __builtin_cpu_is("amd") && ZEN == (__builtin_cpu_supports("avx512vp2intersect") ? 5 : 4);
#else
  return true;
#endif
}

void tilewire_linear(const LinearLayer* layer, const void* x, const void* residual, void* out,
                     Index rows, Index bfloat16, Index wide_out) {
  with_types(bfloat16, wide_out, [&](auto element, auto output) {
    using T = decltype(element);
    using Out = decltype(output);
    Team::run(true, [&](Team& team) {
      linear(team, *layer, (const T*)x, (const Out*)residual, (Out*)out, rows);
    });
  });
}

#ifdef SQUEEZES
// False if a group's weights are too varied.
Index tilewire_squeeze(const uint16_t* weights, SqueezedGroup* groups, Index count) {
  bool fit = true;
#pragma omp parallel for reduction(& : fit)
  for (Index g = 0; g < count; ++g) fit &= groups[g].fill(weights + g * SqueezedGroup::WEIGHTS);
  return fit;
}
#endif

void tilewire_norm(const Norm* norm, const void* x, void* out, Index rows, Index width,
                   Index bfloat16, Index wide_x) {
  with_types(bfloat16, wide_x, [&](auto element, auto input) {
    using T = decltype(element);
    using In = decltype(input);
    Team::run(rows > NORM_ROWS,
              [&](Team& team) { normalize(team, *norm, (const In*)x, (T*)out, rows, width); });
  });
}

void tilewire_attention(const Heads* heads, const Batch* batch, void* qkv, void* keys, void* values,
                        void* out, Index bfloat16) {
  with_type(bfloat16, [&](auto element) {
    using T = decltype(element);
    Team::run(true, [&](Team& team) {
      attention<T>(team, {*heads, (T*)qkv, (T*)keys, (T*)values, (T*)out}, *batch);
    });
  });
}

void tilewire_int16_tile_attention(const float* qkv, float* out, Index tiles, Index positions,
                                   Index heads, Index head_dim) {
  int16::tiles::attention({qkv, out, tiles, positions, heads, head_dim});
}

Index tilewire_has_non_finite(const char* data, Index bytes, Index exponents) {
  return has_non_finite(data, bytes, exponents);
}

void tilewire_draw(const Draw* draws, const float* logits, Index* tokens, Index rows, Index size) {
  Team::run(rows > 1, [&](Team& team) {
    team.share(rows,
               [&](Index row) { tokens[row] = draw_token(logits + row * size, size, draws[row]); });
  });
}

void tilewire_stack(const DecoderLayer* layers, void* const* caches, const Batch* batch,
                    float* stream, void* normed, Index count, Index bfloat16) {
  with_type(bfloat16, [&](auto element) {
    using T = decltype(element);
    run_stack(layers, count, (T* const*)caches, *batch, stream, (T*)normed);
  });
}
}
