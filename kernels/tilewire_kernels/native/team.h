// Shares a run of dependent stages among OpenMP's threads, without its barriers.
//
// A barrier waits for every thread, also for one that has lost its core to another tier, and a
// decode step would have hundreds. Here a stage ends when its tasks are done, by whichever threads
// are running, and one that comes late skips ahead.
#pragma once

#include <omp.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "vector.h"

class Team {
 public:
  // Every thread runs `program`, which must ask for the same stages on each.
  template <class Program>
  static void run(bool in_parallel, Program program) {
    Counters counters;
#pragma omp parallel if (in_parallel)
    {
      Team team(counters);
      program(team);
    }
  }

  const Index threads = omp_get_num_threads();

  // One stage: returns once `work` has run for each task from 0 to `count`.
  template <class Work>
  void share(Index count, Work work) {
    const Index first = end_;
    end_ += count;
    for (Index task = counters_.claimed; task < end_;)
      if (counters_.claimed.compare_exchange_weak(task, task + 1)) {
        work(task - first);
        if (++counters_.done == end_ && counters_.sleepers) wake();
        task = counters_.claimed;
      }
    if (counters_.done < end_) wait();
  }

 private:
  // Tasks are numbered on through all stages.
  struct Counters {
    alignas(64) std::atomic<Index> claimed{0};
    alignas(64) std::atomic<Index> done{0};
    std::atomic<Index> sleepers{0};
    alignas(64) std::mutex mutex;
    std::condition_variable stage_ended;
  };

  explicit Team(Counters& counters) : counters_(counters) {}

  // Past a usual wait the other thread is probably not running, and a sleep frees a core for it.
  // To poll from there on would keep interrupting whichever tier has taken that core.
  void wait() const {
    using namespace std::chrono;
    const auto patience = steady_clock::now() + microseconds(60);
    while (steady_clock::now() < patience)
      if (counters_.done >= end_) return;
    std::unique_lock lock(counters_.mutex);
    ++counters_.sleepers;
    counters_.stage_ended.wait(lock, [&] { return counters_.done >= end_; });
    --counters_.sleepers;
  }

  void wake() const {
    { std::lock_guard lock(counters_.mutex); }  // so that none is between its check and its sleep
    counters_.stage_ended.notify_all();
  }

  Counters& counters_;
  Index end_ = 0;
};
