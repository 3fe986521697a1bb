// Expresses the tangent (JVP) pass as one more gather, so that it reuses the forward inner loops:
//   d(coefficient * row) = coefficient * d(row) + d(coefficient) * row
//
// Each entry becomes these two terms, which the inner loops treat as a sample with twice as many
// corners.
#pragma once

#include <algorithm>

#include "kernels/cpu/entries.h"
#include "kernels/sampling.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

template <typename A>
class GatherTerms {
 public:
  // With no tangents, the terms are the forward pass's.
  GatherTerms(const Sampling& problem, const SamplingTangents& tangents)
      : siblings_(problem.siblings()),
        reads_rows_(!tangents.data || tangents.OfCoefficients()),
        reads_tangent_rows_(tangents.data),
        moves_coefficients_(tangents.OfCoefficients()) {}

  bool reads_rows() const { return reads_rows_; }
  bool reads_tangent_rows() const { return reads_tangent_rows_; }
  int per_entry() const { return reads_rows_ + reads_tangent_rows_; }

  struct Terms {
    Entries<A> entries;
    const Address* rows;
  };

  // Pass null for the rows that are not read.
  Terms Of(Entries<A> entries, const Address* rows, const Address* tangent_rows) {
    if (!moves_coefficients_) return {entries, rows ? rows : tangent_rows};
    const int64_t size = entries.corners * entries.plane;
    if (!tangent_rows) {
      entries.coefficient += siblings_ * size;  // The coefficients' tangents follow them.
      return {entries, rows};
    }
    Address* const both = both_.Reserve(2 * size);
    std::copy_n(rows, size, std::copy_n(tangent_rows, size, both));
    entries.corners *= 2;
    return {entries, both};
  }

 private:
  const int siblings_;
  const bool reads_rows_, reads_tangent_rows_, moves_coefficients_;
  Buffer<Address> both_;
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
