// How threads share out a sampling problem.
//
// A team takes one query in one head. It is made of groups, whose lanes lie side by side along a
// row's channels. In each round every lane works out the geometry of another sample, and then its
// group goes through those samples together, passing the entries on by shuffles. A team has
// several groups only when there are too few queries to fill the GPU.
#pragma once

#include "kernels/gpu/launch.h"
#include "kernels/gpu/pack.h"
#include "kernels/sampling.h"

namespace jaxdeform::gpu {

// The number policy of kernels/geometry.h.
template <typename A>
struct ScalarMath {
  using Scalar = A;
  using Real = A;
  using Index = uint32_t;

  static JD_INLINE Real Floor(Real x) {
    if constexpr (std::is_same_v<A, float>) return __builtin_floorf(x);
    return __builtin_floor(x);
  }
  static JD_INLINE Index ToIndex(Real x) { return static_cast<int32_t>(x); }
  static JD_INLINE Real ToReal(Index i) { return static_cast<int32_t>(i); }
};

// A thread's place.
struct Seat {
  int64_t batch, query, head;  // `query` is counted over the whole batch.
  int lane;                    // In its group.
  int group_start;             // Its group's first lane in the team.
  bool exists;                 // False in the tail of the last block.
  bool is_live;                // It exists, and its query is not masked.
};

// The sample that a lane works out. Past the last sample, or in a dead query, it reads nothing.
template <typename A, typename Sampler>
struct Sample {
  Site<uint32_t> site;
  Footprint<ScalarMath<A>, Sampler::kCorners> footprint;
  A weight[Sampler::kSiblings];

  JD_DEVICE int32_t Row(int corner) const { return footprint.row[corner]; }
  JD_DEVICE A Coefficient(int term) const {
    return footprint.share[term % Sampler::kCorners] * weight[term / Sampler::kCorners];
  }
};

template <typename Sampler>
struct Teams {
  Sampling problem;
  Sampler sampler;
  int group_bits, team_bits;  // Base-2 logarithms of the numbers of lanes.
  uint32_t row_stride;

  Teams(const Sampling& sampling, const Sampler& own_sampler, int pack)
      : problem(sampling),
        sampler(own_sampler),
        group_bits(GroupBits(CeilDiv(problem.channels, pack))),
        team_bits(group_bits),
        row_stride(problem.heads * problem.channels) {
    // About what the largest GPUs hold at once.
    constexpr int64_t kResidentThreads = 1 << 18;
    while (2 * threads() <= kResidentThreads && team_bits < GroupBits(problem.samples)) ++team_bits;
  }

  int64_t threads() const { return (problem.batch * problem.queries * problem.heads) << team_bits; }
  JD_DEVICE int group_size() const { return 1 << group_bits; }
  JD_DEVICE int team_size() const { return 1 << team_bits; }

  // Neighbouring teams are neighbouring queries of one head, which read neighbouring rows. But
  // where the heads come last in the operands, they are the heads of one query.
  JD_DEVICE Seat SeatOf(int64_t thread) const {
    const int64_t team = thread >> team_bits;
    Seat seat;
    if constexpr (Sampler::kHeadsLast) {
      seat.query = team / problem.heads;
      seat.head = team - seat.query * problem.heads;
      seat.batch = seat.query / problem.queries;
    } else {
      const int64_t slice = team / problem.queries;
      seat.batch = slice / problem.heads;
      seat.head = slice - seat.batch * problem.heads;
      seat.query = team + (seat.batch - slice) * problem.queries;
    }
    seat.lane = int(thread & (group_size() - 1));
    seat.group_start = int(thread & (team_size() - 1)) - seat.lane;
    seat.exists = seat.batch < problem.batch;
    seat.is_live = seat.exists && problem.IsLive(seat.query);
    return seat;
  }

  // How many samples the busiest group has in the round that starts at sample `first`.
  JD_DEVICE int RoundLength(int64_t first) const {
    return int(Min(group_size(), problem.samples - first));
  }

  // Where channel 0 of a row of the seat's head is, in the data and in its gradient.
  JD_DEVICE int64_t RowAt(const Seat& seat, int32_t row) const {
    return seat.batch * problem.rows * row_stride + seat.head * problem.channels +
           int64_t(uint64_t{uint32_t(row)} * row_stride);
  }

  // Likewise for one of the query's vectors.
  JD_DEVICE int64_t VectorAt(const Seat& seat, int64_t vector) const {
    return problem.VectorAt<Sampler>(seat.query, seat.head) + vector * row_stride;
  }

  template <typename A>
  JD_DEVICE Sample<A, Sampler> Locate(const Seat& seat, int64_t n) const {
    Sample<A, Sampler> sample = {};
    JD_UNROLL for (int c = 0; c < Sampler::kCorners; ++c) sample.footprint.row[c] = ~0u;
    if (!seat.is_live || n >= problem.samples) return sample;

    const int64_t step = n * problem.SampleStride<Sampler>();
    JD_UNROLL for (int s = 0; s < Sampler::kSiblings; ++s) {
      const int64_t at = problem.WeightsAt<Sampler>(seat.query, seat.head, s) + step;
      sample.weight[s] = problem.weights ? problem.weights.Load<A>(at) : A{1};
    }
    const int64_t at =
        problem.CoordinatesAt(sampler, seat.query, seat.head) + step * Sampler::kAxes;
    const Array& array = problem.coordinates;
    Pair<std::conditional_t<Sampler::kIntegers, uint32_t, A>> coordinates;
    if constexpr (Sampler::kIntegers) {
      coordinates = {array.As<uint32_t>()[at], array.As<uint32_t>()[at + Sampler::kAxes - 1]};
    } else {
      coordinates = {array.Load<A>(at), array.Load<A>(at + 1)};
    }
    sample.site = sampler.SiteOf(seat.batch, n);
    sample.footprint = sampler.template Locate<ScalarMath<A>>(
        coordinates, sample.site,
        sampler.Origin(seat.batch, seat.query - seat.batch * problem.queries));
    return sample;
  }

  // The row at a corner of lane j's sample; none if the round has no such sample.
  template <typename A>
  JD_DEVICE int32_t RowOf(const Sample<A, Sampler>& own, int corner, int j) const {
    const int32_t row = Shuffle(own.Row(corner), j, group_size());
    return j < group_size() ? row : kNoRow;
  }

  template <typename A>
  JD_DEVICE A CoefficientOf(const Sample<A, Sampler>& own, int term, int j) const {
    const A coefficient = Shuffle(own.Coefficient(term), j, group_size());
    return j < group_size() ? coefficient : A{};
  }
};

// Launches Body<T, pack size, Sampler>{teams, extras...} for the problem's type and sampler.
template <template <typename, int, typename> class Body, typename... Extras>
void LaunchTeams(void* stream, const Sampling& problem, const AnySampler& any, Array sums,
                 const Extras&... extras) {
  VisitPack({problem.data, problem.vectors, sums}, problem.channels, [&](auto pack) {
    using P = decltype(pack);
    std::visit(
        [&](const auto& sampler) {
          using Sampler = std::decay_t<decltype(sampler)>;
          const Teams<Sampler> teams(problem, sampler, P::kSize);
          Launch(stream, teams.threads(),
                 Body<typename P::Element, P::kSize, Sampler>(teams, extras...));
        },
        any);
  });
}

}  // namespace jaxdeform::gpu
