// Takes each op's custom call to the CPU kernels of the chosen instruction set.
#pragma once

#include <atomic>

#include "cpp/ops.h"
#include "kernels/cpu/kernels.h"

namespace jaxdeform::cpu {

inline const std::vector<const Kernels*> kSupported = SupportedKernels();
inline std::atomic<size_t> chosen{kSupported.size() - 1};

// Rows of 24, 40... channels are whole vectors for AVX2, and would be padded for AVX-512.
inline const Kernels& KernelsFor(int64_t channels) {
  const size_t widest = chosen;
  const bool prefers_narrower =
      kSupported[widest]->float_lanes == 16 && channels > 16 && channels % 16 == 8;
  return *kSupported[widest - prefers_narrower];
}

template <SamplingReader* kRead, int kVersion>
void Sample(const Threads& threads, const Call& call) {
  const auto [problem, map, gradients, is_backward, tangents] = kRead(call, kVersion);
  call.RequireAllRead();
  const Kernels& kernels = KernelsFor(problem.channels);
  is_backward ? kernels.sampling_backward(threads, problem, map, gradients)
              : kernels.sampling_forward(threads, problem, map, tangents);
}

template <int kVersion>
void Convolve(const Threads& threads, const Call& call) {
  const auto [columns, map, gradients, is_backward, tangents] =
      ReadColumnsWithoutVectors(call, kVersion);
  const Tensor kernel = call.Operand("kernel");
  const int64_t groups = call.Size("feature_groups"), features = kernel.Axes<3>()[2];
  const int64_t channels = columns.heads * columns.channels;
  Require(channels % groups == 0 && features % groups == 0,
          "attribute feature_groups must divide the channels and the features");
  Require(columns.batch % kernel.batch() == 0, "kernel's batch must divide data's");
  const Shape kernel_axes = {columns.samples, channels / groups, features};
  const Convolution problem = {
      columns,
      std::get<Window>(map),
      kernel.batch(),
      groups,
      features,
      kernel.Floats(kernel.batch(), kernel_axes),
      OutputOrCotangent(call).Floats(columns.batch, {columns.queries, features})};
  const Array kernel_gradient =
      is_backward ? call.OptionalResult("kernel_grad").Floats(kernel.batch(), kernel_axes)
                  : Array{};
  call.RequireAllRead();
  const Kernels& kernels = KernelsFor(columns.channels);
  is_backward ? kernels.convolution_backward(threads, problem, {gradients, kernel_gradient})
              : kernels.convolution_forward(threads, problem, tangents);
}

inline void Rectify(const Threads& threads, const Call& call) {
  kSupported[chosen]->prelu(threads, ReadPrelu(call));
}

using Runner = void (*)(const Threads&, const Call&);
template <Runner kRunner>
constexpr std::integral_constant<Runner, kRunner> kConstant;

// Calls f(op, version, its Runner as a constant).
template <typename F>
void ForEachRunner(F f) {
  ForEachSamplingOp([&](const char* op, auto version, auto reader) {
    f(op, version, kConstant<Sample<reader, version>>);
  });
  f("deform_conv", 1, kConstant<Convolve<1>>);
  f("deform_conv", 2, kConstant<Convolve<2>>);
  f("deform_conv", 3, kConstant<Convolve<3>>);
  f("prelu", 1, kConstant<Rectify>);
}

}  // namespace jaxdeform::cpu
