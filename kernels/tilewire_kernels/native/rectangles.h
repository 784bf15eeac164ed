// Cuts a linear layer's output into tasks, for products that first repack their rows of x.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>

#include "team.h"

// Some rows by some panels. Two threads may work on one, from opposite ends.
class Rectangle {
 public:
  const Index first_row, rows;

  Rectangle(Index first_row, Index rows, Index panel, Index step, std::atomic<Index>& left)
      : first_row(first_row), rows(rows), next_(panel), step_(step), left_(left) {}

  bool take(Index& panel) {
    panel = std::exchange(next_, next_ + step_);
    return left_-- > 0;
  }

 private:
  Index next_, step_;
  std::atomic<Index>& left_;
};

// Equal tasks, in a number that the threads divide. Rows are cut before panels, since tasks side by
// side repack the same rows. Cores that are shared run at different speeds, so a thread that finds
// no task left helps with one of the last.
template <class Work>
static void share_rectangles(Team& team, Index rows, Index strip_rows, Index task_strips,
                             Index panels, Work work) {
  constexpr Index WORTH_REPACKING = 3;  // panels
  const Index strips = divide_up(rows, strip_rows), threads = team.threads;
  Index down = divide_up(strips, task_strips);
  if (down > threads) down = divide_up(down, threads) * threads;
  const Index across = std::min(panels, threads / std::gcd(threads, down));
  // Few rows are bound by memory, which is best read forwards.
  const Index tasks = down * across, helped = strips > 2 ? std::min(tasks, threads) : 0;

  team.share(tasks + helped, [&](Index turn) {
    const bool helps = turn >= tasks;
    const Index task = helps ? 2 * tasks - 1 - turn : turn, i = task / across, j = task % across;
    const Index first_row = i * strips / down * strip_rows;
    const Index height = std::min(rows, (i + 1) * strips / down * strip_rows) - first_row;
    const Index first = j * panels / across, end = (j + 1) * panels / across;

    std::atomic<Index> own;
    auto& left = task < tasks - helped ? own : team.countdown(tasks - 1 - task);
    if (!helps) {
      left = end - first;
      work(Rectangle(first_row, height, first, 1, left));
    } else if (left >= WORTH_REPACKING) {
      work(Rectangle(first_row, height, end - 1, -1, left));
    }
  });
}
