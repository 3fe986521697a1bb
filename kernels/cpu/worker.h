// One thread's share of a pass of a sampling op: the walk over a task's tiles.
#pragma once

#include <cstring>

#include "kernels/cpu/bins.h"
#include "kernels/cpu/narrow.h"
#include "kernels/cpu/staging.h"
#include "kernels/cpu/tangents.h"
#include "kernels/cpu/tile.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// Zeros `count` elements from element `first` on.
inline void Clear(Array array, int64_t first, int64_t count) {
  const int64_t bytes = ByteWidth(array.dtype);
  if (array) std::memset(array.As<char>() + first * bytes, 0, count * bytes);
}

// What all threads of a pass share.
template <typename A>
struct Pass {
  const Folded& problem;
  const AnyMap& map;
  const SamplingPlan plan;
  const SamplingTangents tangents = {};
  const Broadcast vector_example = {};
  const std::unique_ptr<const Locator<A>> locator = Locator<A>::For(problem, map);
  // Filled if the plan's packing is shared.
  Pack<A> rows = {problem, problem.data}, tangent_rows = {problem, tangents.data};
};

template <typename A>
class Worker {
 public:
  explicit Worker(const Pass<A>& pass)
      : problem_(pass.problem),
        map_(pass.map),
        vector_example_(pass.vector_example),
        corners_(pass.locator->corners()),
        width_(pass.plan.format.summed_width),
        as_columns_(problem_.IsWarp()),
        terms_(problem_, pass.tangents),
        products_(Products<A>::For(corners_ * terms_.per_entry(),
                                   as_columns_ ? VectorPer::kSample : problem_.layout.vector_per,
                                   pass.plan.DTypeOfLoops())),
        tile_(problem_, *pass.locator, pass.tangents,
              problem_.layout.heads_last
                  ? Max(pass.plan.tasks.most_heads(),
                        pass.plan.owners.value_or(pass.plan.tasks).most_heads())
                  : 1,
              std::get_if<Levels>(&map_)),
        rows_(problem_, problem_.data, pass.rows, pass.plan),
        tangent_rows_(problem_, pass.tangents.data, pass.tangent_rows, pass.plan),
        vectors_(tile_.capacity(), problem_.siblings(), problem_.channels, as_columns_,
                 pass.plan.DTypeOfLoops()),
        list_(pass.plan.binning.capacity,
              as_columns_ ? VectorPer::kSample : problem_.layout.vector_per) {
    if (pass.plan.lanes == Lanes::kSamples) narrow_.emplace(problem_, corners_, tile_.plane());
  }

  void Forward(const Task& task) {
    ForEachMasked(task, [&](int64_t query) {
      const auto place = PlaceOf(task.first_head);
      for (int sibling = 0; sibling < problem_.siblings(); ++sibling) {
        Clear(place.array, place.Start(query) + sibling * place.stride,
              task.heads * problem_.channels);
      }
    });
    OpenRows(task);
    ForEachTile(task, [&](int64_t first_head, const Entries<A>& located) {
      if constexpr (std::is_same_v<A, float>) {
        if (narrow_) return narrow_->Gather(located, tile_.queries()[0]);
      }
      const auto [entries, rows] = terms_.Of(
          located, terms_.reads_rows() ? rows_.Find(first_head, located) : nullptr,
          terms_.reads_tangent_rows() ? tangent_rows_.Find(first_head, located) : nullptr);
      for (int64_t h = 0; h < entries.heads; ++h) {
        const auto place = PlaceOf(first_head + h);
        products_.gather({entries, h, vectors_.Reserve(place, tile_.queries()),
                          NextTile(first_head + h), problem_.channels},
                         rows);
        vectors_.Write(place, tile_.queries());
      }
    });
  }

  // Leaves the task's share of the data's gradient in `sums`, as [heads][S][width], if given.
  // With `lists`, it lists that share instead.
  void Backward(const Task& task, const SamplingGradients& results, A* sums, bool lists = false) {
    const bool needs_dots = results.OfCoefficients();
    const int64_t head_size = problem_.rows * width_;
    A* const spare = spare_row_.Zeros(width_);
    vector_shift_ = (vector_example_[task.batch] - task.batch) * problem_.queries;
    if (sums) std::memset(sums, 0, task.heads * head_size * sizeof(A));
    if (needs_dots) {
      ForEachMasked(task, [&](int64_t query) { ClearGradients(task, query, results); });
      OpenRows(task);
    }
    ForEachTile(task, [&](int64_t first_head, const Entries<A>& located) {
      // In `splat`'s tangent pass, this swaps the coefficients for their tangents.
      const Entries<A> entries = terms_.Of(located, nullptr, nullptr).entries;
      if (lists) ListUpdates(problem_.derivative_example[task.batch], first_head, entries);
      if (!needs_dots && !sums) return;
      if constexpr (std::is_same_v<A, float>) {
        if (narrow_) {
          A* const dots = needs_dots ? tile_.DotsByCorner() : nullptr;
          narrow_->DotAndScatter(entries, tile_.queries()[0], tile_.queries()[0] + vector_shift_,
                                 dots, sums, results.coordinates);
          if (needs_dots) tile_.Differentiate(results);
          return;
        }
      }
      const int64_t first = (first_head - task.first_head) * head_size;
      const Address* const rows = needs_dots ? rows_.Find(first_head, entries) : nullptr;
      const Address* const targets =
          sums ? targets_.Find(entries, Rows<A>{sums + first, width_, head_size, spare}) : nullptr;
      A* const dots = needs_dots ? tile_.ClearDots() : nullptr;
      for (int64_t h = 0; h < entries.heads; ++h) {
        const Vectors cotangents = vectors_.Read(PlaceOf(first_head + h), tile_.queries());
        products_.dot_and_scatter(
            {entries, h, cotangents, NextTile(first_head + h, results), problem_.channels}, rows,
            dots, targets);
      }
      if (needs_dots) tile_.Differentiate(results);
    });
  }

