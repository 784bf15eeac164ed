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
    Shared shared;
#pragma omp parallel if (in_parallel)
    {
      Team team(shared);
      program(team);
    }
  }

  const Index threads = omp_get_num_threads();

  // One stage: returns once `work` has run for each task from 0 to `count`.
  template <class Work>
  void share(Index count, Work work) {
    const Index first = end_;
    end_ += count;
    for (Index task = shared_.claimed; task < end_;)
      if (shared_.claimed.compare_exchange_weak(task, task + 1)) {
        work(task - first);
        if (++shared_.done == end_ && shared_.sleepers) wake();
        task = shared_.claimed;
      }
    if (shared_.done < end_) wait();
  }

  // The same room on every thread, for the stages up to the next call.
  float* shared_floats(Index count) {
    std::lock_guard lock(shared_.mutex);
    if (Index(shared_.floats.size()) < count) shared_.floats.resize(count);
    return shared_.floats.data();
  }

  // One of `threads`, which the tasks of a stage may share. None is above 0 between stages.
  std::atomic<Index>& countdown(Index index) const { return shared_.countdowns[index].left; }

 private:
  struct alignas(64) Countdown {
    std::atomic<Index> left{0};
  };

  // Tasks are numbered on through all stages.
  struct Shared {
    alignas(64) std::atomic<Index> claimed{0};
    alignas(64) std::atomic<Index> done{0};
    std::atomic<Index> sleepers{0};
    alignas(64) std::mutex mutex;
    std::condition_variable stage_ended;
    std::vector<float> floats;
    std::vector<Countdown> countdowns = std::vector<Countdown>(omp_get_max_threads());
  };

  explicit Team(Shared& shared) : shared_(shared) {}

  // Past a usual wait the other thread is probably not running, and a sleep frees a core for it.
  // To poll from there on would keep interrupting whichever tier has taken that core.
  void wait() const {
    using namespace std::chrono;
    const auto patience = steady_clock::now() + microseconds(60);
    while (steady_clock::now() < patience)
      if (shared_.done >= end_) return;
    std::unique_lock lock(shared_.mutex);
    ++shared_.sleepers;
    shared_.stage_ended.wait(lock, [&] { return shared_.done >= end_; });
    --shared_.sleepers;
  }

  void wake() const {
    { std::lock_guard lock(shared_.mutex); }  // so that none is between its check and its sleep
    shared_.stage_ended.notify_all();
  }

  Shared& shared_;
  Index end_ = 0;
};
