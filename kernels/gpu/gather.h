// Gather: the forward pass of the sampling ops, and its tangent.
#pragma once

#include "kernels/gpu/groups.h"
#include "kernels/gpu/rows.h"

namespace jaxdeform::gpu {

template <typename T, int kPack, typename Samples, bool kIsTangent>
struct Gather {
  using A = Wide<T>;
  using Channels = Rows<T, kPack>;
  using Located = typename Samples::template Located<A>;
  using Thread = gpu::Thread<typename Samples::Query>;
  using Count = typename Samples::Count;
  static constexpr int kCorners = Samples::kCorners, kSiblings = Samples::kSiblings;
  // A column is stored when all of its corners are in, so they are staged together.
  static constexpr int kStaged = Samples::kColumns || kCorners < 4 ? kCorners : 4;
  // In a tangent pass, the coefficients are followed by their tangents.
  static constexpr int kTerms = (kIsTangent ? 2 : 1) * kSiblings;
  using Stage = StagedEntries<A, kStaged, kTerms>;
  // Samples at a time, so that a lane asks for several rows before it waits for one.
  static constexpr int kBatch = kSiblings * kPack > 16 ? 1
                                : kStaged < 4          ? 4 / kStaged
                                : kPack == 4           ? 2
                                                       : 1;
  // The common kernels keep to 64 registers, so that many loads are in flight.
  static constexpr int kBlocksPerCore =
      kPack > 1 && kSiblings == 1 && Samples::kRank <= 2 && kCorners <= 4 && !kIsTangent ? 4 : 2;

  Groups<Samples> groups;
  SamplingTangents tangents;

  JD_DEVICE void operator()(int64_t index) const {
    const Sampling& problem = groups.problem;
    const Thread thread = groups.ThreadAt(index);
    const auto& query = thread.query;
    const bool has_work = AnyInWarp(query.is_live);
    const int64_t rows_at = groups.RowsAt(query.data_example, query.head);
    const int64_t tangent_at = groups.RowsAt(query.derivative_example, query.head);
    const int64_t vectors_at = groups.VectorsAt(query.batch, query.head, query.index);
    for (Count tile = 0; tile < groups.channels(); tile += groups.group_size * kPack) {
      const Count channel = tile + thread.lane * kPack;
      const Operands operands = {
          {problem.data, rows_at + groups.Inside(channel), groups.row_stride},
          {tangents.data ? tangents.data : problem.data, tangent_at + groups.Inside(channel),
           groups.row_stride},
          {problem.vectors, vectors_at + channel, groups.row_stride},
          query.exists && channel < groups.channels()};
      Sums sum = {};
      for (int first = 0; has_work && first < groups.count(); first += groups.samples_per_round) {
        Round(thread, first, operands, sum);
      }
      if constexpr (!Samples::kColumns) {
        if (groups.query_bits > groups.group_bits) {
          JD_UNROLL for (int i = 0; i < kSiblings * kPack; ++i) {
            A& part = sum[i / kPack][i % kPack];
            part = SumOverLanes(part, groups.group_bits, groups.query_bits);
          }
        }
        JD_UNROLL for (int sibling = 0; sibling < kSiblings; ++sibling) {
          if (operands.has_channels && thread.sample == thread.lane) {
            operands.vectors.Store(sibling, sum[sibling]);
          }
        }
      }
    }
  }

 private:
  struct Operands {
    Channels data, data_tangent, vectors;
    bool has_channels;
  };

  using Sums = A[kSiblings][kPack];

  JD_DEVICE void Round(const Thread& thread, int first, const Operands& operands, Sums& sum) const {
    Stage& stage = SharedMemory<Stage>();
    const int n = first + thread.sample, length = groups.RoundLength(first);
    const Located sample = groups.template Locate<A>(thread.query, n);
    JD_NO_UNROLL for (int corner = 0; corner < kCorners; corner += kStaged) {
      Offer(stage, thread, sample, n, corner);
      if constexpr (Samples::kColumns) {
        JD_NO_UNROLL for (int j = 0; j < length; ++j) {
          Sums column = {};
          AddTerms<1>(stage, thread.first_slot + j, operands, column);
          const int own = thread.SampleOf(j, first);
          if (operands.has_channels && own < groups.count()) operands.vectors.Store(own, column[0]);
        }
      } else {
        int slot = thread.first_slot;
        const int end = slot + length;
        if constexpr (kBatch > 1) {
          JD_NO_UNROLL for (; slot + kBatch <= end; slot += kBatch)
              AddTerms<kBatch>(stage, slot, operands, sum);
        }
        JD_NO_UNROLL for (; slot != end; ++slot) AddTerms<1>(stage, slot, operands, sum);
      }
    }
  }

