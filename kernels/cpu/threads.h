// Parallel loops on a thread pool that belongs to the caller, which is normally XLA.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/plans.h"

namespace jaxdeform::cpu {

class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;
  using Body = std::function<void(int64_t task, int worker)>;

  // `schedule` runs a function on one of the pool's threads, at some later time. If `is_forced`,
  // For() keeps the thread count however little work there is.
  Threads(int count, Schedule schedule, bool is_forced = false);

  // Simulates a pool larger than the machine, for benchmarks. The calling thread runs every task,
  // acting as each worker in turn, and each loop appends its tasks' times in seconds to `loops`.
  using Loops = std::vector<std::vector<double>>;
  static Threads Modelled(int count, Loops& loops);

  int count() const { return count_; }

  // Returns the same pool, limited to as many threads as are worth waking for `work` multiply-adds,
  // or to the number that the hint gives for "threads".
  Threads For(double work, const Hint& hint = {}) const;

  // Records how many threads a plan takes of this pool, and the counts that a tuner should try.
  void Describe(const Threads& taken, PlanDescription& plan) const;

  // Runs `body` for each task in [0, tasks). No two tasks run at once with the same `worker`,
  // which is below count(). Rethrows the first exception of any task.
  void ForEach(int64_t tasks, const Body& body) const;

  // Runs `body` over [0, size), in ranges of `block`.
  void ForEachBlock(int64_t size, int64_t block,
                    const std::function<void(int64_t first, int64_t count)>& body) const;

 private:
  void Model(int64_t tasks, const Body& body) const;

  int count_;
  Schedule schedule_;
  bool is_forced_;
  Loops* loops_ = nullptr;
};

}  // namespace jaxdeform::cpu
