// Dot and scatter in one launch: the backward pass of the sampling ops.
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/teams.h"

namespace jaxdeform::gpu {

template <typename T, int kPack, typename Sampler>
struct DotAndScatter {
  using A = Wide<T>;
  using Own = Sample<A, Sampler>;
  static constexpr int kCorners = Sampler::kCorners, kSiblings = Sampler::kSiblings,
                       kTerms = kTermsOf<Sampler>;

  Teams<Sampler> teams;
  SharedSums<A> data_gradient;
  Array coordinates_gradient, weights_gradient;
  ListedEntries listed;

  DotAndScatter(const Teams<Sampler>& own_teams, const SamplingGradients& gradients,
                const ListedEntries& entries)
      : teams(own_teams),
        data_gradient(gradients.data.As<A>()),
        coordinates_gradient(gradients.coordinates),
        weights_gradient(gradients.weights),
        listed(entries) {}

  JD_DEVICE void operator()(int64_t thread) const {
    const Seat seat = teams.SeatOf(thread);
    const bool has_work = AnyInWarp(seat.is_live);
    for (int64_t first = 0; first < teams.problem.samples; first += teams.team_size()) {
      const int64_t n = first + seat.group_start + seat.lane;
      const bool has_sample = seat.exists && n < teams.problem.samples;
      const Own own = teams.template Locate<A>(seat, n);
      if (coordinates_gradient || weights_gradient) {
        A dot[kTerms] = {};
        if (has_work) Dot(seat, own, first, dot);
        if (has_sample) StoreGradients(seat, own, n, dot);
      }
      if (data_gradient && has_work) {
        if constexpr (kPack >= 4) {
          if (HasVectorAtomics()) {
            Scatter<4>(seat, own, first);
            continue;
          }
        }
        Scatter<1>(seat, own, first);
      }
      if (listed.keys && has_sample) List(seat, own, n);
    }
  }

  // The cotangent of sample n: of its column, or of one of the siblings.
  template <int kCount>
  JD_DEVICE Pack<T, kCount> Cotangent(const Seat& seat, int64_t n, int sibling,
                                      int64_t channel) const {
    const Sampling& problem = teams.problem;
    const int64_t vector = Sampler::kColumns ? n : sibling;
    return Pack<T, kCount>::LoadIf(
        seat.is_live && channel < problem.channels && vector < problem.VectorsPerQuery<Sampler>(),
        problem.vectors.As<T>(), teams.VectorAt(seat, vector) + channel);
  }

  // Leaves each lane with the dots of its own sample.
  JD_DEVICE void Dot(const Seat& seat, const Own& own, int64_t first, A (&dot)[kTerms]) const {
    const Sampling& problem = teams.problem;
    constexpr int kBatch = 4 / kCorners;  // Samples at a time, for four loads in flight.
    for (int64_t tile = 0; tile < problem.channels; tile += teams.group_size() * kPack) {
      const int64_t channel = tile + seat.lane * kPack;
      Pack<T, kPack> cotangent[kSiblings];
      for (int j = 0, length = teams.RoundLength(first); j < length; j += kBatch) {
        if (Sampler::kColumns || j == 0) {
          JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
            cotangent[s] = Cotangent<kPack>(seat, first + seat.group_start + j, s, channel);
          }
        }
        Pack<T, kPack> rows[4];
        JD_UNROLL for (int k = 0; k < 4; ++k) {
          const int32_t row = teams.RowOf(own, k % kCorners, j + k / kCorners);
          rows[k] = Pack<T, kPack>::LoadIf(channel < problem.channels && row != kNoRow,
                                           problem.data.As<T>(), teams.RowAt(seat, row) + channel);
        }
        A sum[4][kSiblings] = {};
        JD_UNROLL for (int k = 0; k < 4 * kSiblings; ++k) {
          JD_UNROLL for (int i = 0; i < kPack; ++i) {
            sum[k % 4][k / 4] += cotangent[k / 4][i] * rows[k % 4][i];
          }
        }
        for (int mask = teams.group_size() / 2; mask > 0; mask /= 2) {
          JD_UNROLL for (int k = 0; k < 4 * kSiblings; ++k) {
            sum[k % 4][k / 4] += ShuffleXor(sum[k % 4][k / 4], mask);
          }
        }
        JD_UNROLL for (int k = 0; k < 4 * kSiblings; ++k) {
          if (seat.lane == j + k % 4 / kCorners) dot[k % kCorners + k / 4] += sum[k % 4][k / 4];
        }
      }
    }
  }

