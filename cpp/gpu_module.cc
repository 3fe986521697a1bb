// jaxdeform._cuda or jaxdeform._rocm: the GPU kernels as XLA FFI handlers.
#include <nanobind/nanobind.h>

#include "cpp/ops.h"
#include "kernels/gpu/kernels.h"

namespace jaxdeform::gpu {
namespace {

namespace nb = nanobind;

ListedEntries ReadEntries(const Tensor& keys, const Tensor& targets, const Tensor& coefficients,
                          DType wide, int64_t batch, int64_t heads, int64_t samples,
                          int64_t corners, int64_t terms) {
  Require(samples < (int64_t{1} << 31), "a reproducible gradient takes under 2^31 samples a head");
  return {keys.Typed(DType::kInt32, batch, {heads, samples}),
          targets.Typed(DType::kInt32, batch, {heads, samples, corners}),
          coefficients.Typed(wide, batch, {heads, samples, terms})};
}

// XLA's dynamic-slice fusion points a result into the array that it is later written to. Python
// forbids that fusion, but a program exported by an earlier release does not. So a result that was
// to update its namesake in place gets a copy of it, and one on top of another operand is refused.
void PrepareResults(void* stream, const Call& call, bool adds) {
  const Tensor updated = adds ? call.OptionalOperand("data_grad") : Tensor();
  call.RequireAllRead();
  for (const Tensor& result : call.results()) {
    for (const Tensor& operand : call.operands()) {
      const Array to = result.unchecked(), from = operand.unchecked();
      const bool overlap = to.As<char>() < from.As<char>() + from.bytes() &&
                           from.As<char>() < to.As<char>() + to.bytes();
      if (overlap && (result.name() != operand.name() || to.data != from.data)) {
        throw std::invalid_argument("XLA placed result " + std::string(result.name()) +
                                    " on top of operand " + std::string(operand.name()) +
                                    ". Export the program again with this release");
      }
    }
  }
  if (!adds) return;
  const Array sums = call.Result("data_grad").unchecked(), initial = updated.unchecked();
  Require(updated && initial.dtype == sums.dtype && initial.size == sums.size,
          "result data_grad needs an operand data_grad like it, to add to");
  if (initial.data != sums.data) Copy(stream, initial, sums);
}

// With the result "touched", data_grad has the data's type, and "sums" is wide scratch.
void ReadAtomicScatter(const Call& call, SamplingPass& pass) {
  const Sampling& problem = pass.problem;
  const DType wide = WideOf(problem.data.dtype);
  if (const Tensor touched = call.OptionalResult("touched")) {
    const Shape axes = {problem.rows, problem.heads, problem.channels};
    pass.sparse = {touched.Typed(DType::kBool, problem.batch, {problem.rows, problem.heads}),
                   call.Result("data_grad").Typed(problem.data.dtype, problem.batch, axes)};
    pass.gradients.data = call.Result("sums").Typed(wide, problem.batch, axes);
  }
  Require(pass.gradients.data.dtype == wide, "data_grad has the wrong dtype");
  if (call.HasAttribute("merged_samples")) pass.merged_samples = call.Size("merged_samples");
}

template <SamplingReader* kRead, int kVersion>
void Sample(void* stream, const Call& call) {
  const SamplingCall read = kRead(call, kVersion);
  const Sampling& problem = read.problem;
  const DType wide = WideOf(problem.data.dtype);
  Require(problem.samples < 1 << 29, "a query must have fewer than 2^29 samples on a GPU");
  SamplingPass pass = {problem, read.is_backward, read.gradients, {}, read.tangents, {}, 0};
  if (read.gradients.data) ReadAtomicScatter(call, pass);
  if (const Tensor keys = read.is_backward ? call.OptionalResult("keys") : Tensor()) {
    Require(!read.gradients.data, "keys and data_grad exclude each other");
    int corners = 1;  // Of a box.
    VisitSampler(read.map, [&](const auto& sampler) {
      if (kListsBoxes<std::decay_t<decltype(sampler)>>) corners = sampler.kCorners;
    });
    const int64_t boxes = problem.queries * problem.samples * (CornersOf(read.map) / corners);
    pass.entries =
        ReadEntries(keys, call.Result("targets"), call.Result("coefficients"), wide, problem.batch,
                    problem.heads, boxes, corners, corners * problem.siblings());
  }
  PrepareResults(stream, call, read.gradients.data && !pass.sparse.result);
  std::visit([&](const auto& map) { RunSampling(stream, pass, map); }, read.map);
}

void Scatter(void* stream, const Call& call) {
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
  problem.entries = ReadEntries(call.Operand("keys"), targets, coefficients, wide, batch, heads,
                                boxes, corners, corners * problem.siblings);
  problem.order = call.Operand("order").Typed(DType::kInt32, batch, {heads, boxes});
  problem.vectors = vectors.Floats(batch, {problem.vectors_per_example, heads, channels});
  problem.adds = bool(call.OptionalOperand("data_grad"));
  problem.gradient =
      gradient.Typed(problem.adds ? wide : problem.vectors.dtype, batch, {rows, heads, channels});
  problem.first_parts = first_parts.Typed(wide, batch, {heads, problem.slots, corners, channels});
  problem.carries = carries.Typed(wide, batch, {heads, problem.chunks, corners, channels});
  problem.starts = call.Result("starts").Typed(DType::kInt32, batch, {heads, rows});
  problem.sources = call.Result("sources").Typed(DType::kInt32, batch, {heads, rows, corners});
  PrepareResults(stream, call, problem.adds);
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
      ReadEntries(call.Operand("keys"), targets, coefficients, wide, batch, heads, samples, corners,
                  corners * siblings),
      call.Operand("order").Typed(DType::kInt32, batch, {heads, samples}),
      vectors.Floats(batch, {samples / samples_per_vector * siblings, heads, channels}),
      sums.Typed(wide, batch, {rows, heads, channels}),
      carries.Typed(wide, batch, {heads, chunks, channels}),
      call.Result("carry_targets").Typed(DType::kInt32, batch, {heads, chunks})};
  PrepareResults(stream, call, /*adds=*/true);
  ScatterSorted(stream, problem);
}

void Rectify(void* stream, const Call& call) { RunPrelu(stream, ReadPrelu(call)); }

#if defined(JAXDEFORM_SIMULATOR)  // It runs on XLA's CPU backend, which has no streams.
using Context = ffi::ThreadPool;
void* StreamOf(ffi::ThreadPool) { return nullptr; }
#else
using Context = ffi::PlatformStream<void*>;
void* StreamOf(void* stream) { return stream; }
#endif

template <void (*Run)(void*, const Call&)>
XLA_FFI_Error* Handle(XLA_FFI_CallFrame* frame) {
  const auto run = [](auto context, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      ffi::Dictionary attributes) {
    return Guarded(operands, results, attributes,
                   [&](const Call& call) { Run(StreamOf(context), call); });
  };
  static auto* handler = ffi::Ffi::Bind()
                             .Ctx<Context>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs()
                             .To(run, {ffi::Traits::kCmdBufferCompatible})
                             .release();
  return handler->Call(frame);
}

nb::dict Handlers() {
  nb::dict handlers;
  const auto add = [&](const char* op, int version, XLA_FFI_Handler* handler) {
    handlers[nb::make_tuple(op, version)] = nb::capsule(reinterpret_cast<void*>(handler));
  };
  ForEachSamplingOp([&](const char* op, auto version, auto reader) {
    add(op, version, Handle<Sample<reader, version>>);
  });
  add("deform_conv", 1, Handle<Sample<ReadColumns, 1>>);
  add("deform_conv", 2, Handle<Sample<ReadColumns, 2>>);
  add("deform_conv", 3, Handle<Sample<ReadColumns, 3>>);
  add("prelu", 1, Handle<Rectify>);
  add("sorted_scatter", 1, Handle<ScatterV1>);
  add("sorted_scatter", 2, Handle<Scatter>);
  return handlers;
}

}  // namespace

// One more expansion, so that nanobind sees the name and not the macro.
#define JD_MODULE(name, variable) NB_MODULE(name, variable)

JD_MODULE(JAXDEFORM_MODULE, module) {
  module.attr("revision") = kRevision;
  module.def("handlers", Handlers);
  module.def("build_target", [] { return JAXDEFORM_ARCHS; });
}

}  // namespace jaxdeform::gpu
