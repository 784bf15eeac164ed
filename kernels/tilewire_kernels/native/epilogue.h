// What follows a linear layer's product: out = activation(sums + bias) * scale + residual.
#pragma once

#include <algorithm>

#include "multiply.h"

enum Activation : Index { IDENTITY, GELU_TANH, SILU_GATE, GELU };
enum Format : Index {
  FLOATS, WIDENED_BFLOAT16, BFLOAT16_PAIRS, INT8_QUADS, INT16_PAIRS, INT16_CROSSED, SQUEEZED_PAIRS
};

struct LinearLayer {
  const void* weights;
  const float *bias, *scale;
  Index depth, columns;
  Activation activation;
  Format format;

  // A gated panel holds LANES gates, then their values.
  Index panel_columns() const { return activation == SILU_GATE ? LANES : PANEL; }
  Index panels() const { return divide_up(columns, panel_columns()); }
};

template <class T, class Out = T>
struct LinearCall : LinearLayer {
  const T* x;
  const Out* residual;
  Out* out;  // may be `residual`
  Index rows;
};

INLINE Floats gelu_tanh(Floats x) {
  const Floats slope = fused(x * x, splat(0.0713548163f * -LOG2_E), splat(1.59576912f * -LOG2_E));
  return damped(x, x * slope);
}

// By Abramowitz and Stegun's formula 7.1.26 for erf, which is within 1.5e-7.
INLINE Floats gelu(Floats x) {
  const Floats t = 1.f / (1.f + 0.231641888f * larger(x, -x));
  Floats series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = series * t + term;
  const Floats tail = 0.5f * t * series * power_of_two(x * x * (-0.5f * LOG2_E));
  return x * (x < 0.f ? tail : 1.f - tail);
}

// For one vector of columns, of which `count` exist.
template <Activation THEN, class T, class Out>
INLINE void finish_columns(const LinearCall<T, Out>& call, Matrix<float> sums, Index first_row,
                           Index rows, Index column, Index count) {
  const Floats bias = call.bias ? load(call.bias + column, count) : Floats{};
  const Floats scale = call.scale ? load(call.scale + column, count) : splat(1.f);
  for (Index row = 0; row < rows; ++row) {
    const Index offset = (first_row + row) * call.columns + column;
    Floats value = load(sums.row(row)) + bias;
    if (THEN == SILU_GATE) value = damped(value, value * -LOG2_E) * load(sums.row(row) + LANES);
    if (THEN == GELU_TANH) value = gelu_tanh(value);
    if (THEN == GELU) value = gelu(value);
    const Floats residual = call.residual ? load(call.residual + offset, count) : Floats{};
    store(call.out + offset, fused(value, scale, residual), count);
  }
}

// `call` is a copy, which no store can alias.
template <Activation THEN, class T, class Out>
INLINE void finish_panels(const LinearCall<T, Out> call, Matrix<float> sums, Index first_row,
                          Index rows, Index column, Index end) {
  for (; column + LANES <= end; column += LANES, sums.data += THEN == SILU_GATE ? PANEL : LANES)
    finish_columns<THEN>(call, sums, first_row, rows, column, LANES);
  if (column < end) finish_columns<THEN>(call, sums, first_row, rows, column, end - column);
}

// Turns the sums of some rows and panels into output.
template <class T, class Out>
static void finish(const LinearCall<T, Out>& call, Matrix<float> sums, Index first_row, Index rows,
                   Index first_panel, Index panels) {
  const Index first = first_panel * call.panel_columns();
  const Index end = std::min(call.columns, first + panels * call.panel_columns());
  switch (call.activation) {
    case IDENTITY: return finish_panels<IDENTITY>(call, sums, first_row, rows, first, end);
    case GELU_TANH: return finish_panels<GELU_TANH>(call, sums, first_row, rows, first, end);
    case SILU_GATE: return finish_panels<SILU_GATE>(call, sums, first_row, rows, first, end);
    case GELU: return finish_panels<GELU>(call, sums, first_row, rows, first, end);
  }
}
