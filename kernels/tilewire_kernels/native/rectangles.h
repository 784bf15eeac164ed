// Cuts a linear layer's output into tasks, for products that first repack their rows of x.
#pragma once

#include <algorithm>
#include <numeric>

#include "team.h"

struct Rectangle {
  Index first_row, rows, first_panel, end_panel;
};

// Equal tasks, in a number that the threads divide, so that none waits for a straggler. Rows are
// cut before panels, since tasks side by side repack the same rows.
template <class Work>
static void share_rectangles(Team& team, Index rows, Index strip_rows, Index task_strips,
                             Index panels, Work work) {
  const Index strips = divide_up(rows, strip_rows), threads = team.threads;
  Index down = divide_up(strips, task_strips);
  if (down > threads) down = divide_up(down, threads) * threads;
  const Index across = std::min(panels, threads / std::gcd(threads, down));

  team.share(down * across, [&](Index task) {
    const Index i = task / across, j = task % across, first_row = i * strips / down * strip_rows;
    const Index end_row = std::min(rows, (i + 1) * strips / down * strip_rows);
    work(Rectangle{first_row, end_row - first_row, j * panels / across, (j + 1) * panels / across});
  });
}
