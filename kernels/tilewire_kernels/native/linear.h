// out = activation(x W^T + bias) * scale + residual, by whichever product suits the weights' format.
#pragma once

#include "float_linear.h"
#include "int16_linear.h"
#include "quads.h"
#ifdef __AVX512BF16__
#include "pairs.h"
#if ZEN == 5
#define SQUEEZES
#include "squeezed.h"
#endif
#endif

template <class T, class Out>
static void linear(Team& team, const LinearLayer& layer, const T* x, const Out* residual, Out* out,
                   Index rows) {
  const LinearCall<T, Out> call{layer, x, residual, out, rows};
  if (layer.format == FLOATS) float_linear<float>(team, call);
  if (layer.format == WIDENED_BFLOAT16) float_linear<PairedBfloat16>(team, call);
  if (layer.format == INT8_QUADS) dot_linear<Int8Quads>(team, call);
  if constexpr (std::is_same_v<T, float>)
    if (layer.format == INT16_PAIRS || layer.format == INT16_CROSSED)
      int16::layers::linear(team, call);
#ifdef __AVX512BF16__
  if constexpr (std::is_same_v<T, Bfloat16>)
    if (layer.format == BFLOAT16_PAIRS) dot_linear<Bfloat16Pairs>(team, call);
#endif
#ifdef SQUEEZES
  if constexpr (std::is_same_v<T, Bfloat16>)
    if (layer.format == SQUEEZED_PAIRS) dot_linear<SqueezedPairs>(team, call);
#endif
}
