// A convolution's kernel, and its three products with a tile of pixels.
#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/staging.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// Tiles are columns[pixel][tap][channel] and features[pixel][feature], with the strides below.
//
// A feature group reads a run of channels at each tap, so the kernel is a grid of matrices, one
// for each run and group. A single group's runs join up into one.
template <typename A>
class Filter {
  using Product = Matmul<A>;

 public:
  explicit Filter(const Convolution& problem)
      : kernel_(problem.kernel),
        taps_(problem.columns.samples),
        channels_(problem.columns.heads * problem.columns.channels),
        groups_(problem.feature_groups),
        features_(problem.features),
        group_features_(features_ / groups_),
        runs_(groups_ == 1 ? 1 : taps_),
        run_(taps_ * channels_ / groups_ / runs_),
        is_depthwise_(groups_ == channels_ && groups_ == features_) {}

  // An odd number of cache lines, so that a tile's rows spread over all sets; and slack to read.
  static int64_t Stride(int64_t width) {
    constexpr int64_t kLine = kCacheLine / sizeof(A);
    return (CeilDiv(width + Simd<A>::kLanes, kLine) | 1) * kLine;
  }
  int64_t column_stride() const { return Stride(taps_ * channels_); }
  int64_t feature_stride() const { return Stride(features_); }
  int64_t size() const { return runs_ * run_ * features_; }

  // Packs one of the call's kernels for Apply, or if `transposed` for ApplyTransposed.
  void Load(const Threads& threads, int64_t index, bool transposed) {
    if (is_depthwise_) {
      return VisitFloats(kernel_, [&](const auto* from) {
        Copy<A>(from + index * size(), packed_.Reserve(size()), size());
      });
    }
    const int64_t depth = transposed ? group_features_ : run_;
    const int64_t width = transposed ? run_ : group_features_;
    const int64_t depth_step = transposed ? 1 : features_, width_step = transposed ? features_ : 1;
    panel_width_ = Min(Product::kPanel, PaddedWidth<A>(width));
    panel_size_ = depth * panel_width_;
    panels_ = CeilDiv(width, Product::kPanel);
    A* const packed = packed_.Reserve(runs_ * groups_ * panels_ * panel_size_);
    threads.For(8.0 * size()).ForEach(runs_ * groups_ * panels_, [&](int64_t panel, int) {
      const int64_t run = panel / panels_ / groups_, group = panel / panels_ % groups_;
      const int64_t first = panel % panels_ * Product::kPanel;
      const int64_t count = Min(panel_width_, width - first);
      VisitFloats(kernel_, [&](const auto* from) {
        from += index * size() + KernelAt(run, group) + first * width_step;
        A* to = packed + panel * panel_size_;
        for (int64_t k = 0; k < depth; ++k, from += depth_step, to += panel_width_) {
          for (int64_t j = 0; j < count; ++j) to[j] = Convert<A>(from[j * width_step]);
          std::fill(to + count, to + panel_width_, A{});
        }
      });
    });
  }

  // features = columns * kernel
  void Apply(int64_t pixels, const A* columns, A* features) const {
    if (is_depthwise_) {
      return ForEachTap(pixels, [&](int64_t column, int64_t feature, int64_t weight) {
        MultiplyChannels(columns + column, packed_.data() + weight, features + feature, weight > 0);
      });
    }
    ForEachMatrix([&](int64_t run, int64_t group) {
      Product::Run(pixels, group_features_, run_,
                   {columns + ColumnAt(run, group), column_stride(), 1}, Packed(run, group),
                   {features + group * group_features_, feature_stride(), run > 0});
    });
  }

  // columns = features * transposed kernel
  void ApplyTransposed(int64_t pixels, const A* features, A* columns) const {
    if (is_depthwise_) {
      return ForEachTap(pixels, [&](int64_t column, int64_t feature, int64_t weight) {
        MultiplyChannels(features + feature, packed_.data() + weight, columns + column, false);
      });
    }
    ForEachMatrix([&](int64_t run, int64_t group) {
      Product::Run(pixels, run_, group_features_,
                   {features + group * group_features_, feature_stride(), 1}, Packed(run, group),
                   {columns + ColumnAt(run, group), column_stride(), false});
    });
  }

  // The kernel's gradient comes in blocks that threads can own.
  int64_t gradient_blocks() const {
    return is_depthwise_ ? taps_ : runs_ * groups_ * CeilDiv(run_, kBlockRows);
  }

  // A block of gradient += transposed columns * features
  void AddGradient(int64_t block, int64_t pixels, const A* columns, const A* features,
                   A* gradient) const {
    if (is_depthwise_) {
      for (int64_t pixel = 0; pixel < pixels; ++pixel) {
        MultiplyChannels(columns + pixel * column_stride() + block * channels_,
                         features + pixel * feature_stride(), gradient + block * channels_, true);
      }
      return;
    }
    const int64_t blocks = CeilDiv(run_, kBlockRows), first = block % blocks * kBlockRows;
    const int64_t run = block / blocks / groups_, group = block / blocks % groups_;
    Product::Run(Min(kBlockRows, run_ - first), group_features_, pixels,
                 {columns + ColumnAt(run, group) + first, 1, column_stride()},
                 {features + group * group_features_, Product::kPanel, feature_stride()},
                 {gradient + KernelAt(run, group) + first * features_, features_, true});
  }

 private:
  static constexpr int64_t kBlockRows = 48;  // Whole cache lines, and whole blocks of a Matmul.

  int64_t ColumnAt(int64_t run, int64_t group) const { return run * channels_ + group * run_; }
  int64_t KernelAt(int64_t run, int64_t group) const {
    return run * run_ * features_ + group * group_features_;
  }
  typename Product::Right Packed(int64_t run, int64_t group) const {
    return {packed_.data() + (run * groups_ + group) * panels_ * panel_size_, panel_size_,
            panel_width_};
  }

  template <typename F>
  void ForEachMatrix(F f) const {
    for (int64_t group = 0; group < groups_; ++group) {
      for (int64_t run = 0; run < runs_; ++run) f(run, group);
    }
  }

  // A depthwise kernel's matrices are 1 x 1, so its vectors run across the groups instead.
  template <typename F>
  void ForEachTap(int64_t pixels, F f) const {
    for (int64_t pixel = 0; pixel < pixels; ++pixel) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        f(pixel * column_stride() + tap * channels_, pixel * feature_stride(), tap * channels_);
      }
    }
  }

  void MultiplyChannels(const A* __restrict a, const A* __restrict b, A* __restrict to,
                        bool accumulate) const {
    for (int64_t c = 0; c < channels_; ++c) to[c] = (accumulate ? to[c] : 0) + a[c] * b[c];
  }

  const Array kernel_;
  const int64_t taps_, channels_, groups_, features_, group_features_, runs_, run_;
  const bool is_depthwise_;
  int64_t panel_width_ = 0, panel_size_ = 0, panels_ = 0;
  Buffer<A> packed_;
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
