#include "cpp/ops.h"

#include <algorithm>
#include <limits>

#include "cpp/targets.h"

namespace jaxdeform {
namespace {

// The direction of the kernels that serve the target's pass. `splat` is a scatter and
// `local_correlation` a dot, so all of their passes take the backward kernels, except for the
// gradient of their vectors, which is a gather's output.
Direction DirectionOf(const Call& call) {
  const auto [op, direction] = call.target;
  if (op.primal == Primal::kGather) return direction;
  const bool gathers = direction == Direction::kBackward && call.OptionalResult("output");
  return gathers ? Direction::kForward : Direction::kBackward;
}

bool IsBackward(const Call& call) { return DirectionOf(call) == Direction::kBackward; }

// A result that only a backward pass has.
Tensor Gradient(const Call& call, const std::string& name) {
  return IsBackward(call) ? call.OptionalResult(name + "_grad") : Tensor();
}

// An operand that only a tangent pass has.
Tensor Tangent(const Call& call, const std::string& name) {
  const bool is_tangent = DirectionOf(call) == Direction::kTangent;
  return is_tangent ? call.OptionalOperand(name + "_tangent") : Tensor();
}

// Reads the gradient or the tangent of an operand that has been read already.
void ReadDerivatives(const Call& call, const std::string& name, const Array& operand,
                     const Shape& axes, Array SamplingDerivatives::* member, SamplingPass& pass) {
  const int64_t batch = pass.problem.batch;
  pass.gradients.*member = Gradient(call, name).Floats(batch, axes);
  if (operand) pass.tangents.*member = Tangent(call, name).Typed(operand.dtype, batch, axes);
}

// The data and its derivatives, which all sampling calls have in common.
SamplingPass ReadData(const Call& call, bool labels = false) {
  // A scatter reads only the shape and the dtype of the data, so its result can stand in.
  const bool only_scatters = call.target.op.primal == Primal::kScatter && IsBackward(call) &&
                             !Gradient(call, "coordinates") && !Gradient(call, "weights");
  const Tensor data = only_scatters ? call.Result("data_grad") : call.Operand("data");
  const auto [rows, heads, channels] = data.Axes<3>();
  Require(rows <= std::numeric_limits<int32_t>::max(), "data must have fewer than 2^31 rows");
  Require(heads * channels <= std::numeric_limits<uint32_t>::max(),
          "a row of data must have fewer than 2^32 elements");
  SamplingPass pass = {};
  pass.direction = DirectionOf(call);
  Sampling& problem = pass.problem;
  const Tensor coordinates = call.Operand("coordinates");
  problem.batch = coordinates.batch();
  problem.rows = rows;
  problem.heads = heads;
  problem.channels = channels;
  const Shape axes = {rows, heads, channels};
  problem.data = labels ? data.unchecked() : data.Floats(data.batch(), axes);
  problem.data_example = data.BroadcastTo(coordinates);
  const Tensor derivative = IsBackward(call) ? Gradient(call, "data") : Tangent(call, "data");
  problem.derivative_example = derivative.BroadcastTo(coordinates);
  if (IsBackward(call)) {
    pass.gradients.data = derivative.Floats(derivative.batch(), axes);
  } else {
    pass.tangents.data = derivative.Typed(problem.data.dtype, derivative.batch(), axes);
  }
  return pass;
}

void ReadWeights(const Call& call, const Shape& axes, SamplingPass& pass) {
  pass.problem.weights = call.OptionalOperand("weights").Floats(pass.problem.batch, axes);
  ReadDerivatives(call, "weights", pass.problem.weights, axes, &SamplingDerivatives::weights, pass);
}

// Samples laid out as [Q, H, N], with a coordinate for each axis.
SamplingPass ReadPoints(const Call& call, bool integers = false, bool labels = false) {
  SamplingPass pass = ReadData(call, labels);
  Sampling& problem = pass.problem;
  const Tensor coordinates = call.Operand("coordinates");
  const auto [queries, heads, samples, rank] = coordinates.Axes<4>();
  Require(rank <= kMaxRank, "coordinates must have one to three axes");
  problem.queries = queries;
  problem.samples = samples;
  problem.rank = rank;
  const Shape axes = {queries, problem.heads, samples, rank};
  problem.coordinates = integers ? coordinates.Typed(DType::kInt32, problem.batch, axes)
                                 : coordinates.Floats(problem.batch, axes);
  ReadDerivatives(call, "coordinates", problem.coordinates, axes, &SamplingDerivatives::coordinates,
                  pass);
  ReadWeights(call, {queries, problem.heads, samples}, pass);
  return pass;
}

// The last step of reading a sampling: its output or its cotangent.
SamplingPass WithVectors(const Call& call, SamplingPass pass, Broadcast* vector_example = nullptr) {
  Sampling& problem = pass.problem;
  Require(CornersOf(pass.map) > 1 || !(pass.gradients.OfLocations() || pass.tangents.OfLocations()),
          "rounded coordinates have no gradient or tangent");
  const Tensor vectors = OutputOrCotangent(call);
  const bool may_share = vector_example && IsBackward(call);
  if (may_share) *vector_example = vectors.BroadcastTo(call.Operand("coordinates"));
  problem.vectors =
      vectors.Typed(problem.data.dtype, may_share ? vectors.batch() : problem.batch,
                    {problem.queries * problem.VectorsPerQuery(), problem.heads, problem.channels});
  return pass;
}

// Says which level each sample reads, from the number of points in each.
void AssignSamples(const std::vector<int32_t>& points, Levels& map) {
  Require(points.size() <= Levels::kMaxStatic, "an attribute describes too many levels");
  int64_t end = 0;
  for (const int32_t count : points) {
    for (int64_t n = end; n < Min(end + count, Levels::kListedSamples); ++n) {
      map.level_of[n] = map.count;
    }
    map.levels[map.count++].end_sample = end += count;
  }
  Require(end == map.samples && end <= INT32_MAX, "the levels must have a point for each sample");
}

// The attribute "levels" has, for each, its sizes, its start and its number of points.
void ReadStaticLevels(const Call& call, Levels& map) {
  const std::vector<int32_t> numbers = call.List("levels", 0);
  const size_t length = map.rank + 2;
  Require(numbers.size() % length == 0, "attribute levels has the wrong length");
  std::vector<int32_t> points;
  for (size_t i = length - 1; i < numbers.size(); i += length) points.push_back(numbers[i]);
  AssignSamples(points, map);
  for (int i = 0; i < map.count; ++i) {
    const int32_t* const level = &numbers[i * length];
    Require(map.Fits(level, map.rank), "attribute levels must lie inside data");
    for (int axis = 0; axis < map.rank; ++axis) map.levels[i].size[axis] = level[axis];
    map.levels[i].start = level[map.rank];
  }
}

const int32_t* ReadFirstQuery(const Call& call, int64_t batch) {
  return call.OptionalOperand("first_query").Typed(DType::kInt32, batch, {1}).As<int32_t>();
}

// The levels are either the attribute "levels", or the operand "table" with the optional attribute
// "points_per_level".
SamplingPass ReadLevels(const Call& call, Levels::Rule rule) {
  SamplingPass pass = ReadPoints(call, rule == Levels::kIntegers);
  Sampling& problem = pass.problem;
  problem.mask = call.OptionalOperand("mask").Typed(DType::kBool, problem.batch, {problem.queries});
  Require(bool(problem.weights), "weights is missing");
  Levels map = {};
  map.rank = problem.rank;
  map.rule = rule;
  map.samples = problem.samples;
  map.rows = problem.rows;
  map.first_query = ReadFirstQuery(call, problem.batch);
  if (const Tensor table = call.OptionalOperand("table")) {
    map.table =
        table.Typed(DType::kInt32, problem.batch, {map.samples, map.rank + 1}).As<int32_t>();
    if (call.Has("points_per_level")) AssignSamples(call.List("points_per_level", 0), map);
  } else {
    ReadStaticLevels(call, map);
  }
  pass.map = map;
  return pass;
}

// Fused attention, whose coordinates are offsets from references and whose weights are logits.
SamplingPass WithReferences(const Call& call, SamplingPass pass) {
  Sampling& problem = pass.problem;
  const Levels& map = std::get<Levels>(pass.map);
  const Tensor tensor = call.Operand("references");
  const auto [queries, count, width] = tensor.Axes<3>();
  References& references = problem.references;
  references.are_boxes = width == 2 * problem.rank;
  references.are_anchors = call.Flag("anchors");
  Require(map.count > 0, "fused attention needs points_per_level");
  Require((count == 1 || count == map.count || references.are_anchors) && count <= 1 << 16,
          "references must be one for each level, or one for all");
  references.count = Divisor(count);
  references.width = references.are_boxes ? width : problem.rank;
  const Shape axes = {problem.queries, count, references.width};
  references.array = tensor.Floats(problem.batch, axes);
  for (int level = 0; level < map.count; ++level) {
    const int64_t points = map.levels[level].end_sample - map.FirstSample(level);
    references.box_scales[level] = call.Attribute<double>("offset_scale") / Max(points, 1);
  }
  ReadDerivatives(call, "references", references.array, axes, &SamplingDerivatives::references,
                  pass);
  problem.weights_are_logits = true;
  return pass;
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

SamplingPass ReadWindow(const Call& call, VectorPer vector_per) {
  SamplingPass pass = ReadPoints(call);
  pass.problem.layout.vector_per = vector_per;
  Window map = {};
  ReadImage(call, pass.problem, map);
  const auto output = call.Sizes("output", map.rank), window = call.Sizes("window", map.rank);
  for (int axis = 0; axis < map.rank; ++axis) {
    map.output[axis] = Divisor(output[axis]);
    map.window[axis] = Divisor(window[axis]);
  }
  map.stride = call.Sizes("strides", map.rank);
  map.dilation = call.Sizes("dilation", map.rank);
  map.padding = call.Sizes("padding", map.rank, std::numeric_limits<int32_t>::min());
  map.center = call.Sizes("center", map.rank, 0);
  map.scale = call.Attribute<double>("scale");
  map.first_query = ReadFirstQuery(call, pass.problem.batch);
  pass.map = map;
  return pass;
}

// Parses an attribute of space-separated words, where choices[i] becomes Enum(i).
template <typename Enum>
std::vector<Enum> ReadChoices(const Call& call, const std::string& name,
                              std::initializer_list<std::string_view> choices) {
  std::vector<Enum> chosen;
  const std::string_view text = call.Attribute<std::string>(name);
  for (size_t begin = 0, end; begin <= text.size(); begin = end + 1) {
    end = std::min(text.find(' ', begin), text.size());
    const auto found = std::find(choices.begin(), choices.end(), text.substr(begin, end - begin));
    Require(found != choices.end(), "attribute " + name + " has an unknown value");
    chosen.push_back(Enum(found - choices.begin()));
  }
  return chosen;
}

SamplingPass ReadImageSamples(const Call& call, bool labels) {
  SamplingPass pass = ReadPoints(call, /*integers=*/false, labels);
  Pixels map = {};
  ReadImage(call, pass.problem, map);
  const auto methods =
      ReadChoices<Method>(call, "method", {"nearest", "linear", "cubic", "bspline"});
  Require(methods.size() == 1, "attribute method must be one word");
  map.method = methods[0];
  const auto rules =
      ReadChoices<Padding>(call, "padding", {"zeros", "border", "reflect", "mirror", "wrap"});
  Require(rules.size() == 1 || int(rules.size()) == map.rank,
          "attribute padding must have one rule, or one for each axis");
  for (int axis = 0; axis < map.rank; ++axis) map.padding[axis] = rules[axis % rules.size()];
  pass.map = map;
  return pass;
}

// QuadTree's indices are [N, K, H], its scores [N, F, K, H] and its vectors [N * F, H, D]. A query
// is four of a node's F siblings, or one. Returns the scores' axes.
Shape ReadIndices(const Call& call, const Tensor& vectors, SamplingPass& pass) {
  Sampling& problem = pass.problem;
  const Tensor indices = call.Operand("coordinates");
  const auto [nodes, samples, heads] = indices.Axes<3>();
  const int64_t siblings = Max(vectors.Axes<3>()[0] / nodes, 1);
  problem.layout.vector_per = siblings % 4 == 0 ? VectorPer::kSibling : VectorPer::kQuery;
  problem.layout.heads_last = true;
  problem.layout.queries_per_index = siblings / problem.siblings();
  problem.rank = 1;
  problem.samples = samples;
  problem.queries = nodes * problem.layout.queries_per_index;
  problem.coordinates =
      indices.Typed(DType::kInt32, problem.batch, {nodes, samples, problem.heads});
  problem.vectors = vectors.Typed(problem.data.dtype, problem.batch,
                                  {nodes * siblings, problem.heads, problem.channels});
  Indices map = {};
  map.size[0] = problem.rows;
  pass.map = map;
  return {nodes, siblings, samples, problem.heads};
}

}  // namespace

SamplingPass ReadAttention(const Call& call) {
  return ReadLevels(call, call.Flag("discrete") ? Levels::kDiscrete : Levels::kInterpolated);
}

SamplingPass ReadFusedAttention(const Call& call) {
  return WithReferences(call, ReadAttention(call));
}

SamplingPass ReadGeometricAttention(const Call& call) {
  const bool integers = call.Operand("coordinates").unchecked().dtype == DType::kInt32;
  return ReadLevels(call, integers ? Levels::kIntegers : Levels::kRounded);
}

SamplingPass ReadAggregation(const Call& call) {
  SamplingPass pass = ReadWindow(call, VectorPer::kQuery);
  pass.problem.weights_are_logits = call.Flag("softmax");
  Require(pass.problem.weights || !call.Flag("softmax"), "a softmax needs weights");
  return pass;
}

SamplingPass ReadColumns(const Call& call) { return ReadWindow(call, VectorPer::kSample); }

SamplingPass ReadPixels(const Call& call) { return ReadImageSamples(call, /*labels=*/false); }

// The scores are the dots of an aggregation's backward pass, with the operand "vectors" as its
// cotangent. They are bilinear, so their tangent pass is the same with a tangent for an operand.
// Their backward pass weighs by the cotangent: it scatters the vectors into data_grad, or gathers
// the data into vectors_grad.
SamplingPass ReadQuadTreeScores(const Call& call) {
  SamplingPass pass = ReadData(call);
  Require(!pass.tangents, "operand data_tangent is unknown to this call");
  const bool gathers = IsBackward(call) && !pass.gradients.data;
  const Shape axes =
      ReadIndices(call, gathers ? call.Result("vectors_grad") : call.Operand("vectors"), pass);
  (IsBackward(call) ? pass.problem.weights : pass.gradients.weights) =
      OutputOrCotangent(call).Floats(pass.problem.batch, axes);
  pass.direction = gathers ? Direction::kForward : Direction::kBackward;
  return pass;
}

SamplingPass ReadQuadTreeAggregation(const Call& call) {
  SamplingPass pass = ReadData(call);
  ReadWeights(call, ReadIndices(call, OutputOrCotangent(call), pass), pass);
  return pass;
}

Tensor OutputOrCotangent(const Call& call) {
  return IsBackward(call) ? call.Operand("cotangent") : call.Result("output");
}

SamplingPass ReadSampling(const Call& call, Broadcast* vector_example) {
  const Op& op = call.target.op;
  SamplingPass pass = op.read(call);
  if (!pass.problem.vectors) {
    pass = WithVectors(call, pass, op.primal == Primal::kGather ? nullptr : vector_example);
  }
  if (pass.direction == Direction::kTangent && !pass.tangents) pass.direction = Direction::kForward;
  return pass;
}

SamplingPass ReadLabels(const Call& call) {
  const SamplingPass pass = WithVectors(call, ReadImageSamples(call, /*labels=*/true));
  const Sampling& problem = pass.problem;
  Require(
      pass.direction == Direction::kForward && !IsFloat(problem.data.dtype) &&
          CornersOf(pass.map) == 1 && problem.heads * problem.samples == 1 && !problem.weights,
      "attribute fill is for a forward pass over labels, with one nearest sample for each query");
  return pass;
}

Prelu ReadPrelu(const Call& call) {
  // The last two axes come as one: jax 0.10.2 copies 16-bit data to give it a last axis of size 1.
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
  // The Jacobian in x is diagonal, so its tangent goes through the kernels as a cotangent does.
  if (call.target.direction != Direction::kForward) {
    const Tensor derivative = call.Operand(IsBackward(call) ? "cotangent" : "x_tangent");
    problem.cotangent = derivative.Typed(dtype, problem.batch, axes);
  }
  const Tensor result = IsBackward(call) ? Gradient(call, "x") : call.Result("output");
  problem.result = result.Typed(dtype, problem.batch, axes);
  problem.slope_sums = (IsBackward(call) ? call.OptionalResult("slope_sums") : Tensor())
                           .Typed(WideOf(dtype), problem.batch,
                                  {problem.outer_parts, channels, problem.inner_parts});
  return problem;
}

}  // namespace jaxdeform
