// out = activation(x W^T + bias) * scale + residual, in float32, from weights packed as
// [panels, depth, PANEL]. bfloat16 weights widen exactly, in registers: half the reads, no loss.
#pragma once

#include <omp.h>

#include <algorithm>

#include "multiply.h"

enum Activation : Index { IDENTITY, GELU_TANH, SILU_GATE, GELU };

// A task's weights stay in the L2 cache while each strip of x passes them from L1.
constexpr Index TASK_ROWS = 192, TASK_COLUMNS = 128, TASK_DEPTH = 768;
constexpr Index WEIGHT_PREFETCH_BYTES = 4096;

struct LinearCall {
  const float *x, *bias, *scale, *residual;
  float* out;
  Index rows, depth, columns;
  Activation activation;
};

INLINE Floats gelu_tanh(Floats x) { return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x)); }

// By Abramowitz and Stegun's formula 7.1.26 for erf, which is within 1.5e-7.
INLINE Floats gelu(Floats x) {
  const Floats t = 1.f / (1.f + 0.231641888f * larger(x, -x));
  Floats series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = series * t + term;
  const Floats tail = 0.5f * t * series * power_of_two(x * x * (-0.5f * LOG2_E));
  return x * (x < 0.f ? tail : 1.f - tail);
}

// Turns one row of a task's sums into output. A gated panel holds LANES gates, then their values.
INLINE void finish_row(const LinearCall& call, const float* sums, Index row, Index first_panel,
                       Index panels) {
  const bool gated = call.activation == SILU_GATE;
  const Index width = gated ? LANES : PANEL;
  const Index end = std::min(call.columns, (first_panel + panels) * width);
  for (Index column = first_panel * width; column < end; column += LANES) {
    const Index count = end - column, offset = row * call.columns + column;
    Floats value = load(sums);
    if (gated) value = value * sigmoid(value) * load(sums + LANES);
    if (call.bias) value += load(call.bias + column, count);
    if (call.activation == GELU_TANH) value = gelu_tanh(value);
    if (call.activation == GELU) value = gelu(value);
    if (call.scale) value *= load(call.scale + column, count);
    if (call.residual) value += load(call.residual + offset, count);
    store(call.out + offset, value, count);
    sums += gated ? PANEL : LANES;
  }
}

template <class W>
static void linear_task(const LinearCall& call, const W* weights, Index first_row, Index rows,
                        Index first_panel, Index panels) {
  alignas(64) float storage[TASK_ROWS * TASK_COLUMNS];
  const Matrix<float> sums{storage, TASK_COLUMNS};
  const Matrix<const float> x{call.x + first_row * call.depth, call.depth};
  // A lone strip reuses no weight, and memory streams best when read straight through.
  const Index step = rows <= STRIP_ROWS ? call.depth : TASK_DEPTH;

  for (Index k = 0; k < call.depth; k += step) {
    const Index depth = std::min(step, call.depth - k);
    for (Index row = 0; row < rows; row += STRIP_ROWS) {
      const Index height = std::min<Index>(STRIP_ROWS, rows - row);
      for (Index panel = 0; panel < panels; ++panel) {
        const W* start = weights + ((first_panel + panel) * call.depth + k) * PANEL;
        multiply<W>(x.at(row, k), {start, PANEL}, sums.at(row, panel * PANEL), height, depth, k > 0,
                    WEIGHT_PREFETCH_BYTES);
      }
      if (k + depth == call.depth)
        for (Index r = row; r < row + height; ++r)
          finish_row(call, sums.row(r), first_row + r, first_panel, panels);
    }
  }
}

template <class W>
static void linear(const LinearCall& call, const W* weights) {
  const Index panels = divide_up(call.columns, call.activation == SILU_GATE ? LANES : PANEL);
  const Index threads = omp_get_max_threads();
  const Index strips = divide_up(call.rows, STRIP_ROWS);
  const Index down = divide_up(call.rows, TASK_ROWS);
  // Equal tasks, in a number that the threads divide, so that none waits for a straggler.
  const Index across =
      std::min(panels, divide_up(divide_up(panels, TASK_COLUMNS / PANEL), threads) * threads);

#pragma omp parallel for schedule(dynamic)
  for (Index task = 0; task < down * across; ++task) {
    const Index i = task / across, j = task % across;
    const Index first_row = i * strips / down * STRIP_ROWS, first_panel = j * panels / across;
    const Index end_row = std::min(call.rows, (i + 1) * strips / down * STRIP_ROWS);
    linear_task(call, weights, first_row, end_row - first_row, first_panel,
                (j + 1) * panels / across - first_panel);
  }
}
