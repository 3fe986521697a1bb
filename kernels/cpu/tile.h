// A tile of queries: brings their samples to a Locator, and takes the gradients back.
//
// It holds one head. Where the operands have their heads last it holds a run of them, side by side
// as in memory, since copying one head's elements out of each cache line costs as much as the sums.
//
// The fused ops hook in here: a ReferenceStage and a Softmax stand between the operands and the
// Locator, which sees ordinary locations and weights.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "kernels/cpu/copy.h"
#include "kernels/cpu/entries.h"
#include "kernels/cpu/locator.h"
#include "kernels/cpu/lookahead.h"
#include "kernels/cpu/reference_stage.h"
#include "kernels/cpu/softmax.h"
#include "kernels/cpu/walk.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

template <typename A>
class Tile {
  static constexpr int kLanes = Simd<A>::kLanes;

 public:
  // Only a problem with references needs its `levels`.
  Tile(const Folded& problem, const Locator<A>& locator, const SamplingTangents& tangents,
       int64_t most_heads = 1, const Levels* levels = nullptr)
      : problem_(problem),
        tangents_(tangents),
        locator_(locator),
        per_index_(problem.layout.queries_per_index),
        terms_(locator.corners() * problem.siblings()),
        capacity_(Max(1, SamplesPerTile(problem.layout, locator.corners()) / problem.samples)) {
    queries_.reserve(capacity_);
    // Whole vectors of 32-bit rows, and one to spare.
    constexpr int64_t kVector = Simd<float>::kLanes;
    const int64_t plane =
        RoundUp((capacity_ * problem.samples + 3) * most_heads, kVector) + kVector;
    const int64_t coordinates = problem.rank * plane, weights = problem.siblings() * plane;
    planes_.plane = plane;
    planes_.sites =
        integers_.Zeros((Planes<A>::kSiteFields + locator.corners()) * plane + coordinates);
    planes_.rows = planes_.sites + Planes<A>::kSiteFields * plane;
    planes_.integers = planes_.rows + locator.corners() * plane;
    planes_.coordinates = reals_.Zeros(2 * (coordinates + weights + terms_ * plane));
    planes_.weights = planes_.coordinates + coordinates;
    planes_.coefficients = planes_.weights + weights;
    planes_.dots = planes_.coefficients + terms_ * plane;
    planes_.weights_gradient = planes_.dots + terms_ * plane;
    planes_.coordinates_gradient = planes_.weights_gradient + weights;
    std::fill_n(planes_.weights, weights, A{1});
    if (tangents.OfCoefficients()) {
      planes_.coefficients_tangent = planes_.dots;
      planes_.weights_tangent = planes_.weights_gradient;
      planes_.coordinates_tangent = planes_.coordinates_gradient;
    }
    if (problem.references) references_.emplace(problem, *levels, tangents, capacity_, plane);
    if (problem.weights_are_logits) {
      softmax_.emplace(problem.samples);
      of_logits_.Zeros(plane);
    }
    if (problem.folds > 1) {
      const int64_t queries = problem.folds + CeilDiv(plane, problem.samples);
      int32_t* const heads = folded_heads_.Reserve(queries * problem.samples);
      for (int64_t i = 0; i < queries; ++i) {
        std::fill_n(heads + i * problem.samples, problem.samples, i % problem.folds);
      }
    }
  }

  int64_t capacity() const { return capacity_; }
  int64_t plane() const { return planes_.plane; }
  // Counted over the whole batch.
  const std::vector<int64_t>& queries() const { return queries_; }

  // The next tile's first query, counted over the whole batch.
  int64_t next_query() const { return next_query_; }

  // Takes live queries off the front of `span`, in one example. `sequel` is the query that the
  // caller will take after the span's.
  void Select(int64_t batch, Span& span, int64_t sequel) {
    if (batch != batch_) {
      batch_ = batch;
      planes_.size = capacity_ * problem_.samples;
      locator_.LoadSites(batch, planes_);
      if (references_) references_->LoadSites(planes_);
    }
    const int64_t first = batch * problem_.queries;
    if (problem_.mask) {
      queries_.clear();
      for (; span.begin < span.end && int64_t(queries_.size()) < capacity_; ++span.begin) {
        if (problem_.IsLive(first + span.begin)) queries_.push_back(first + span.begin);
      }
    } else {
      queries_.resize(Min(capacity_, span.end - span.begin));
      std::iota(queries_.begin(), queries_.end(), first + span.begin);
      span.begin += queries_.size();
    }
    locator_.LoadOrigins(batch, queries_, planes_);
    if (references_) references_->Select(queries_);
    next_query_ = first + (span.begin < span.end ? span.begin : sequel);
  }

