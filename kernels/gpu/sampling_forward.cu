// Gather: the forward pass of the sampling ops.
#include "kernels/gpu/kernels.h"
#include "kernels/gpu/teams.h"

namespace jaxdeform::gpu {

template <typename T, int kPack, typename Sampler>
struct Gather {
  using A = Wide<T>;
  using Channels = Pack<T, kPack>;
  static constexpr int kCorners = Sampler::kCorners, kSiblings = Sampler::kSiblings;
  // Samples whose rows are all asked for before any is used, to have several loads in flight.
  static constexpr int kBatch = kCorners == 4 ? 2 : 4;

  Teams<Sampler> teams;

  explicit Gather(const Teams<Sampler>& own_teams) : teams(own_teams) {}

  JD_DEVICE void operator()(int64_t thread) const {
    const Sampling& problem = teams.problem;
    const Seat seat = teams.SeatOf(thread);
    const int64_t samples = AnyInWarp(seat.is_live) ? problem.samples : 0;
    for (int64_t tile = 0; tile < problem.channels; tile += teams.group_size() * kPack) {
      const int64_t channel = tile + seat.lane * kPack;
      const bool has_channels = seat.exists && channel < problem.channels;
      A sum[kSiblings][kPack] = {};
      for (int64_t first = 0; first < samples; first += teams.team_size()) {
        Round(seat, first, channel, has_channels, sum);
      }
      if constexpr (!Sampler::kColumns) {
        JD_UNROLL for (int s = 0; s < kSiblings; ++s) {
          JD_UNROLL for (int i = 0; i < kPack; ++i) {
            sum[s][i] = SumOverLanes(sum[s][i], teams.group_bits, teams.team_bits);
          }
          if (has_channels && seat.group_start == 0) Store(seat, s, channel, sum[s]);
        }
      }
    }
  }

  JD_DEVICE void Round(const Seat& seat, int64_t first, int64_t channel, bool has_channels,
                       A (&sum)[kSiblings][kPack]) const {
    const Sampling& problem = teams.problem;
    const auto own = teams.template Locate<A>(seat, first + seat.group_start + seat.lane);
    for (int j = 0, length = teams.RoundLength(first); j < length; j += kBatch) {
      Channels rows[kBatch][kCorners];
      JD_UNROLL for (int k = 0; k < kBatch; ++k) {
        JD_UNROLL for (int c = 0; c < kCorners; ++c) {
          const int32_t row = teams.RowOf(own, c, j + k);
          rows[k][c] = Channels::LoadIf(has_channels && row != kNoRow, problem.data.As<T>(),
                                        teams.RowAt(seat, row) + channel);
        }
      }
      JD_UNROLL for (int k = 0; k < kBatch; ++k) {
        JD_UNROLL for (int term = 0; term < kTermsOf<Sampler>; ++term) {
          const A coefficient = teams.CoefficientOf(own, term, j + k);
          JD_UNROLL for (int i = 0; i < kPack; ++i) {
            sum[term / kCorners][i] += coefficient * rows[k][term % kCorners][i];
          }
        }
        if constexpr (Sampler::kColumns) {
          const int64_t n = first + seat.group_start + j + k;
          if (has_channels && j + k < length && n < problem.samples)
            Store(seat, n, channel, sum[0]);
          JD_UNROLL for (int i = 0; i < kPack; ++i) sum[0][i] = 0;
        }
      }
    }
  }

  JD_DEVICE void Store(const Seat& seat, int64_t vector, int64_t channel,
                       const A (&sum)[kPack]) const {
    Channels::Store(teams.problem.vectors.template As<T>() + teams.VectorAt(seat, vector) + channel,
                    sum);
  }
};

void SamplingForward(void* stream, const Sampling& problem, const AnySampler& sampler) {
  LaunchTeams<Gather>(stream, problem, sampler, /*sums=*/{});
}

}  // namespace jaxdeform::gpu
