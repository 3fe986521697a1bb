#include "cpp/ops.h"

#include <algorithm>
#include <limits>

namespace jaxdeform {
namespace {

// A result that only a backward pass has.
Tensor Gradient(const Call& call, std::string_view name) {
  return call.OptionalOperand("cotangent") ? call.OptionalResult(name) : Tensor();
}

// The operand `name`, if this is a tangent pass that has it. It must be like `primal`.
Array Tangent(const Call& call, std::string_view name, Array primal, int64_t batch,
              const Shape& axes) {
  if (!primal || call.OptionalOperand("cotangent")) return {};
  return call.OptionalOperand(name).Typed(primal.dtype, batch, axes);
}

// The data and its derivatives, which all sampling calls have in common.
SamplingCall ReadData(const Call& call) {
  const Tensor data = call.Operand("data");
  const auto [rows, heads, channels] = data.Axes<3>();
  Require(rows <= std::numeric_limits<int32_t>::max(), "data must have fewer than 2^31 rows");
  Require(heads * channels <= std::numeric_limits<uint32_t>::max(),
          "a row of data must have fewer than 2^32 elements");
  SamplingCall read = {};
  read.is_backward = bool(call.OptionalOperand("cotangent"));
  Sampling& problem = read.problem;
  const Tensor coordinates = call.Operand("coordinates");
  problem.batch = coordinates.batch();
  problem.rows = rows;
  problem.heads = heads;
  problem.channels = channels;
  const Shape axes = {rows, heads, channels};
  problem.data = data.Floats(data.batch(), axes);
  problem.data_example = data.BroadcastTo(coordinates);
  const Tensor derivative =
      read.is_backward ? call.OptionalResult("data_grad") : call.OptionalOperand("data_tangent");
  problem.derivative_example = derivative.BroadcastTo(coordinates);
  if (read.is_backward) {
    read.gradients.data = derivative.Floats(derivative.batch(), axes);
  } else {
    read.tangents.data = derivative.Typed(problem.data.dtype, derivative.batch(), axes);
  }
  return read;
}

void ReadWeights(const Call& call, const Shape& axes, SamplingCall& read) {
  read.problem.weights = call.OptionalOperand("weights").Floats(read.problem.batch, axes);
  read.gradients.weights = Gradient(call, "weights_grad").Floats(read.problem.batch, axes);
  read.tangents.weights =
      Tangent(call, "weights_tangent", read.problem.weights, read.problem.batch, axes);
}

// Samples laid out as [Q, H, N], with a coordinate for each axis.
SamplingCall ReadPoints(const Call& call, bool integers = false) {
  SamplingCall read = ReadData(call);
  Sampling& problem = read.problem;
  const Tensor coordinates = call.Operand("coordinates");
  const auto [queries, heads, samples, rank] = coordinates.Axes<4>();
  Require(rank <= kMaxRank, "coordinates must have one to three axes");
  problem.queries = queries;
  problem.samples = samples;
  problem.rank = rank;
  const Shape axes = {queries, problem.heads, samples, rank};
  problem.coordinates = integers ? coordinates.Typed(DType::kInt32, problem.batch, axes)
                                 : coordinates.Floats(problem.batch, axes);
  read.gradients.coordinates = Gradient(call, "coordinates_grad").Floats(problem.batch, axes);
  read.tangents.coordinates =
      Tangent(call, "coordinates_tangent", problem.coordinates, problem.batch, axes);
  ReadWeights(call, {queries, problem.heads, samples}, read);
  return read;
}

// The last step of reading any sampling but a fused convolution's.
SamplingCall WithVectors(const Call& call, SamplingCall read) {
  Sampling& problem = read.problem;
  Require(CornersOf(read.map) > 1 || !(read.gradients.coordinates || read.tangents.coordinates),
          "rounded coordinates have no gradient or tangent");
  problem.vectors = OutputOrCotangent(call).Typed(
      problem.data.dtype, problem.batch,
      {problem.queries * problem.VectorsPerQuery(), problem.heads, problem.channels});
  return read;
}

// The attribute "levels" has, for each, its sizes, its start and its number of points.
void ReadStaticLevels(const Call& call, Levels& map) {
  const std::vector<int32_t> numbers = call.List("levels", 0);
  const size_t length = map.rank + 2, count = numbers.size() / length;
  Require(numbers.size() == count * length && count <= Levels::kMaxStatic,
          "attribute levels has the wrong length");
  int64_t end = 0;
  for (size_t i = 0; i < count; ++i) {
    const int32_t* const level = &numbers[i * length];
    end += level[map.rank + 1];
    Require(map.Fits(level, map.rank) && end <= INT32_MAX, "attribute levels must lie inside data");
    for (int axis = 0; axis < map.rank; ++axis) map.levels[i].size[axis] = level[axis];
    map.levels[i].start = level[map.rank];
    map.levels[i].end_sample = end;
    for (int64_t n = end - level[map.rank + 1]; n < Min(end, Levels::kListedSamples); ++n) {
      map.level_of[n] = i;
    }
  }
  Require(end == map.samples, "attribute levels must have a point for each sample");
}

SamplingCall ReadLevels(const Call& call, int version, Levels::Rule rule) {
  SamplingCall read = ReadPoints(call, rule == Levels::kIntegers);
  Sampling& problem = read.problem;
  problem.mask = call.OptionalOperand("mask").Typed(DType::kBool, problem.batch, {problem.queries});
  Levels map = {};
  map.rank = problem.rank;
  map.rule = rule;
  map.samples = problem.samples;
  map.rows = problem.rows;
  if (const Tensor table = version == 1 ? call.Operand("table") : call.OptionalOperand("table")) {
    map.table =
        table.Typed(DType::kInt32, problem.batch, {map.samples, map.rank + 1}).As<int32_t>();
  } else {
    ReadStaticLevels(call, map);
  }
  read.map = map;
  return WithVectors(call, read);
}

void ReadImage(const Call& call, const Sampling& problem, Image& map) {
  map.rank = problem.rank;
  map.size = call.Sizes("image", map.rank);
  int64_t pixels = 1;
  for (int axis = 0; axis < map.rank; ++axis) {
    Require(map.size[axis] < kFar, "attribute image must have sides below 2^30");
    pixels = Min(pixels * map.size[axis], problem.rows + 1);
  }
  Require(pixels == problem.rows, "attribute image must give the number of rows of data");
}

SamplingCall ReadWindow(const Call& call, int version, VectorPer vector_per) {
  SamplingCall read = ReadPoints(call);
  read.problem.layout.vector_per = vector_per;
  Window map = {};
  ReadImage(call, read.problem, map);
  if (version == 1) {
    Require(map.rank == 2, "coordinates must have two axes");
    map.output[1] = Divisor(call.Size("output_width"));
    map.window[1] = Divisor(call.Size("window_width"));
  } else {
    const auto output = call.Sizes("output", map.rank), window = call.Sizes("window", map.rank);
    for (int axis = 0; axis < map.rank; ++axis) {
      map.output[axis] = Divisor(output[axis]);
      map.window[axis] = Divisor(window[axis]);
    }
  }
  if (version < 3) map.output[0] = Divisor(int64_t{1} << 32);  // Its queries never start over.
  map.stride = call.Sizes("strides", map.rank);
  map.dilation = call.Sizes("dilation", map.rank);
  map.padding = call.Sizes("padding", map.rank, std::numeric_limits<int32_t>::min());
  map.center = call.Sizes("center", map.rank, 0);
  map.scale = call.Attribute<double>("scale");
  map.first_query = call.OptionalOperand("first_query")
                        .Typed(DType::kInt32, read.problem.batch, {1})
                        .As<int32_t>();
  read.map = map;
  return read;
}

// The enumerator whose place among `choices` the attribute's value has.
template <typename Enum>
Enum ReadChoice(const Call& call, const std::string& name,
                std::initializer_list<std::string_view> choices) {
  const auto found =
      std::find(choices.begin(), choices.end(), call.Attribute<std::string_view>(name));
  Require(found != choices.end(), "attribute " + name + " has an unknown value");
  return Enum(found - choices.begin());
}

}  // namespace

Tensor OutputOrCotangent(const Call& call) {
  const Tensor cotangent = call.OptionalOperand("cotangent");
  return cotangent ? cotangent : call.Result("output");
}

SamplingCall ReadDeformAttention(const Call& call, int version) {
  const bool is_discrete = call.Attribute<bool>("discrete");
  return ReadLevels(call, version, is_discrete ? Levels::kDiscrete : Levels::kInterpolated);
}

SamplingCall ReadGeometricKernelAttention(const Call& call, int version) {
  const bool integers = call.Operand("coordinates").unchecked().dtype == DType::kInt32;
  return ReadLevels(call, version, integers ? Levels::kIntegers : Levels::kRounded);
}

SamplingCall ReadDeformAggregate(const Call& call, int version) {
  return WithVectors(call, ReadWindow(call, version, VectorPer::kQuery));
}

SamplingCall ReadColumnsWithoutVectors(const Call& call, int version) {
  return ReadWindow(call, version, VectorPer::kSample);
}

SamplingCall ReadColumns(const Call& call, int version) {
  return WithVectors(call, ReadColumnsWithoutVectors(call, version));
}

SamplingCall ReadSample(const Call& call, int) {
  SamplingCall read = ReadPoints(call);
  Require(read.problem.samples == 1, "coordinates must have one sample for each query");
  Pixels map = {};
  ReadImage(call, read.problem, map);
  map.method = ReadChoice<Method>(call, "method", {"nearest", "linear", "cubic"});
  map.padding = ReadChoice<Padding>(call, "padding", {"zeros", "border", "reflect", "mirror"});
  read.map = map;
  return WithVectors(call, read);
}

// Scores are [N, F, K, H] and indices [N, K, H]. A query is four of a node's F siblings, or one.
SamplingCall ReadQuadtree(const Call& call, int) {
  SamplingCall read = ReadData(call);
  Sampling& problem = read.problem;
  const Tensor indices = call.Operand("coordinates");
  const auto [nodes, samples, heads] = indices.Axes<3>();
  // Rounding down is safe: the vectors' shape is checked against what comes of it.
  const int64_t siblings = OutputOrCotangent(call).Axes<3>()[0] / nodes;
  problem.layout.vector_per = siblings % 4 == 0 ? VectorPer::kSibling : VectorPer::kQuery;
  problem.layout.heads_last = true;
  problem.layout.queries_per_index = siblings / problem.siblings();
  problem.rank = 1;
  problem.samples = samples;
  problem.queries = nodes * problem.layout.queries_per_index;
  problem.coordinates =
      indices.Typed(DType::kInt32, problem.batch, {nodes, samples, problem.heads});
  ReadWeights(call, {nodes, siblings, samples, problem.heads}, read);
  Indices map = {};
  map.size[0] = problem.rows;
  read.map = map;
  return WithVectors(call, read);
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
  problem.slope_sums = Gradient(call, "slope_sums")
                           .Typed(WideOf(dtype), problem.batch,
                                  {problem.outer_parts, channels, problem.inner_parts});
  call.RequireAllRead();
  return problem;
}

}  // namespace jaxdeform
