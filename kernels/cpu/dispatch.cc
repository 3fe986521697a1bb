#include "kernels/cpu/kernels.h"

#define JD_DECLARE_KERNELS(isa)  \
  namespace isa {                \
  extern const Kernels kKernels; \
  }

namespace jaxdeform::cpu {

#if defined(__x86_64__)
JD_DECLARE_KERNELS(sse2)
JD_DECLARE_KERNELS(avx2)
JD_DECLARE_KERNELS(avx512)

std::vector<const Kernels*> SupportedKernels() {
  std::vector<const Kernels*> kernels = {&sse2::kKernels};
  // Every processor with these two has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return kernels;
  kernels.push_back(&avx2::kKernels);
#if !defined(JAXDEFORM_EMULATE_AVX512)
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) {
    return kernels;
  }
#endif
  kernels.push_back(&avx512::kKernels);
  return kernels;
}
#elif defined(__aarch64__)
JD_DECLARE_KERNELS(neon)
std::vector<const Kernels*> SupportedKernels() { return {&neon::kKernels}; }
#else
JD_DECLARE_KERNELS(generic)
std::vector<const Kernels*> SupportedKernels() { return {&generic::kKernels}; }
#endif

}  // namespace jaxdeform::cpu