  List<A>& list() { return list_; }
  A* ReserveSums(int64_t count) { return sums_.Reserve(count); }

 private:
  // The width of a strip, as the bytes of one of its lines in one head. About ten lines of each of
  // four levels are in use at a time, and they and their gradients should fit in 512 KiB of L2.
  static constexpr int64_t kStripBytes = 4 << 10;

  // Calls f(first head, entries).
  template <typename F>
  void ForEachTile(const Task& task, F f) {
    const int64_t heads = problem_.layout.heads_last ? task.heads : 1;
    const int64_t strip = RoundUp(CeilDiv(kStripBytes, width_ * sizeof(A)), tile_.capacity());
    std::vector<Span> spans = Walk(problem_, map_, task.batch, {task.begin, task.end}, strip);
    for (auto span = spans.begin(); span != spans.end(); ++span) {
      while (span->begin < span->end) {
        tile_.Select(task.batch, *span, span + 1 == spans.end() ? span->end : span[1].begin);
        for (int64_t head = task.first_head; head < task.first_head + task.heads; head += heads) {
          Entries<A> entries = tile_.Locate(head, heads);
          if (as_columns_) std::swap(entries.queries, entries.samples);
          f(head, entries);
        }
      }
    }
  }

  // Rows and vectors are numbered as they lie in memory.
  void ListUpdates(int64_t example, int64_t first_head, const Entries<A>& entries) {
    const uint32_t heads = problem_.heads, stride = problem_.VectorsPerQuery() * heads;
    uint32_t* const of_query = numbers_.Reserve(tile_.capacity());
    for (int64_t h = 0; h < entries.heads; ++h) {
      const uint32_t head = first_head + h;
      std::transform(
          tile_.queries().begin(), tile_.queries().end(), of_query,
          [=, shift = vector_shift_](int64_t query) { return (query + shift) * stride + head; });
      list_.Add(entries, h,
                {uint32_t(example * problem_.rows * heads + head), heads, of_query, heads});
    }
  }

  Lookahead NextTile(int64_t head, const SamplingGradients& results = {}) const {
    if (!tile_.is_strided()) return {};
    // If all of a query's heads fit in one cache line, the hardware's prefetcher keeps up.
    const bool are_close = problem_.heads * problem_.channels * sizeof(A) <= kCacheLine;
    if (problem_.layout.heads_last && are_close) return {};
    Lookahead lookahead = tile_.NextSamples(head, results);
    const auto place = PlaceOf(head);
    for (int sibling = 0; sibling < problem_.siblings(); ++sibling) {
      lookahead.Add(place.array, place.Start(tile_.next_query()) + sibling * place.stride,
                    place.query_stride, problem_.channels);
    }
    return lookahead;
  }

  // Calls f(query) for the masked queries in the task's range. It ignores the order of the walk,
  // since it does not matter which task clears a query.
  template <typename F>
  void ForEachMasked(const Task& task, F f) const {
    if (!problem_.mask) return;
    const int64_t first = task.batch * problem_.queries;
    for (int64_t query = first + task.begin; query < first + task.end; ++query) {
      if (!problem_.IsLive(query)) f(query);
    }
  }

  // Only ops whose heads come before their samples have a mask.
  void ClearGradients(const Task& task, int64_t query, const SamplingGradients& results) const {
    const int64_t samples = task.heads * problem_.samples;
    Clear(results.coordinates, problem_.CoordinatesAt(query, task.first_head),
          problem_.rank * samples);
    Clear(results.weights, problem_.WeightsAt(query, task.first_head), samples);
  }

  void OpenRows(const Task& task) {
    int64_t live = task.end - task.begin;
    ForEachMasked(task, [&](int64_t) { --live; });
    const int64_t reads = live * problem_.samples * corners_;
    const auto open = [&](RowStage<A>& stage, const Broadcast& example) {
      stage.Open(example[task.batch], task.first_head, task.heads, reads);
    };
    if (terms_.reads_rows()) open(rows_, problem_.data_example);
    if (terms_.reads_tangent_rows()) open(tangent_rows_, problem_.derivative_example);
  }

  typename VectorStage<A>::Place PlaceOf(int64_t head) const {
    return {problem_.vectors, problem_.VectorAt(vector_shift_, head), problem_.VectorAt(1, 0),
            problem_.heads * problem_.channels};
  }

  const Folded problem_;
  const AnyMap& map_;
  const Broadcast vector_example_;
  // From a query of the present task to the query whose vector it takes.
  int64_t vector_shift_ = 0;
  const int corners_;
  const int64_t width_;
  // Queries of one sample each, as in a warp, go as the columns of one query: one loop, not two.
  const bool as_columns_;
  GatherTerms<A> terms_;
  const Products<A> products_;
  Tile<A> tile_;
  RowStage<A> rows_, tangent_rows_;
  VectorStage<A> vectors_;
  Addresses<A> targets_;
  List<A> list_;
  std::optional<NarrowLoops> narrow_;
  Buffer<uint32_t> numbers_;
  Buffer<A> sums_, spare_row_;
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