  // The entries of the selected queries in the heads [head, head + heads).
  Entries<A> Locate(int64_t head, int64_t heads = 1) {
    head_ = head;
    heads_ = heads;
    planes_.size = queries_.size() * problem_.samples * heads;
    if (problem_.coordinates.dtype == DType::kInt32) {
      MoveCoordinates<kIn>(problem_.coordinates.As<int32_t>(), planes_.integers);
    } else {
      ReadCoordinates(problem_.coordinates,
                      references_ ? references_->offsets() : planes_.coordinates);
    }
    if (tangents_.coordinates) ReadCoordinates(tangents_.coordinates, planes_.coordinates_tangent);
    if (references_) references_->Locate(planes_);

    if (problem_.weights) ReadWeights(problem_.weights, planes_.weights);
    if (softmax_) softmax_->Normalize(planes_.size, planes_.weights, of_logits_.data());
    if (tangents_.weights && softmax_) {
      ReadWeights(tangents_.weights, of_logits_.data());
      softmax_->Differentiate(planes_.size, planes_.weights, of_logits_.data(),
                              planes_.weights_tangent);
    } else if (tangents_.weights) {
      ReadWeights(tangents_.weights, planes_.weights_tangent);
    }

    locator_.Locate(planes_);
    if (problem_.folds > 1 && !queries_.empty()) FoldRows();
    return {int64_t(queries_.size()),
            problem_.samples,
            heads,
            planes_.plane,
            locator_.corners(),
            planes_.rows,
            planes_.coefficients};
  }

  // Whether the operands are short pieces that lie far apart, rather than one stream.
  bool is_strided() const { return problem_.heads > 1; }

  // What the next tile will read and write of the samples of `head`.
  Lookahead NextSamples(int64_t head, const SamplingGradients& results = {}) const {
    Lookahead lookahead;
    if (problem_.layout.heads_last || !is_strided()) return lookahead;
    const int64_t first = problem_.WeightsAt(next_query_, head), rank = problem_.rank;
    const int64_t count = problem_.samples, stride = problem_.heads * count;
    for (const Array array : {problem_.weights, results.weights, tangents_.weights}) {
      lookahead.Add(array, first, stride, count);
    }
    for (const Array array : {problem_.coordinates, results.coordinates, tangents_.coordinates}) {
      lookahead.Add(array, rank * first, rank * stride, rank * count);
    }
    const int64_t length = problem_.references.Length();
    lookahead.Add(problem_.references.array, next_query_ * length, length, length);
    return lookahead;
  }

  // Room for the located entries' dots, as [corners][plane].
  A* DotsByCorner() {
    planes_.dots_are_by_corner = true;
    return planes_.dots;
  }

  // Zeros for the located entries' dots to be added to.
  A* ClearDots() {
    std::fill_n(planes_.dots, terms_ * planes_.plane, A{});
    return planes_.dots;
  }

  // Writes the weights' and the coordinates' gradients, from those dots. For the references,
  // `results` holds the partial sums that AddPartialSums takes.
  void Differentiate(const SamplingGradients& results) {
    locator_.Differentiate(planes_);
    if (results.weights) {
      A* const gradient = softmax_ ? of_logits_.data() : planes_.weights_gradient;
      if (softmax_) {
        softmax_->Differentiate(planes_.size, planes_.weights, planes_.weights_gradient, gradient);
      }
      VisitFloats(results.weights, [&](auto* to) { MoveWeights<kOut>(to, gradient); });
    }
    if (references_ && results.OfLocations()) {
      references_->Differentiate(planes_, queries_, head_, results.references.As<A>());
    }
    if (results.coordinates) {
      VisitFloats(results.coordinates,
                  [&](auto* to) { MoveCoordinates<kOut>(to, planes_.coordinates_gradient); });
    }
  }

 private:
  enum Direction { kIn, kOut };

