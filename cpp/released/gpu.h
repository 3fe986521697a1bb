// The released GPU calls, whose scratch arrays were results with names and layouts.
//
// Their deterministic scatter took three steps: a backward pass listed the boxes, XLA sorted their
// keys, and the target sorted_scatter summed them.
#pragma once

#include "cpp/gpu_calls.h"
#include "cpp/released/targets.h"

namespace jaxdeform::released {

// Version 1 of that sum takes a corner at a time. Its scratch is too small for today's kernels.
struct SortedScatterV1 {
  int64_t batch, rows, heads, channels;
  int64_t samples, corners, siblings, samples_per_vector, chunks;

  gpu::BoxList entries;
  Array order, vectors;
  Array sums;           // [B, S, H, D], in the wide type. Added to.
  Array carries;        // [B, H, chunks, D] scratch, in the wide type.
  Array carry_targets;  // [B, H, chunks] int32 scratch.
};
void ScatterSorted(void* stream, const SortedScatterV1& problem);

// Any call of a version below kVersion.
void Run(void* stream, Call& call);

}  // namespace jaxdeform::released
