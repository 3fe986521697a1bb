// Takes each op's custom call to the GPU's planner and kernels.
#pragma once

#include "cpp/targets.h"
#include "kernels/gpu/plan.h"

namespace jaxdeform::gpu {

// An operand data_grad holds float32 (or float64) sums, to which the result of that name adds.
inline Pass ReadPass(const Call& call) {
  Pass pass = {ReadSampling(call)};
  Require(pass.problem.samples < 1 << 29, "a query must have fewer than 2^29 samples on a GPU");
  pass.is_deterministic = call.Flag("deterministic");
  if (const Array& gradient = pass.gradients.data) {
    const DType dtype = pass.problem.data.dtype;
    const Array initial = call.OptionalOperand("data_grad").unchecked();
    pass.accumulates = bool(initial);
    Require(gradient.dtype == WideOf(dtype) || (gradient.dtype == dtype && !initial),
            "data_grad has the wrong dtype");
    Require(!initial || (initial.dtype == gradient.dtype && initial.size == gradient.size),
            "operand data_grad must be like the result that adds to it");
  }
  return pass;
}

// Refuses a result that overlaps an operand. XLA's dynamic-slice fusion (jax 0.12.1) places one so
// unless there is a barrier after the call, which Python adds.
inline void CheckPlacement(const Call& call) {
  for (const Tensor& result : call.results()) {
    for (const Tensor& operand : call.operands()) {
      const Array to = result.unchecked(), from = operand.unchecked();
      const bool overlap = to.As<char>() < from.As<char>() + from.bytes() &&
                           from.As<char>() < to.As<char>() + to.bytes();
      const bool updates = result.name() == operand.name();
      if (updates ? to.data != from.data : overlap) {
        throw std::invalid_argument("XLA placed result " + result.name() +
                                    (updates ? " apart from" : " on top of") + " operand " +
                                    operand.name());
      }
    }
  }
}

inline void Run(void* stream, const Call& call) {
  CheckPlacement(call);
  if (call.target.op.family == Family::kPrelu) {
    const Prelu problem = ReadPrelu(call);
    call.RequireAllRead();
    return RunPrelu(stream, problem);
  }
  const Pass pass = ReadPass(call);
  const Array workspace = call.OptionalResult("workspace").unchecked();
  Require(AreAligned({workspace}, 16), "the workspace must be aligned to 16 bytes");
  call.RequireAllRead();
  const Plan plan = Plan::For(pass, CurrentDevice(), workspace.bytes(), call.choices());
  RunSampling(stream, pass, plan, workspace.data);
}

}  // namespace jaxdeform::gpu
