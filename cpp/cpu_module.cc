// jaxdeform._cpu: the CPU kernels as XLA FFI handlers.
#include <mutex>
#include <utility>

#include "cpp/cpu_calls.h"
#include "cpp/module.h"
#include "cpp/released/targets.h"
#include "kernels/cpu/memory.h"

namespace jaxdeform::cpu {
namespace {

// For tests: if positive, work is split for this many threads, however small it is.
std::atomic<int> forced_threads{0};

// For benchmarks: if positive, calls run as Threads::Modelled describes, one at a time.
std::atomic<int> modelled_threads{0};
std::mutex model_mutex;
Threads::Loops modelled_loops;

Threads::Loops TakeLoops() {
  const std::lock_guard lock(model_mutex);
  return std::exchange(modelled_loops, {});
}

struct Backend {
  using Context = ffi::ThreadPool;
  static constexpr std::initializer_list<ffi::Traits> kTraits = {};
  static constexpr auto& kReleased = released::kCpuTargets;

  static PlanDescription Describe(const Call& call, int threads) {
    const int forced = forced_threads;
    return cpu::Describe(Threads(forced > 0 ? forced : threads, nullptr, forced > 0), call);
  }

  static void Run(ffi::ThreadPool pool, Call call) {
    if (call.target.version < kVersion) released::Upgrade(call);
    for (const Tensor& result : call.results()) {
      AdviseHugePages(result.unchecked().data, result.unchecked().bytes());
    }
    if (const int count = modelled_threads; count > 0) {
      const std::lock_guard lock(model_mutex);
      return cpu::Run(Threads::Modelled(count, modelled_loops), call);
    }
    const auto schedule = [&](std::function<void()> task) { pool.Schedule(std::move(task)); };
    const int forced = forced_threads;
    cpu::Run(forced > 0 ? Threads(forced, schedule, /*is_forced=*/true)
                        : Threads(pool.num_threads(), schedule),
             call);
  }
};

}  // namespace

NB_MODULE(_cpu, module) {
  Module<Backend>::Define(module);
  module.def("force_threads", [](int count) { forced_threads = count; });
  module.def("model_threads", [](int count) { modelled_threads = count; });
  module.def("take_loops", TakeLoops);
  module.def("take_peak_bytes", TakePeakBytes);
  module.def("instruction_sets", [] {
    std::vector<std::string_view> names;
    for (const Kernels* kernels : kSupported) names.push_back(kernels->name);
    return names;
  });
  module.def("build_target", [] { return kSupported[chosen]->name; });
  module.def("use_instruction_set", [](std::string_view name) {
    for (size_t i = 0; i < kSupported.size(); ++i) {
      if (kSupported[i]->name == name) return chosen.store(i);
    }
    throw nb::value_error("not an instruction set of this processor");
  });
}

}  // namespace jaxdeform::cpu
