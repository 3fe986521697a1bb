// Reads each op's custom call into the problem that the kernels of any backend take.
#pragma once

#include "cpp/call.h"
#include "kernels/prelu.h"
#include "kernels/sampling.h"

namespace jaxdeform {

// Operands: data, coordinates, the optional weights, and what the map needs. With a cotangent
// the call is a backward pass, whose results are any of data_grad, coordinates_grad and
// weights_grad. Otherwise its result is output: the gather's, or with any of the operands
// data_tangent, coordinates_tangent and weights_tangent, its tangent. The coordinates give the
// batch. Any batch axis of data, data_grad or data_tangent may have size 1 instead.
struct SamplingCall {
  Sampling problem;
  AnyMap map;
  SamplingGradients gradients;
  bool is_backward;
  SamplingTangents tangents;
};

// Version 2 of the ops on levels and windows has one to three axes, where version 1 has two. It
// also lets the attribute "levels" stand in for the operand "table". In version 3 of those on
// windows, the queries may go through the output's pixels several times.
using SamplingReader = SamplingCall(const Call& call, int version);
SamplingReader ReadDeformAttention, ReadGeometricKernelAttention, ReadDeformAggregate, ReadSample,
    ReadQuadtree;

// A convolution's sampling. A backend that never stores the columns leaves `vectors` unread.
SamplingReader ReadColumns, ReadColumnsWithoutVectors;

template <int kVersion>
using Version = std::integral_constant<int, kVersion>;
template <SamplingReader* kRead>
using Reader = std::integral_constant<SamplingReader*, kRead>;

// Calls f(op, version, its reader as a constant) for the ops that are just a sampling.
template <typename F>
void ForEachSamplingOp(F f) {
  f("deform_attention", Version<1>(), Reader<ReadDeformAttention>());
  f("deform_attention", Version<2>(), Reader<ReadDeformAttention>());
  f("deform_aggregate", Version<1>(), Reader<ReadDeformAggregate>());
  f("deform_aggregate", Version<2>(), Reader<ReadDeformAggregate>());
  f("deform_aggregate", Version<3>(), Reader<ReadDeformAggregate>());
  f("geometric_kernel_attention", Version<1>(), Reader<ReadGeometricKernelAttention>());
  f("geometric_kernel_attention", Version<2>(), Reader<ReadGeometricKernelAttention>());
  f("quadtree_score", Version<1>(), Reader<ReadQuadtree>());
  f("quadtree_aggregate", Version<1>(), Reader<ReadQuadtree>());
  f("sample", Version<1>(), Reader<ReadSample>());
}

Prelu ReadPrelu(const Call& call);

// The buffer that holds an op's result in a forward pass, and its cotangent in a backward pass.
Tensor OutputOrCotangent(const Call& call);

inline DType WideOf(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

}  // namespace jaxdeform
