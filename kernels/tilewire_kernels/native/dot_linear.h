// Linear layers by dot-product instructions, which take two or four neighbours along the depth as
// one word. Weights are packed as [panels, groups, Dot::Weights]; a group is a cache line of x.
#pragma once

#include "dot_products.h"
#include "epilogue.h"
#include "rectangles.h"

constexpr Index LINE_WORDS = 16, PANEL_ROW_BYTES = PANEL * sizeof(Word);
constexpr Index TASK_INPUT_BYTES = 320 << 10;  // with two panels, they stay in the L2 cache
constexpr Index STREAM_AHEAD_BYTES = 3072;

// Fetches what is needed next, a little with each row of a panel.
struct Prefetch {
  const char* at;
  Index step;

  Prefetch(const void* start, Index step) : at(static_cast<const char*>(start)), step(step) {}
  __attribute__((always_inline)) void advance() {
    prefetch<L2>(at, PANEL_ROW_BYTES);
    at += step;
  }
};

template <class Dot, class T, class Out>
static void dot_task(const LinearCall<T, Out>& call, Rectangle task) {
  const Index first_row = task.first_row, rows = task.rows;
  const Index groups = divide_up(call.depth, Dot::GROUP), strips = divide_up(rows, Dot::ROWS);
  auto* inputs = scratch<typename Dot::Inputs>(strips * groups);
  for (Index row = 0; row < rows; ++row) {
    const T* x = call.x + (first_row + row) * call.depth;
    for (Index g = 0; g < groups; ++g)
      inputs[row / Dot::ROWS * groups + g].fill(row % Dot::ROWS, x + g * Dot::GROUP,
                                                call.depth - g * Dot::GROUP);
  }

  // The strips share the fetching of the next panel, so memory is never idle while they multiply.
  const Index panel_bytes = groups * sizeof(typename Dot::Weights);
  const Index step = divide_up(Dot::ROW_BYTES, strips), share = panel_bytes / strips;
  const Index lead = strips == 1 ? STREAM_AHEAD_BYTES : panel_bytes;
  alignas(64) float storage[Dot::ROWS * PANEL];
  const Matrix<float> sums{storage, PANEL};
  for (Index panel; task.take(panel);) {
    const auto* weights = static_cast<const typename Dot::Weights*>(call.weights) + panel * groups;
    for (Index strip = 0; strip < strips; ++strip) {
      const Index row = strip * Dot::ROWS, height = std::min(Dot::ROWS, rows - row);
      for (Index r = first_row + row; r < first_row + row + height; ++r) {
        const Index offset = r * call.columns + panel * call.panel_columns();
        __builtin_prefetch(call.out + offset, 1);
        if (call.residual) __builtin_prefetch(call.residual + offset);
      }
      const Prefetch ahead(reinterpret_cast<const char*>(weights) + lead + strip * share, step);
      with_height<Dot::ROWS>(height, [&](auto constant) {
        Dot::template multiply<constant()>(inputs + strip * groups, weights, groups, ahead, sums);
      });
      finish(call, sums, first_row + row, height, panel, 1);
    }
  }
}

template <class Dot, class T, class Out>
static void dot_linear(Team& team, const LinearCall<T, Out>& call) {
  const Index strip_bytes = divide_up(call.depth, Dot::GROUP) * sizeof(typename Dot::Inputs);
  const Index task_strips = std::clamp<Index>(TASK_INPUT_BYTES / strip_bytes, 4, 16);
  share_rectangles(team, call.rows, Dot::ROWS, task_strips, call.panels(),
                   [&](Rectangle task) { dot_task<Dot>(call, task); });
}
