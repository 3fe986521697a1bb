// The CPU's three inner loops, each over a tile of entries:
//   gather:   vector[c] = sum over entries of coefficient * row[c]
//   dot:      dots[entry] += sum over c of vector[c] * row[c]
//   scatter:  row[c] += coefficient * vector[c]
//
// `row` is a row of the data, or of its gradient in the scatter. `vector` is a query's result in
// the gather, and its cotangent otherwise. The loops handle only rows of PaddedWidth, in the
// accumulation type A or in bfloat16. staging.h converts and pads everything else.
#pragma once

#include "kernels/cpu/entries.h"
#include "kernels/cpu/lookahead.h"
#include "kernels/sampling.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// Rows of three floats, such as an RGB image's, are read in place as a vector of four lanes.
template <typename A>
constexpr bool IsReadAsFour(int64_t channels) {
  return std::is_same_v<A, float> && channels == 3;
}

// A row is padded to a whole number of SIMD vectors. A row shorter than one is padded to the
// smallest power of two that holds it.
template <typename A>
constexpr int64_t PaddedWidth(int64_t channels) {
  for (int64_t lanes = 1; lanes < Simd<A>::kLanes; lanes *= 2) {
    if (channels <= lanes) return lanes;
  }
  return RoundUp(channels, Simd<A>::kLanes);
}

// The vectors of a tile's queries: the address of each query's first, and the stride to its next.
struct Vectors {
  const Address* of_query;
  int64_t stride;
};

// The arguments that all three loops take, for one head of a tile.
template <typename A>
struct Operands {
  Entries<A> entries;
  int64_t head;  // The index among the heads that `entries` holds.
  Vectors vectors;
  const Lookahead& lookahead;
  int64_t end_channel, first_channel = 0;  // Several threads may split a row's channels.
};

template <typename A>
struct Products {
  // Whether there are loops that take this problem's bfloat16 rows and vectors as they are. Where a
  // row is read only a few times, as in a warp or a decoder, copying it costs more than the sums.
  static bool Takes(const Sampling& problem, int corners) {
    return problem.data.dtype == DType::kBFloat16 && StepOf(corners) == 4 &&
           problem.channels == PaddedWidth<A>(problem.channels);
  }

  static Products For(int corners, VectorPer vector_per, DType dtype = kDTypeOf<A>);

  void (*gather)(const Operands<A>&, const Address* rows);

  // Adds the dot products with `rows` to `dots`, and scatters to `targets`. Either `rows` or
  // `targets` may be null. `dots` is laid out as in Planes, and must have room for three more
  // samples than the tile has.
  void (*dot_and_scatter)(const Operands<A>&, const Address* rows, A* dots, const Address* targets);
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