  // A lane adds kWidth channels with one atomic, and its neighbour the next kWidth, so that a
  // group's atomics fill whole sectors whatever the size of a pack.
  template <int kWidth>
  JD_DEVICE void Scatter(const Seat& seat, const Own& own, int64_t first) const {
    constexpr int kSteps = kPack / kWidth;
    const int step = teams.group_size() * kWidth;
    for (int64_t tile = 0; tile < teams.problem.channels; tile += step * kSteps) {
      const int64_t channel = tile + seat.lane * kWidth;
      Pack<T, kWidth> cotangent[kSteps][kSiblings];
      for (int j = 0, length = teams.RoundLength(first); j < length; ++j) {
        if (Sampler::kColumns || j == 0) {
          JD_UNROLL for (int k = 0; k < kSteps * kSiblings; ++k) {
            cotangent[k % kSteps][k / kSteps] = Cotangent<kWidth>(
                seat, first + seat.group_start + j, k / kSteps, channel + k % kSteps * step);
          }
        }
        JD_UNROLL for (int c = 0; c < kCorners; ++c) {
          const int32_t row = teams.RowOf(own, c, j);
          A coefficient[kSiblings];
          JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
            coefficient[s] = teams.CoefficientOf(own, c + s, j);
          }
          JD_UNROLL for (int k = 0; k < kSteps; ++k) {
            A update[kWidth] = {};
            JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
              JD_UNROLL for (int i = 0; i < kWidth; ++i) {
                update[i] += coefficient[s] * cotangent[k][s][i];
              }
            }
            // Atomics are dear, and a sample on a whole pixel has three corners that add nothing.
            bool adds = false;
            JD_UNROLL for (int i = 0; i < kWidth; ++i) adds |= update[i] != 0;
            if (adds && row != kNoRow && channel + k * step < teams.problem.channels) {
              data_gradient.Add(teams.RowAt(seat, row) + channel + k * step, update);
            }
          }
        }
      }
    }
  }

  JD_DEVICE void StoreGradients(const Seat& seat, const Own& own, int64_t n,
                                A (&dot)[kTerms]) const {
    const Sampling& problem = teams.problem;
    const SampleGradients<ScalarMath<A>, Sampler> gradients(teams.sampler, own.site, own.footprint,
                                                            own.weight[0], dot);
    if (weights_gradient) {
      JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
        const int64_t at = problem.WeightsAt<Sampler>(seat.query, seat.head, s);
        weights_gradient.Store(at + n * problem.SampleStride<Sampler>(), gradients.weight[s]);
      }
    }
    if (kCorners == 4 && coordinates_gradient) {
      const int64_t at = problem.CoordinatesAt(teams.sampler, seat.query, seat.head) + 2 * n;
      coordinates_gradient.Store(at, gradients.coordinates.first);
      coordinates_gradient.Store(at + 1, gradients.coordinates.second);
    }
  }

  // The corners inside the map form a rectangle, so XOR with its first numbers them from there.
  JD_DEVICE void List(const Seat& seat, const Own& own, int64_t n) const {
    const Sampling& problem = teams.problem;
    const int64_t query = seat.query - seat.batch * problem.queries;
    const int64_t slice = seat.batch * problem.heads + seat.head;
    const int64_t at = (slice * problem.queries + query) * problem.samples + n;
    int32_t key = kNoRow;
    int first_corner = 0;
    JD_UNROLL for (int c = kCorners - 1; c >= 0; --c) {
      if (own.Row(c) != kNoRow) key = own.Row(c), first_corner = c;
    }
    listed.keys.As<int32_t>()[at] = key;
    JD_UNROLL for (int term = 0; term < kTerms; ++term) {
      const int slot = term ^ first_corner;
      if (term < kCorners) listed.targets.As<int32_t>()[at * kCorners + slot] = own.Row(term);
      listed.coefficients.As<A>()[at * kTerms + slot] = own.Coefficient(term);
    }
  }
};

void SamplingBackward(void* stream, const Sampling& problem, const AnySampler& sampler,
                      const SamplingGradients& gradients, const ListedEntries& entries) {
  LaunchTeams<DotAndScatter>(stream, problem, sampler, gradients.data, gradients, entries);
}

}  // namespace jaxdeform::gpu
