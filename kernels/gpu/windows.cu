#include "kernels/gpu/kernel_sets.h"

namespace jaxdeform::gpu {

KernelSet KernelsFor(const Window& map, const Sampling& problem, int vector) {
  if (problem.layout.vector_per == VectorPer::kSample) {
    return ChooseKernels<SamplesLast<true>>(map, problem.data.dtype, vector);
  }
  return ChooseKernels<SamplesLast<false>>(map, problem.data.dtype, vector);
}

}  // namespace jaxdeform::gpu
