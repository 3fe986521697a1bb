#include "cpp/released/gpu.h"

namespace jaxdeform::released {
namespace {

using namespace gpu;

BoxList ReadBoxes(const Tensor& keys, const Tensor& targets, const Tensor& coefficients, DType wide,
                  int64_t batch, int64_t heads, int64_t samples, int64_t corners, int64_t terms) {
  Require(samples < (int64_t{1} << 31), "a deterministic gradient takes under 2^31 samples a head");
  return {keys.Typed(DType::kInt32, batch, {heads, samples}),
          targets.Typed(DType::kInt32, batch, {heads, samples, corners}),
          coefficients.Typed(wide, batch, {heads, samples, terms})};
}

void ScatterV2(void* stream, const Call& call) {
  const Tensor gradient = call.Result("data_grad"), vectors = call.Operand("cotangent");
  const Tensor targets = call.Operand("targets"), coefficients = call.Operand("coefficients");
  const Tensor first_parts = call.Result("first_parts"), carries = call.Result("carries");
  const auto [rows, heads, channels] = gradient.Axes<3>();
  const int64_t batch = gradient.batch(), boxes = targets.Axes<3>()[1];
  const int64_t corners = targets.Axes<3>()[2], key_bits = call.Size("key_bits");
  const DType wide = WideOf(vectors.unchecked().dtype);
  SortedScatter problem = {};
  problem.batch = batch;
  problem.rows = rows;
  problem.heads = heads;
  problem.channels = channels;
  problem.boxes = boxes;
  problem.corners = corners;
  problem.siblings = coefficients.Axes<3>()[2] / corners;
  problem.boxes_per_vector = call.Size("boxes_per_vector");
  problem.vectors_per_example = boxes / problem.boxes_per_vector * problem.siblings;
  problem.chunks = carries.Axes<4>()[1];
  problem.slots = Min(rows, boxes);
  problem.key_bits = key_bits;
  Require(key_bits < 32 && rows < int64_t{1} << key_bits, "attribute key_bits must hold the rows");
  Require(boxes % problem.boxes_per_vector == 0,
          "attribute boxes_per_vector must divide the boxes");
  Require(heads * channels <= UINT32_MAX && corners * problem.siblings <= 64,
          "data_grad's rows, or the boxes, are too large");
  problem.list = ReadBoxes(call.Operand("keys"), targets, coefficients, wide, batch, heads, boxes,
                           corners, corners * problem.siblings);
  problem.order = call.Operand("order").Typed(DType::kInt32, batch, {heads, boxes});
  problem.vectors = vectors.Floats(batch, {problem.vectors_per_example, heads, channels});
  problem.adds = bool(call.OptionalOperand("data_grad"));
  problem.gradient =
      gradient.Typed(problem.adds ? wide : problem.vectors.dtype, batch, {rows, heads, channels});
  problem.first_parts = first_parts.Typed(wide, batch, {heads, problem.slots, corners, channels});
  problem.carries = carries.Typed(wide, batch, {heads, problem.chunks, corners, channels});
  problem.starts = call.Result("starts").Typed(DType::kInt32, batch, {heads, rows});
  problem.sources = call.Result("sources").Typed(DType::kInt32, batch, {heads, rows, corners});
  if (problem.adds) call.Operand("data_grad").Typed(wide, batch, {rows, heads, channels});
  PrepareResults(stream, call);
  ScatterSorted(stream, problem);
}

void ScatterV1(void* stream, const Call& call) {
  const Tensor sums = call.Result("data_grad"), vectors = call.Operand("cotangent");
  const Tensor targets = call.Operand("targets"), coefficients = call.Operand("coefficients");
  const Tensor carries = call.Result("carries");
  const auto [rows, heads, channels] = sums.Axes<3>();
  const int64_t batch = sums.batch(), samples = targets.Axes<3>()[1],
                corners = targets.Axes<3>()[2];
  const int64_t siblings = coefficients.Axes<3>()[2] / corners, chunks = carries.Axes<3>()[1];
  const int64_t samples_per_vector = call.Size("samples_per_vector");
  Require(rows < (int64_t{1} << 31), "data_grad must have fewer than 2^31 rows");
  Require(samples % samples_per_vector == 0,
          "attribute samples_per_vector must divide the samples");
  const DType wide = WideOf(vectors.unchecked().dtype);
  const SortedScatterV1 problem = {
      batch,
      rows,
      heads,
      channels,
      samples,
      corners,
      siblings,
      samples_per_vector,
      chunks,
      ReadBoxes(call.Operand("keys"), targets, coefficients, wide, batch, heads, samples, corners,
                corners * siblings),
      call.Operand("order").Typed(DType::kInt32, batch, {heads, samples}),
      vectors.Floats(batch, {samples / samples_per_vector * siblings, heads, channels}),
      sums.Typed(wide, batch, {rows, heads, channels}),
      carries.Typed(wide, batch, {heads, chunks, channels}),
      call.Result("carry_targets").Typed(DType::kInt32, batch, {heads, chunks})};
  call.Operand("data_grad").Typed(wide, batch, {rows, heads, channels});
  PrepareResults(stream, call);
  ScatterSorted(stream, problem);
}

}  // namespace

void Run(void* stream, Call& call) {
  if (call.target.op == "sorted_scatter") {
    return call.target.version == 1 ? ScatterV1(stream, call) : ScatterV2(stream, call);
  }
  Upgrade(call);
  if (call.target.op == "prelu") return gpu::Run(stream, call);
  Pass pass = ReadPass(call);
  const Sampling& problem = pass.problem;
  if (const Tensor keys = call.OptionalResult("keys")) {
    Require(pass.direction == Direction::kBackward && !pass.gradients.data,
            "keys belong to a backward pass without data_grad");
    const int corners = CornersOfBox(pass.map);
    pass.boxes = ReadBoxes(keys, call.Result("targets"), call.Result("coefficients"),
                           WideOf(problem.data.dtype), problem.batch, problem.heads,
                           problem.queries * problem.samples * (CornersOf(pass.map) / corners),
                           corners, corners * problem.siblings());
  }
  // The sparse scatter had the scratch "touched", and float32 "sums" that now serve as workspace.
  call.OptionalResult("touched");
  RunPass(stream, call, pass, call.OptionalResult("sums").unchecked());
}

}  // namespace jaxdeform::released
