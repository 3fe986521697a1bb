#include "kernels/gpu/kernel_sets.h"

namespace jaxdeform::gpu {

// QuadTree's counterpart of SamplesLast: weights [B, Q, siblings, N, H], and indices
// [B, Q / queries_per_index, N, H].
template <int kCount>
struct HeadsLast {
  static constexpr bool kColumns = false;
  static constexpr int kSiblings = kCount;
  uint32_t heads, samples;
  Divisor queries_per_index;

  explicit HeadsLast(const Sampling& problem)
      : heads(problem.heads),
        samples(problem.samples),
        queries_per_index(problem.layout.queries_per_index) {}

  template <typename Count>
  JD_DEVICE Count WeightAt(Count query, Count head, uint32_t n, int sibling) const {
    return ((query * kSiblings + sibling) * samples + n) * heads + head;
  }
  template <typename Count>
  JD_DEVICE Count PointAt(Count query, Count head, uint32_t n) const {
    return (queries_per_index.DivideShort(query) * samples + n) * heads + head;
  }
};

KernelSet KernelsFor(const Indices& map, const Sampling& problem, int vector) {
  if (problem.siblings() == 4) return ChooseKernels<HeadsLast<4>>(map, problem.data.dtype, vector);
  return ChooseKernels<HeadsLast<1>>(map, problem.data.dtype, vector);
}

}  // namespace jaxdeform::gpu