  JD_DEVICE void Offer(Stage& stage, const Thread& thread, const Located& sample, int n,
                       int corner) const {
    typename Stage::RowRun rows;
    typename Stage::CoefficientRun coefficients;
    JD_UNROLL for (int c = 0; c < kStaged; ++c) rows[c] = sample.Row(corner + c);
    JD_UNROLL for (int sibling = 0; sibling < kSiblings; ++sibling) {
      JD_UNROLL for (int c = 0; c < kStaged; ++c) {
        coefficients[sibling * kStaged + c] = sample.Coefficient(corner + c, sibling);
      }
      if constexpr (kIsTangent) {
        const auto moved = TangentsOf(thread, sample, n, sibling);
        JD_UNROLL for (int c = 0; c < kStaged; ++c) {
          coefficients[(kSiblings + sibling) * kStaged + c] =
              moved.OfCoefficient(sample.footprint, corner + c);
        }
      }
    }
    // A coefficient of zero is what makes an entry ignored. A NaN coordinate's must reach the sum.
    const A of_no_row = 0 * sample.footprint.Share(0);
    JD_UNROLL for (int i = 0; i < kTerms * kStaged; ++i) {
      if (rows[i % kStaged] == kNoRow) coefficients[i] = of_no_row;
    }
    JD_UNROLL for (int c = 0; c < kStaged; ++c) rows[c] = AnyRowIfNone(rows[c]);
    stage.Offer(thread, rows, coefficients);
  }

  JD_DEVICE auto TangentsOf(const Thread& thread, const Located& sample, int n, int sibling) const {
    A of_weight = 0;
    Point<A, Samples::kRank> of_coordinates;
    if (thread.query.is_live && n < groups.count()) {
      if (tangents.weights) {
        of_weight = tangents.weights.Load<A>(groups.WeightAt(thread.query, n, sibling));
      }
      if (kCorners > 1 && tangents.coordinates) {
        tangents.coordinates.Load(groups.CoordinatesAt(thread.query, n), of_coordinates.along);
      }
    }
    return SampleTangents<ScalarMath<A>, typename Samples::Sampler>(
        groups.sampler, sample.footprint, sample.site, sample.weight[sibling], of_weight,
        of_coordinates);
  }

  // Adds the staged entries of kCount slots.
  template <int kCount>
  JD_DEVICE void AddTerms(const Stage& stage, int slot, const Operands& operands, Sums& sum) const {
    const auto add = [&](const Channels& source, int first_term) {
      Pack<T, kPack> values[kCount][kStaged];
      JD_UNROLL for (int k = 0; k < kCount; ++k) {
        const auto rows = stage.RowsAt(slot + k);
        JD_UNROLL for (int c = 0; c < kStaged; ++c) values[k][c] = source.Load(rows[c]);
      }
      JD_UNROLL for (int k = 0; k < kCount; ++k) {
        const auto coefficients = stage.CoefficientsAt(slot + k);
        JD_UNROLL for (int term = 0; term < kSiblings * kStaged; ++term) {
          const int sibling = term / kStaged, c = term % kStaged;
          const A coefficient = coefficients[first_term + term];
          JD_UNROLL for (int i = 0; i < kPack; ++i) {
            A& own = sum[sibling][i];
            if constexpr (kPack <= 4) {
              if (coefficient != 0) own += coefficient * values[k][c][i];
            } else {  // Round so many instructions, nvcc would branch.
              const A more = own + coefficient * values[k][c][i];
              own = coefficient != 0 ? more : own;
            }
          }
        }
      }
    };
    if constexpr (kIsTangent) {
      if (tangents.data) add(operands.data_tangent, 0);
      if (tangents.MoveCoefficients()) add(operands.data, kSiblings * kStaged);
    } else {
      add(operands.data, 0);
    }
  }
};

}  // namespace jaxdeform::gpu
