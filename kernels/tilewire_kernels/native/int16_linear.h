// Linear layers by int16 products. A group of weights stays in the L1 cache while a task's strips
// pass it from L2. All is prefetched by hand: left to the CPU, L2 feeds them at a third the rate.
#pragma once

#include "epilogue.h"
#include "int16.h"
#include "rectangles.h"

namespace int16::layers {

constexpr Index ROWS = LINEAR_SHAPE.rows, VECTORS = LINEAR_SHAPE.vectors;
constexpr Index COLUMNS = VECTORS * LANES, PANELS = COLUMNS / PANEL;
constexpr Index GROUP_WORDS = GROUP_ROWS * COLUMNS;
constexpr Index ROW_BYTES = COLUMNS * sizeof(Word), STEP_BYTES = STEP_WORDS * ROW_BYTES;
constexpr Index TASK_INPUT_BYTES = 600 << 10, TASK_STRIPS = 264 / ROWS;
constexpr Index L2_AHEAD_BYTES = 1024, MEMORY_AHEAD_BYTES = 4096;
using Strip = StripOf<ROWS>;

// [groups, strips]
static const Strip* round_inputs(const LinearCall<float>& call, const Rectangle& task) {
  const Index groups = divide_up(call.depth, GROUP), strips = divide_up(task.rows, ROWS);
  Strip* inputs = scratch<Strip>(groups * strips + 1);  // `multiply` looks one ahead
  for (Index row = 0; row < task.rows; ++row)
    for (Index g = 0; g < groups; ++g) {
      const float* x = call.x + (task.first_row + row) * call.depth + g * GROUP;
      prefetch<L1>(x + 2 * GROUP, GROUP * sizeof(float));
      inputs[g * strips + row / ROWS].fill(row % ROWS, x, call.depth - g * GROUP);
    }
  return inputs;
}

// What is prefetched while one strip multiplies. Null stands for nothing.
struct Upcoming {
  const char *this_group, *next_group;
  Index share;  // bytes of the next group a step. The strips take turns, so memory is never idle.
  const float *out, *residual;
  Index stride;
};

// Not inlined, or the registers that its loop gets depend on all the code around it.
template <int HEIGHT>
__attribute__((noinline)) static void multiply_strip(const Strip& x, const Word* group, Index depth,
                                                     float* sums, bool resume,
                                                     const Upcoming& upcoming) {
  auto fetch = [&](Index step) __attribute__((always_inline)) {
    if (upcoming.this_group) prefetch<L1>(upcoming.this_group + step * STEP_BYTES, STEP_BYTES);
    if (!upcoming.share) return;
    const char *line = upcoming.next_group + step * upcoming.share, *end = line + upcoming.share;
    do prefetch<L2>(line, 1);
    while ((line += 64) < end);
    if (step >= HEIGHT) return;
    prefetch<L1>(sums + step * COLUMNS, ROW_BYTES);
    if (upcoming.out) prefetch<L1>(upcoming.out + step * upcoming.stride, ROW_BYTES);
    if (upcoming.residual) prefetch<L1>(upcoming.residual + step * upcoming.stride, ROW_BYTES);
  };
  multiply<HEIGHT, VECTORS>(x, group, depth, sums, resume, fetch);
}

static void linear_task(const LinearCall<float>& call, Rectangle task) {
  const Index groups = divide_up(call.depth, GROUP), strips = divide_up(task.rows, ROWS);
  const Index out_columns = PANELS * call.panel_columns();
  const Index panel_words = panel_rows(call.depth) * COLUMNS;
  const Index share = divide_up(STEP_BYTES / 64, strips) * 64;
  const Index lead = strips == 1 ? MEMORY_AHEAD_BYTES : L2_AHEAD_BYTES;
  const Strip* inputs = round_inputs(call, task);
  alignas(64) float storage[TASK_STRIPS * ROWS * COLUMNS];

  for (Index panel; task.take(panel);) {
    const Word* group = static_cast<const Word*>(call.weights) + panel * panel_words;
    for (Index g = 0; g < groups; ++g, group += GROUP_WORDS) {
      const char* this_group = reinterpret_cast<const char*>(group) + lead;
      const char* next_group = this_group + GROUP_WORDS * sizeof(Word);
      const Index depth = std::min(GROUP, call.depth - g * GROUP);
      const Index steps = words_for(depth) / STEP_WORDS;
      const bool last = g == groups - 1;

      for (Index strip = 0; strip < strips; ++strip) {
        const Index row = task.first_row + strip * ROWS;
        const Index height = std::min(ROWS, task.rows - strip * ROWS);
        float* sums = storage + strip * ROWS * COLUMNS;
        const Index offset = row * call.columns + panel * out_columns;

        const Upcoming upcoming{strip ? nullptr : this_group,
                                next_group + strip * steps * share,
                                strips > 1 ? share : 0,
                                last ? call.out + offset : nullptr,
                                last && call.residual ? call.residual + offset : nullptr,
                                call.columns};
        with_height<ROWS>(height, [&](auto constant) {
          const Strip& x = inputs[g * strips + strip];
          multiply_strip<constant()>(x, group, depth, sums, g > 0, upcoming);
        });
        if (last) finish(call, {sums, COLUMNS}, row, height, panel * PANELS, PANELS);
      }
    }
  }
}

static void linear(Team& team, const LinearCall<float>& call) {
  const Index strip_bytes = divide_up(call.depth, GROUP) * sizeof(Strip);
  const Index task_strips = std::clamp<Index>(TASK_INPUT_BYTES / strip_bytes, 4, TASK_STRIPS);
  share_rectangles(team, call.rows, ROWS, task_strips, divide_up(call.panels(), PANELS),
                   [&](Rectangle task) { linear_task(call, task); });
}

}  // namespace int16::layers
