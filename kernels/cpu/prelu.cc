// PReLU, in either pass, in one sweep over memory.
#include <algorithm>

#include "kernels/cpu/entry_points.h"
#include "kernels/cpu/simd.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {
namespace {

// A thread takes a huge page of the result or more, so that the page is still in its cache from
// being cleared when it is written.
constexpr int64_t kElementsPerTask = 1 << 20;

template <typename T, bool kBackward>
class Sweep {
  using A = Wide<T>;
  using S = Simd<A>;
  using Real = typename S::Real;
  static constexpr int kLanes = S::kLanes;

 public:
  explicit Sweep(const Prelu& problem)
      : problem_(problem),
        x_(problem.x.As<T>()),
        through_(kBackward ? problem.cotangent.As<T>() : x_),
        result_(problem.result.As<T>()),
        slopes_(problem.slope.As<A>()),
        sums_(problem.slope_sums.As<A>()),
        rows_per_part_(CeilDiv(problem.outer, problem.outer_parts)) {}

  // With the channels last: one part of the rows of one example.
  void Columns(int64_t part) const {
    const int64_t channels = problem_.channels, whole = channels / kLanes * kLanes;
    const A* const slopes = slopes_ + part / problem_.outer_parts * channels;
    A* const sums = kBackward && sums_ ? sums_ + part * channels : nullptr;
    if (sums) std::fill_n(sums, channels, A{});
    ForEachRow(part, [&](int64_t row) {
      for (int64_t c = 0; c < whole; c += kLanes) {
        const Real gradient = Vector(row * channels + c, S::Load(slopes + c));
        if (sums) S::Store(sums + c, S::Load(sums + c) + gradient);
      }
      for (int64_t c = whole; c < channels; ++c) {
        const A gradient = Scalar(row * channels + c, slopes[c]);
        if (sums) sums[c] += gradient;
      }
    });
  }

  // Otherwise: the elements behind one of the slope sums, which share a slope.
  void Runs(int64_t sum) const {
    const int64_t length = problem_.InnerPartLength(), channels = problem_.channels;
    const int64_t begin = sum % problem_.inner_parts * length;
    const int64_t count = Min(length, problem_.inner - begin);
    const int64_t channel = sum / problem_.inner_parts % channels;
    const int64_t part = sum / problem_.inner_parts / channels;
    const A slope = slopes_[part / problem_.outer_parts * channels + channel];
    Real vector_total = {};
    A total = 0;
    ForEachRow(part, [&](int64_t row) {
      int64_t i = (row * channels + channel) * problem_.inner + begin;
      const int64_t end = i + count;
      for (; i + kLanes <= end; i += kLanes) vector_total += Vector(i, S::Broadcast(slope));
      for (; i < end; ++i) total += Scalar(i, slope);
    });
    for (int lane = 0; lane < kLanes; ++lane) total += vector_total[lane];
    if (kBackward && sums_) sums_[sum] = total;
  }

 private:
  template <typename F>
  JD_INLINE void ForEachRow(int64_t part, F f) const {
    const int64_t first = part / problem_.outer_parts * problem_.outer;
    const int64_t begin = part % problem_.outer_parts * rows_per_part_;
    const int64_t end = Min(begin + rows_per_part_, problem_.outer);
    for (int64_t row = begin; row < end; ++row) f(first + row);
  }

  // These two write the result at `i`, and return what it adds to the slope's gradient.
  JD_INLINE Real Vector(int64_t i, Real slope) const {
    const Real x = S::Load(x_ + i), through = kBackward ? S::Load(through_ + i) : x;
    if (!kBackward || result_) S::Store(result_ + i, Rectify(x, slope, through));
    return kBackward ? SlopeGradient(x, through) : Real{};
  }

  JD_INLINE A Scalar(int64_t i, A slope) const {
    const A x = Convert<A>(x_[i]), through = Convert<A>(through_[i]);
    if (!kBackward || result_) result_[i] = Convert<T>(Rectify(x, slope, through));
    return kBackward ? SlopeGradient(x, through) : A{};
  }

  const Prelu problem_;
  const T *const x_, *const through_;
  T* const result_;
  const A* const slopes_;
  A* const sums_;
  const int64_t rows_per_part_;
};

template <typename T, bool kBackward>
void Run(const Threads& pool, const Prelu& problem) {
  const bool by_columns = problem.inner == 1;
  const int64_t units = problem.batch * problem.outer_parts *
                        (by_columns ? 1 : problem.channels * problem.inner_parts);
  const Threads threads = pool.For(4.0 * problem.x.size);
  const int64_t tasks = Min(units, Max(problem.x.size / kElementsPerTask, threads.count()));
  threads.ForEach(tasks, [&](int64_t task, int) {
    const Sweep<T, kBackward> sweep(problem);
    const int64_t share = CeilDiv(units, tasks);
    for (int64_t unit = task * share; unit < Min((task + 1) * share, units); ++unit) {
      by_columns ? sweep.Columns(unit) : sweep.Runs(unit);
    }
  });
}

}  // namespace

void RunPrelu(const Threads& threads, const Prelu& problem) {
  VisitFloats(problem.x, [&](auto* x) {
    using T = std::remove_pointer_t<decltype(x)>;
    problem.cotangent ? Run<T, true>(threads, problem) : Run<T, false>(threads, problem);
  });
}

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
