// jaxdeform._cpu: the CPU kernels as XLA FFI handlers.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <atomic>

#include "cpp/ops.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/memory.h"

namespace jaxdeform::cpu {
namespace {

namespace nb = nanobind;

const std::vector<const Kernels*> kSupported = SupportedKernels();
std::atomic<size_t> chosen{kSupported.size() - 1};

// Rows of 8, 24, 40... channels are whole vectors for AVX2, and would be padded for AVX-512.
const Kernels& KernelsFor(int64_t channels) {
  const size_t widest = chosen;
  const bool prefers_narrower = kSupported[widest]->float_lanes == 16 && channels % 16 == 8;
  return *kSupported[widest - prefers_narrower];
}

template <SamplingCall (*Read)(const Call&)>
void Sample(const Threads& threads, const Call& call) {
  const auto [problem, sampler, gradients, is_backward] = Read(call);
  const Kernels& kernels = KernelsFor(problem.channels);
  is_backward ? kernels.sampling_backward(threads, problem, sampler, gradients)
              : kernels.sampling_forward(threads, problem, sampler);
}

void Convolve(const Threads& threads, const Call& call) {
  const auto [columns, sampler, gradients, is_backward] = ReadColumnsWithoutVectors(call);
  const Tensor kernel = call.Operand("kernel");
  const int64_t groups = call.Size("feature_groups"), features = kernel.Axes<3>()[2];
  const int64_t channels = columns.heads * columns.channels;
  Require(channels % groups == 0 && features % groups == 0,
          "attribute feature_groups must divide the channels and the features");
  Require(columns.batch % kernel.batch() == 0, "kernel's batch must divide data's");
  const Shape kernel_axes = {columns.samples, channels / groups, features};
  const Convolution problem = {
      columns,
      std::get<ColumnSampler>(sampler),
      kernel.batch(),
      groups,
      features,
      kernel.Floats(kernel.batch(), kernel_axes),
      OutputOrCotangent(call).Floats(columns.batch, {columns.queries, features})};
  const Array kernel_gradient =
      call.OptionalResult("kernel_grad").Floats(kernel.batch(), kernel_axes);
  const Kernels& kernels = KernelsFor(columns.channels);
  is_backward ? kernels.convolution_backward(threads, problem, {gradients, kernel_gradient})
              : kernels.convolution_forward(threads, problem);
}

void Rectify(const Threads& threads, const Call& call) {
  const Prelu problem = ReadPrelu(call);
  KernelsFor(problem.inner == 1 ? problem.channels : 0).prelu(threads, problem);
}

template <void (*Run)(const Threads&, const Call&)>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      ffi::Ffi::Bind()
          .Ctx<ffi::ThreadPool>()
          .RemainingArgs()
          .RemainingRets()
          .Attrs()
          .To([](ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                 ffi::Dictionary attributes) {
            return Guarded(operands, results, attributes, [&](const Call& call) {
              for (const Tensor& result : call.results()) {
                AdviseHugePages(result.unchecked().data, result.unchecked().bytes());
              }
              const auto schedule = [&](std::function<void()> task) {
                pool.Schedule(std::move(task));
              };
              Run(Threads(pool.num_threads(), schedule), call);
            });
          })
          .release();
  return handler->Call(frame);
}

nb::dict Handlers() {
  nb::dict handlers;
  const auto add = [&](const char* op, XLA_FFI_Handler* handler) {
    handlers[op] = nb::capsule(reinterpret_cast<void*>(handler));
  };
  add("deform_attention", Handle<Sample<ReadDeformAttention>>);
  add("deform_aggregate", Handle<Sample<ReadDeformAggregate>>);
  add("deform_conv", Handle<Convolve>);
  add("geometric_kernel_attention", Handle<Sample<ReadGeometricKernelAttention>>);
  add("quadtree_score", Handle<Sample<ReadQuadtree>>);
  add("quadtree_aggregate", Handle<Sample<ReadQuadtree>>);
  add("prelu", Handle<Rectify>);
  return handlers;
}

}  // namespace

NB_MODULE(_cpu, module) {
  module.def("handlers", Handlers);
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
