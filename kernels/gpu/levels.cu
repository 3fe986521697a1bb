#include "kernels/gpu/kernel_sets.h"

namespace jaxdeform::gpu {

KernelSet KernelsFor(const Levels& map, const Sampling& problem, int vector) {
  return ChooseKernels<SamplesLast<false>>(map, problem.data.dtype, vector);
}

}  // namespace jaxdeform::gpu
