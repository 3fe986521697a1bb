#include "kernels/cpu/threads.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

namespace jaxdeform::cpu {
namespace {

// Waking a thread takes about 20 us, in which the caller does about this many multiply-adds.
constexpr double kWorkPerThread = 2e5;

// The state that the threads of one parallel loop share.
//
// The caller may itself be a pool thread, and every other pool thread may be inside a similar loop,
// so waiting for the pool could deadlock. Instead the caller takes tasks too, and waits only for
// tasks that a running thread has claimed. A helper that starts late finds no tasks left, and
// touches nothing but this struct.
struct Loop {
  int64_t tasks;
  const Threads::Body* body;
  std::fenv_t environment;

  std::atomic<int64_t> next{0};
  std::mutex mutex;
  std::condition_variable all_finished;
  int64_t finished = 0;
  std::exception_ptr error;

  void Work(int worker) {
    int64_t done = 0;
    std::exception_ptr failure;
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks; ++done) {
      try {
        if (!failure) (*body)(task, worker);
      } catch (...) {
        failure = std::current_exception();
      }
    }
    const std::lock_guard lock(mutex);
    if (!error) error = std::move(failure);
    if ((finished += done) == tasks) all_finished.notify_one();
  }

  // Works in the caller's floating-point environment. If threads differed in whether they flush
  // subnormals, the results would depend on which thread took a task.
  void Help(int worker) {
    std::fenv_t saved;
    std::fegetenv(&saved);
    std::fesetenv(&environment);
    Work(worker);
    std::fesetenv(&saved);
  }
};

}  // namespace

Threads::Threads(int count, Schedule schedule, bool is_forced)
    : count_(std::max(count, 1)), schedule_(std::move(schedule)), is_forced_(is_forced) {}

Threads Threads::Modelled(int count, Loops& loops) {
  Threads threads(count, nullptr, /*is_forced=*/true);
  threads.loops_ = &loops;
  return threads;
}

void Threads::Model(int64_t tasks, const Body& body) const {
  using Clock = std::chrono::steady_clock;
  std::vector<double>& seconds = loops_->emplace_back();
  for (int64_t task = 0; task < tasks; ++task) {
    const auto start = Clock::now();
    body(task, task % count_);
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
  }
}

Threads Threads::For(double work, const Hint& hint) const {
  const int worth_waking = is_forced_ ? count_ : std::min<double>(count_, work / kWorkPerThread);
  Threads threads = *this;
  threads.count_ = std::clamp(hint.Number("threads", worth_waking), 1, count_);
  return threads;
}

void Threads::Describe(const Threads& taken, PlanDescription& plan) const {
  std::vector<int> counts;
  for (int count = 1; count < count_; count *= 4) counts.push_back(count);
  if (count_ > 1) counts.push_back(count_);
  plan.Add("threads", taken.count_, counts);
}

void Threads::ForEach(int64_t tasks, const Body& body) const {
  if (loops_) return Model(tasks, body);
  if (count_ == 1 || tasks <= 1) {
    for (int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  const auto loop = std::make_shared<Loop>();
  loop->tasks = tasks;
  loop->body = &body;
  std::fegetenv(&loop->environment);
  try {
    for (int worker = 1; worker < std::min<int64_t>(count_, tasks); ++worker) {
      schedule_([loop, worker] { loop->Help(worker); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers that have started refer to `body`, so finish the loop with those.
  }
  loop->Work(0);
  std::unique_lock lock(loop->mutex);
  loop->all_finished.wait(lock, [&] { return loop->finished == tasks; });
  if (loop->error) std::rethrow_exception(std::move(loop->error));
}

void Threads::ForEachBlock(int64_t size, int64_t block,
                           const std::function<void(int64_t, int64_t)>& body) const {
  ForEach((size + block - 1) / block,
          [&](int64_t i, int) { body(i * block, std::min(block, size - i * block)); });
}

}  // namespace jaxdeform::cpu