  // Longer tiles spread their fixed costs further, and leave less of the first-level cache to rows.
  static int64_t SamplesPerTile(const Layout& layout, int corners) {
    return Max(1024 / Max(corners, layout.heads_last ? 8 : 2), 2 * kLanes);
  }

  // A mask drops all of a query's heads, so the selected ones still go round in order.
  void FoldRows() {
    using S = Simd<float>;
    const uint32_t folds = problem_.folds;
    const int32_t* const heads =
        folded_heads_.data() + uint32_t(queries_[0]) % folds * problem_.samples;
    for (int corner = 0, corners = locator_.corners(); corner < corners; ++corner) {
      int32_t* const rows = planes_.rows + corner * planes_.plane;
      for (int64_t i = 0, size = planes_.size; i < size; i += S::kLanes) {
        const S::Index row = S::Load(rows + i);
        S::Store(rows + i, row == ~S::Index{} ? row : row * folds + S::Load(heads + i));
      }
    }
  }

  [[gnu::noinline]] void ReadCoordinates(Array array, A* plane) {
    VisitFloats(array, [&](auto* from) { MoveCoordinates<kIn>(from, plane); });
  }

  [[gnu::noinline]] void ReadWeights(Array array, A* planes) {
    VisitFloats(array, [&](auto* from) { MoveWeights<kIn>(from, planes); });
  }

  template <Direction kDirection, typename T, typename U>
  void MoveCoordinates(T* array, U* plane) {
    Move<kDirection>(array + problem_.CoordinatesAt(0, head_), plane,
                     problem_.rank * problem_.samples, /*siblings=*/1,
                     problem_.layout.queries_per_index);
  }

  template <Direction kDirection, typename T>
  void MoveWeights(T* array, A* planes) {
    for (int sibling = 0; sibling < problem_.siblings(); ++sibling) {
      Move<kDirection>(array + problem_.WeightsAt(0, head_, sibling),
                       planes + sibling * planes_.plane, problem_.samples, problem_.siblings(),
                       /*sharing=*/1);
    }
  }

  // Copies `count` elements of each selected query and located head between a plane and an array,
  // in which a run of `sharing` queries has that many for each head and sibling.
  template <Direction kDirection, typename T, typename U>
  JD_INLINE void Move(T* array, U* plane, int64_t count, int64_t siblings, int64_t sharing) {
    const auto copy = [](T* stored, U* staged, int64_t length) __attribute__((always_inline)) {
      if constexpr (kDirection == kIn) Copy<A>(stored, staged, length);
      if constexpr (kDirection == kOut) Copy<A>(staged, stored, length);
    };
    const int64_t query_stride = siblings * problem_.heads * count, length = count * heads_;
    if (length == query_stride && sharing == 1 && AreConsecutive(queries_)) {
      return copy(array + queries_[0] * query_stride, plane, queries_.size() * length);
    }
    if (!problem_.layout.heads_last) {
      for (const int64_t query : queries_) {
        copy(array + query * query_stride, plane, length);
        plane += length;
      }
      return;
    }
    // A run of only some of the heads has a short piece for each sample.
    const int64_t heads = problem_.heads, pieces = heads_ == heads ? 1 : count,
                  piece = length / pieces;
    for (int64_t query : queries_) {
      T* const stored = array + (sharing == 1 ? query : per_index_.Divide(query)) * query_stride;
      if (piece >= 4) {
        for (int64_t i = 0; i < pieces; ++i) copy(stored + i * heads, plane + i * piece, piece);
      } else if constexpr (kDirection == kIn) {
        CopyByColumns(stored, heads, plane, piece, pieces, piece);
      } else {
        CopyByColumns(plane, piece, stored, heads, pieces, piece);
      }
      plane += length;
    }
  }

  const Folded problem_;
  const SamplingTangents tangents_;
  const Locator<A>& locator_;
  const Divisor per_index_;
  const int64_t terms_, capacity_;
  int64_t batch_ = -1, next_query_ = 0, head_ = 0, heads_ = 1;
  std::vector<int64_t> queries_;
  Buffer<int32_t> integers_;
  Buffer<int32_t> folded_heads_;  // Of each sample, from any head on.
  Buffer<A> reals_;
  Planes<A> planes_ = {};
  std::optional<ReferenceStage<A>> references_;
  std::optional<Softmax<A>> softmax_;
  Buffer<A> of_logits_;  // A plane for their tangent or gradient, and the softmax's scratch.
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
