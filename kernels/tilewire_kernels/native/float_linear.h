// Linear layers by float32 multiplication, from weights packed as [panels, depth, PANEL].
// bfloat16 weights widen exactly, in registers: half the reads, no loss.
#pragma once

#include "epilogue.h"
#include "team.h"

// A task's weights stay in the L2 cache while each strip of x passes them from L1.
constexpr Index TASK_ROWS = 192, TASK_COLUMNS = 128, TASK_DEPTH = 768;
constexpr Index WEIGHT_PREFETCH_BYTES = 4096;

static const float* widened(const float* x, Index) { return x; }

static const float* widened(const Bfloat16* x, Index count) {
  float* wide = scratch<float, struct Widened>(count + LANES);
  for (Index i = 0; i < count; i += LANES) store(wide + i, load(x + i, count - i));
  return wide;
}

template <class W, class T, class Out>
static void float_task(const LinearCall<T, Out>& call, Index first_row, Index rows,
                       Index first_panel, Index panels) {
  const W* weights = static_cast<const W*>(call.weights);
  alignas(64) float storage[TASK_ROWS * TASK_COLUMNS];
  const Matrix<float> sums{storage, TASK_COLUMNS};
  const float* inputs = widened(call.x + first_row * call.depth, rows * call.depth);
  const Matrix<const float> x{inputs, call.depth};
  const Index strips = divide_up(rows, STRIP_ROWS);
  // A lone strip reuses no weight, and memory streams best when read straight through.
  const Index step = strips == 1 ? call.depth : TASK_DEPTH;

  for (Index k = 0; k < call.depth; k += step) {
    const Index depth = std::min(step, call.depth - k);
    for (Index strip = 0; strip < strips; ++strip) {
      // Even heights, since a strip of one or two rows has too few sums to hide their latency.
      const Index row = strip * rows / strips, height = (strip + 1) * rows / strips - row;
      for (Index panel = 0; panel < panels; ++panel) {
        const W* start = weights + ((first_panel + panel) * call.depth + k) * PANEL;
        multiply<W>(x.at(row, k), {start, PANEL}, sums.at(row, panel * PANEL), height, depth, k > 0,
                    WEIGHT_PREFETCH_BYTES);
      }
      if (k + depth == call.depth)
        finish(call, sums.at(row, 0), first_row + row, height, first_panel, panels);
    }
  }
}

template <class W, class T, class Out>
static void float_linear(Team& team, const LinearCall<T, Out>& call) {
  const Index panels = call.panels(), threads = team.threads;
  const Index strips = divide_up(call.rows, STRIP_ROWS);
  const Index down = divide_up(call.rows, TASK_ROWS);
  // Equal tasks, in a number that the threads divide, so that none waits for a straggler.
  const Index across =
      std::min(panels, divide_up(divide_up(panels, TASK_COLUMNS / PANEL), threads) * threads);

  team.share(down * across, [&](Index task) {
    const Index i = task / across, j = task % across;
    const Index first_row = i * strips / down * STRIP_ROWS, first_panel = j * panels / across;
    const Index end_row = std::min(call.rows, (i + 1) * strips / down * STRIP_ROWS);
    float_task<W>(call, first_row, end_row - first_row, first_panel,
                  (j + 1) * panels / across - first_panel);
  });
}
