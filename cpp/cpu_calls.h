// Takes each op's custom call to the CPU kernels of the chosen instruction set.
#pragma once

#include <atomic>

#include "cpp/ops.h"
#include "kernels/cpu/kernels.h"

namespace jaxdeform::cpu {

inline const std::vector<const Kernels*> kSupported = SupportedKernels();
inline std::atomic<size_t> chosen{kSupported.size() - 1};

// Rows of 24, 40... channels are whole vectors for AVX2, and would be padded for AVX-512.
inline const Kernels& KernelsFor(int64_t channels, const Hint& hint) {
  const size_t widest = chosen;
  for (size_t i = 0; i <= widest; ++i) {
    if (hint.Word("isa") == kSupported[i]->name) return *kSupported[i];
  }
  const bool prefers_narrower =
      kSupported[widest]->float_lanes == 16 && channels > 16 && channels % 16 == 8;
  return *kSupported[widest - prefers_narrower];
}

inline Convolution ReadConvolution(const Call& call) {
  const SamplingPass pass = ReadColumnsWithoutVectors(call);
  const Sampling& columns = pass.problem;
  const Tensor kernel = call.Operand("kernel");
  const int64_t groups = call.Size("feature_groups"), features = kernel.Axes<3>()[2];
  const int64_t channels = columns.heads * columns.channels;
  Require(channels % groups == 0 && features % groups == 0,
          "attribute feature_groups must divide the channels and the features");
  Require(columns.batch % kernel.batch() == 0, "kernel's batch must divide data's");
  const Shape kernel_axes = {columns.samples, channels / groups, features};
  const Tensor kernel_gradient =
      pass.direction == Direction::kBackward ? call.OptionalResult("kernel_grad") : Tensor();
  return {pass,
          kernel.batch(),
          groups,
          features,
          kernel.Floats(kernel.batch(), kernel_axes),
          OutputOrCotangent(call).Floats(columns.batch, {columns.queries, features}),
          kernel_gradient.Floats(kernel.batch(), kernel_axes)};
}

inline void Run(const Threads& threads, const Call& call) {
  const Hint hint = call.hint();
  if (call.target.op == "prelu") return KernelsFor(0, hint).prelu(threads, ReadPrelu(call));
  if (call.target.op == "deform_conv") {
    const Convolution problem = ReadConvolution(call);
    call.RequireAllRead();
    return KernelsFor(problem.columns.problem.channels, hint).convolve(threads, problem, hint);
  }
  const SamplingPass pass = ReadSampling(call);
  call.RequireAllRead();
  KernelsFor(pass.problem.channels, hint).sample(threads, pass, hint);
}

// The plan that Run would follow on this pool.
inline PlanDescription Describe(const Threads& threads, const Call& call) {
  const Hint hint = call.hint();
  PlanDescription plan = {"prelu"};
  int64_t channels = 0;
  if (call.target.op == "deform_conv") {
    const Convolution problem = ReadConvolution(call);
    channels = problem.columns.problem.channels;
    plan = KernelsFor(channels, hint).describe_convolution(threads, problem, hint);
  } else if (call.target.op != "prelu") {
    const SamplingPass pass = ReadSampling(call);
    channels = pass.problem.channels;
    plan = KernelsFor(channels, hint).describe_sampling(threads, pass, hint);
  }
  // The narrowest of three instruction sets never wins.
  std::vector<std::string> sets;
  for (size_t i = chosen > 1; i <= chosen; ++i) sets.push_back(kSupported[i]->name);
  plan.Add("isa", KernelsFor(channels, hint).name, sets);
  return plan;
}

}  // namespace jaxdeform::cpu
