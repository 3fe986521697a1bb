#include "cpp/ops.h"

#include <limits>

namespace jaxdeform {
namespace {

// The data and its gradient, which all sampling calls have in common.
SamplingCall ReadData(const Call& call) {
  const Tensor data = call.Operand("data");
  const auto [rows, heads, channels] = data.Axes<3>();
  Require(rows <= std::numeric_limits<int32_t>::max(), "data must have fewer than 2^31 rows");
  Require(heads * channels <= std::numeric_limits<uint32_t>::max(),
          "a row of data must have fewer than 2^32 elements");
  SamplingCall read = {};
  read.is_backward = bool(call.OptionalOperand("cotangent"));
  Sampling& problem = read.problem;
  problem.batch = data.batch();
  problem.rows = rows;
  problem.heads = heads;
  problem.channels = channels;
  problem.data = data.Floats(problem.batch, {rows, heads, channels});
  read.gradients.data =
      call.OptionalResult("data_grad").Floats(problem.batch, {rows, heads, channels});
  return read;
}

void ReadWeights(const Call& call, const Shape& axes, SamplingCall& read) {
  read.problem.weights = call.OptionalOperand("weights").Floats(read.problem.batch, axes);
  read.gradients.weights = call.OptionalResult("weights_grad").Floats(read.problem.batch, axes);
}

// Samples laid out as [Q, H, N], with two coordinates each.
template <typename Sampler>
SamplingCall ReadPoints(const Call& call) {
  SamplingCall read = ReadData(call);
  Sampling& problem = read.problem;
  const Tensor coordinates = call.Operand("coordinates");
  problem.queries = coordinates.Axes<4>()[0];
  problem.samples = coordinates.Axes<4>()[2];
  const Shape axes = {problem.queries, problem.heads, problem.samples, 2};
  problem.coordinates = Sampler::kIntegers ? coordinates.Typed(DType::kInt32, problem.batch, axes)
                                           : coordinates.Floats(problem.batch, axes);
  read.gradients.coordinates = call.OptionalResult("coordinates_grad").Floats(problem.batch, axes);
  Require(Sampler::kCorners == 4 || !read.gradients.coordinates,
          "rounded coordinates have no gradient");
  ReadWeights(call, {problem.queries, problem.heads, problem.samples}, read);
  return read;
}

template <typename Sampler>
SamplingCall WithVectors(const Call& call, SamplingCall read) {
  Sampling& problem = read.problem;
  problem.vectors = OutputOrCotangent(call).Typed(
      problem.data.dtype, problem.batch,
      {problem.queries * problem.VectorsPerQuery<Sampler>(), problem.heads, problem.channels});
  return read;
}

template <typename Sampler>
SamplingCall ReadLevels(const Call& call, Sampler sampler = {}) {
  SamplingCall read = ReadPoints<Sampler>(call);
  Sampling& problem = read.problem;
  problem.mask = call.OptionalOperand("mask").Typed(DType::kBool, problem.batch, {problem.queries});
  const Array table =
      call.Operand("table").Typed(DType::kInt32, problem.batch, {problem.samples, 3});
  sampler.table = table.As<int32_t>();
  sampler.samples = problem.samples;
  sampler.rows = problem.rows;
  read.sampler = sampler;
  return WithVectors<Sampler>(call, read);
}

SamplingCall ReadNearest(const Call& call, bool normalized) {
  NearestSampler sampler = {};
  sampler.normalized = normalized;
  return ReadLevels(call, sampler);
}

template <typename Sampler>
SamplingCall ReadGrid(const Call& call) {
  SamplingCall read = ReadPoints<Sampler>(call);
  Sampler sampler = {};
  sampler.image = call.Sizes("image");
  Require(int64_t{sampler.image.first} * sampler.image.second == read.problem.rows,
          "attribute image must give the number of rows of data");
  sampler.stride = call.Sizes("strides");
  sampler.dilation = call.Sizes("dilation");
  sampler.padding = call.Sizes("padding", std::numeric_limits<int32_t>::min());
  sampler.center = call.Sizes("center", 0);
  sampler.output_width = call.Size("output_width");
  sampler.window_width = call.Size("window_width");
  sampler.scale = call.Attribute<double>("scale");
  sampler.first_query = call.OptionalOperand("first_query")
                            .Typed(DType::kInt32, read.problem.batch, {1})
                            .As<int32_t>();
  read.sampler = sampler;
  return read;
}

// Scores are [N, F, K, H] and indices [N, K, H]. A query is kSharing of a node's F siblings.
template <int kSharing>
SamplingCall ReadIndices(const Call& call, SamplingCall read, int64_t siblings) {
  Sampling& problem = read.problem;
  const Tensor indices = call.Operand("coordinates");
  const int64_t nodes = indices.Axes<3>()[0];
  problem.samples = indices.Axes<3>()[1];
  problem.queries = nodes * siblings / kSharing;
  problem.coordinates =
      indices.Typed(DType::kInt32, problem.batch, {nodes, problem.samples, problem.heads});
  ReadWeights(call, {nodes, siblings, problem.samples, problem.heads}, read);
  IndexSampler<kSharing> sampler = {};
  sampler.rows = problem.rows;
  sampler.queries_per_index = siblings / kSharing;
  read.sampler = sampler;
  return WithVectors<IndexSampler<kSharing>>(call, read);
}

}  // namespace

Tensor OutputOrCotangent(const Call& call) {
  const Tensor cotangent = call.OptionalOperand("cotangent");
  return cotangent ? cotangent : call.Result("output");
}

SamplingCall ReadDeformAttention(const Call& call) {
  return call.Attribute<bool>("discrete") ? ReadNearest(call, /*normalized=*/true)
                                          : ReadLevels<BilinearSampler>(call);
}

SamplingCall ReadGeometricKernelAttention(const Call& call) {
  return call.Operand("coordinates").unchecked().dtype == DType::kInt32
             ? ReadLevels<PixelSampler>(call)
             : ReadNearest(call, /*normalized=*/false);
}

SamplingCall ReadDeformAggregate(const Call& call) {
  return WithVectors<GridSampler>(call, ReadGrid<GridSampler>(call));
}

SamplingCall ReadColumnsWithoutVectors(const Call& call) { return ReadGrid<ColumnSampler>(call); }

SamplingCall ReadColumns(const Call& call) {
  return WithVectors<ColumnSampler>(call, ReadColumnsWithoutVectors(call));
}

SamplingCall ReadQuadtree(const Call& call) {
  const SamplingCall read = ReadData(call);
  // Rounding down is safe: the vectors' shape is checked against what comes of it.
  const int64_t siblings =
      OutputOrCotangent(call).Axes<3>()[0] / call.Operand("coordinates").Axes<3>()[0];
  return siblings % 4 == 0 ? ReadIndices<4>(call, read, siblings)
                           : ReadIndices<1>(call, read, siblings);
}

Prelu ReadPrelu(const Call& call) {
  // The last two axes come as one, because XLA copies 16-bit data to give it a last axis of size 1.
  const Tensor x = call.Operand("x");
  const auto [outer, width] = x.Axes<2>();
  const int64_t channels = call.Operand("slope").Axes<1>()[0], inner = width / channels;
  const Shape axes = {outer, channels * inner};
  Prelu problem = {};
  problem.batch = x.batch();
  problem.outer = outer;
  problem.channels = channels;
  problem.inner = inner;
  problem.x = x.Floats(problem.batch, axes);
  problem.outer_parts = CeilDiv(outer, call.Size("part_rows"));
  problem.inner_parts = CeilDiv(inner, call.Size("part_length"));
  const DType dtype = problem.x.dtype;
  problem.slope = call.Operand("slope").Typed(WideOf(dtype), problem.batch, {channels});
  problem.cotangent = call.OptionalOperand("cotangent").Typed(dtype, problem.batch, axes);
  const Tensor result = problem.cotangent ? call.OptionalResult("x_grad") : call.Result("output");
  problem.result = result.Typed(dtype, problem.batch, axes);
  problem.slope_sums = call.OptionalResult("slope_sums")
                           .Typed(WideOf(dtype), problem.batch,
                                  {problem.outer_parts, channels, problem.inner_parts});
  return problem;
}

}  // namespace jaxdeform
