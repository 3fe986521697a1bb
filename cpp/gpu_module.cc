// jaxdeform._cuda or jaxdeform._rocm: the GPU kernels as XLA FFI handlers.
#include <nanobind/stl/array.h>

#include <future>

#include "cpp/gpu_calls.h"
#include "cpp/module.h"

namespace jaxdeform::gpu {
namespace {

struct Backend {
#if defined(JAXDEFORM_SIMULATOR)  // It runs on XLA's CPU backend, which has no streams.
  using Context = ffi::ThreadPool;
  static void Run(ffi::ThreadPool, const Call& call) { gpu::Run(nullptr, call); }
#else
  using Context = ffi::PlatformStream<void*>;
  static void Run(void* stream, const Call& call) { gpu::Run(stream, call); }
#endif
  static constexpr std::initializer_list<ffi::Traits> kTraits = {ffi::Traits::kCmdBufferCompatible};

  // `ordinal` is a GPU's, or -1 to plan for a typical one without starting the driver.
  static PlanDescription Describe(const Call& call, int ordinal) {
    if (call.target.op.family == Family::kPrelu) return {"prelu"};
    // Selecting a GPU changes the thread's current device, which XLA may rely on. So plan on
    // another thread.
    const auto describe = [&] {
      const Device device = ordinal >= 0 && UseDevice(ordinal) ? CurrentDevice() : Device();
      return Plan::Describe(ReadPass(call), device, call.choices());
    };
    const nb::gil_scoped_release unlocked;
    return std::async(ordinal < 0 ? std::launch::deferred : std::launch::async, describe).get();
  }
};

}  // namespace

// One more expansion, so that nanobind sees the name and not the macro.
#define JD_MODULE(name, variable) NB_MODULE(name, variable)

JD_MODULE(JAXDEFORM_MODULE, module) {
  Module<Backend>::Define(module);
  module.def("build_target", [] { return JAXDEFORM_ARCHS; });
  module.def("workspace_rates", WorkspaceRates);
  module.def("column_bytes", [](std::string_view hint) { return ColumnBytes({hint}); });
}

}  // namespace jaxdeform::gpu
