// Reads each op's custom call into the problem that the kernels of any backend take.
#pragma once

#include "cpp/call.h"
#include "kernels/prelu.h"

namespace jaxdeform {

// Any op but PReLU. The operands are data, coordinates, the optional weights, and what the op's
// coordinate map needs. Each direction adds to those:
//
//   forward    the result output
//   tangent    any of the operands data_tangent, coordinates_tangent and so on, and output
//   backward   the operand cotangent, and any of the results data_grad, coordinates_grad and so on
//
// The coordinates give the batch. Any batch axis of data, data_grad or data_tangent may have size 1
// instead. A convolution's output and cotangent are its columns.
//
// `splat` and `local_correlation` are `sample` with the roles of its passes exchanged. Their calls
// have the buffers of `sample`'s backward pass. The exception is the call that gathers their
// vectors' gradient, which has the buffers of `sample`'s forward pass. `splat`'s scatter has no
// operand data.
//
// If `vector_example` is given, the cotangent of those two ops may also have batch axes of size 1,
// and its broadcast is stored there. Only the CPU gives it.
SamplingPass ReadSampling(const Call& call, Broadcast* vector_example = nullptr);

// The readers that ReadSampling starts with. Only QuadTree's read the output or the cotangent.
SamplingPass ReadAttention(const Call& call);
SamplingPass ReadFusedAttention(const Call& call);
SamplingPass ReadGeometricAttention(const Call& call);
SamplingPass ReadAggregation(const Call& call);
SamplingPass ReadColumns(const Call& call);
SamplingPass ReadPixels(const Call& call);
SamplingPass ReadQuadTreeScores(const Call& call);
SamplingPass ReadQuadTreeAggregation(const Call& call);

// A forward `sample` whose data and output are integers or booleans, and whose method is "nearest".
SamplingPass ReadLabels(const Call& call);

Prelu ReadPrelu(const Call& call);

// The op's result, or in a backward pass its cotangent.
Tensor OutputOrCotangent(const Call& call);

}  // namespace jaxdeform
