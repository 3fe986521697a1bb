// Deformable im2col and col2im: samples images into tiles of columns, and scatters them back.
#pragma once

#include <cstring>
#include <utility>

#include "kernels/cpu/bins.h"
#include "kernels/cpu/staging.h"
#include "kernels/cpu/tangents.h"
#include "kernels/cpu/tile.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// Presents consecutive images of an array as rows for the inner loops. It uses the array in place
// if it can, and otherwise a padded copy in the accumulation type A.
template <typename A>
class Images {
 public:
  // Rows are `width` elements apart. Rows of three need no padding if they are only read.
  Images(const Sampling& problem, Array array, const Broadcast& example, int64_t width,
         bool is_read)
      : problem_(problem),
        array_(array),
        example_(example),
        width_(width),
        in_place_(is_read ? IsUsableInPlace<A>(array, problem.channels)
                          : array.dtype == kDTypeOf<A> && width == problem.channels) {}

  // The bytes that the copy of one image takes.
  int64_t bytes() const {
    return in_place_ ? 0 : problem_.rows * problem_.heads * width_ * sizeof(A);
  }

  // Here and below, `first` is an example's index in the batch, and the `count` examples from there
  // on use consecutive images.
  void Read(const Threads& threads, int64_t first, int64_t count) {
    const auto held = std::pair(first_row_, rows_);
    Open(first, count);
    if (in_place_ || held == std::pair(first_row_, rows_)) return;
    ForEachBlock(threads, [&](int64_t element, int64_t rows, A* block) {
      ReadRows(array_, element, problem_.channels, rows, problem_.channels, block, width_);
    });
  }

  void Clear(const Threads& threads, int64_t first, int64_t count) {
    Open(first, count);
    MapPages(threads, data_, rows_ * width_ * sizeof(A));
    ForEachBlock(threads, [&](int64_t, int64_t rows, A* block) {
      std::memset(block, 0, rows * width_ * sizeof(A));
    });
  }

  void Write(const Threads& threads) const {
    if (in_place_) return;
    ForEachBlock(threads, [&](int64_t element, int64_t rows, const A* block) {
      WriteRows(array_, element, problem_.channels, rows, problem_.channels, block, width_);
    });
  }

  int64_t first_image() const { return first_; }
  A* data() const { return data_; }
  int64_t width() const { return width_; }

  Rows<A> RowsOf(int64_t batch, int64_t head, const A* spare) const {
    const int64_t stride = problem_.heads * width_;
    return {data_ + (batch - first_) * problem_.rows * stride + head * width_, stride, width_,
            spare};
  }

 private:
  void Open(int64_t first, int64_t count) {
    const int64_t image_rows = problem_.rows * problem_.heads;
    first_ = first;
    first_row_ = example_[first] * image_rows;
    rows_ = count * image_rows;
    if (in_place_) {
      data_ = array_.As<A>() + first_row_ * width_;
    } else {
      // A row of three floats is loaded as four, so the last one reads one past the end.
      data_ = copy_.Reserve(rows_ * width_ + 1);
      data_[rows_ * width_] = 0;
    }
  }

  template <typename F>
  void ForEachBlock(const Threads& threads, F f) const {
    threads.ForEachBlock(rows_, CeilDiv(1 << 14, width_), [&](int64_t row, int64_t rows) {
      f((first_row_ + row) * problem_.channels, rows, data_ + row * width_);
    });
  }

  const Sampling problem_;
  const Array array_;
  const Broadcast example_;
  const int64_t width_;
  const bool in_place_;
  int64_t first_ = 0, first_row_ = 0, rows_ = 0;
  A* data_ = nullptr;
  Buffer<A> copy_;
};

// The output pixels [begin, end) of one example.
struct Patch {
  int64_t batch, begin, end;
  int64_t count() const { return end - begin; }
};

// One thread's state for sampling between images and tiles of im2col columns.
template <typename A>
class ColumnWorker {
  using Place = typename VectorStage<A>::Place;

 public:
  ColumnWorker(const Folded& problem, const Locator<A>& locator, const SamplingTangents& tangents,
               int64_t column_stride, int64_t list_capacity)
      : list(list_capacity, VectorPer::kSample),
        problem_(problem),
        folds_(problem.folds),
        column_stride_(column_stride),
        terms_(problem, tangents),
        products_(Products<A>::For(locator.corners() * terms_.per_entry(), VectorPer::kSample)),
        tile_(problem, locator, tangents),
        vectors_(tile_.capacity(), problem_.samples, problem_.channels),
        cotangents_(tile_.capacity(), problem_.samples, problem_.channels) {
    zeros_.Zeros(PaddedWidth<A>(problem_.channels));
    spare_.Zeros(PaddedWidth<A>(problem_.channels));
  }

  // columns[pixel, tap, c] = sum over corners of coefficient * x[row, c]
  // In a tangent pass, this computes the columns' tangents instead.
  void Gather(const Patch& pixels, const Images<A>& x, const Images<A>& x_tangent, A* columns) {
    ForEachTile(pixels, 0, problem_.heads, [&](int64_t head, const Entries<A>& located) {
      const auto find = [&](Addresses<A>& addresses, const Images<A>& images) {
        return addresses.Find(located, images.RowsOf(pixels.batch, head, zeros_.data()));
      };
      const auto [entries, rows] =
          terms_.Of(located, terms_.reads_rows() ? find(addresses_, x) : nullptr,
                    terms_.reads_tangent_rows() ? find(tangent_addresses_, x_tangent) : nullptr);
      GatherTile(PlaceOf(pixels, head, columns), head, entries, rows);
    });
  }

  // For the backward pass: samples `columns` again, and turns the columns' `cotangents` into the
  // gradients of the offsets and the modulation in `results`. Either pointer may be null.
  void Sample(const Patch& pixels, const Images<A>& x, A* columns, A* cotangents,
              const SamplingGradients& results) {
    ForEachTile(pixels, 0, problem_.heads, [&](int64_t head, const Entries<A>& entries) {
      const Address* rows = addresses_.Find(entries, x.RowsOf(pixels.batch, head, zeros_.data()));
      if (columns) GatherTile(PlaceOf(pixels, head, columns), head, entries, rows);
      if (cotangents) {
        const Vectors vectors =
            cotangents_.Read(PlaceOf(pixels, head, cotangents), tile_.queries());
        products_.dot_and_scatter(
            {entries, 0, vectors, tile_.NextSamples(head, results), problem_.channels}, rows,
            tile_.ClearDots(), nullptr);
        tile_.Differentiate(results);
      }
    });
  }

  // sums[row, c] += coefficient * cotangents[pixel, tap, c], for the channels c in [begin, end).
  // The channel index counts each head's padding.
  void Scatter(const Patch& pixels, A* cotangents, const Images<A>& sums, int64_t begin,
               int64_t end) {
    const int64_t width = PaddedWidth<A>(problem_.channels);
    ForEachTile(
        pixels, begin / width, CeilDiv(end, width), [&](int64_t head, const Entries<A>& entries) {
          const int64_t first = Max(begin - head * width, 0), last = Min(end - head * width, width);
          const Vectors vectors =
              cotangents_.Read(PlaceOf(pixels, head, cotangents), tile_.queries());
          const Rows<A> rows = sums.RowsOf(pixels.batch, head, spare_.data());
          products_.dot_and_scatter({entries, 0, vectors, tile_.NextSamples(head), last, first},
                                    nullptr, nullptr, addresses_.Find(entries, rows));
        });
  }

  // Appends to `list` the updates that Scatter would apply. The patch's cotangents start at element
  // `first` of the current wave's.
  void ListUpdates(const Patch& pixels, int64_t first, const Images<A>& sums) {
    const uint32_t heads = problem_.heads;
    const uint32_t first_row = (pixels.batch - sums.first_image()) * problem_.rows * heads;
    uint32_t* const of_query = numbers_.Reserve(tile_.capacity());
    ForEachTile(pixels, 0, heads, [&](int64_t head, const Entries<A>& entries) {
      const Place place = PlaceOf(pixels, head, nullptr);
      std::transform(tile_.queries().begin(), tile_.queries().end(), of_query,
                     [&](int64_t query) { return first + place.Start(query); });
      list.Add(entries, 0, {first_row + uint32_t(head), heads, of_query, uint32_t(place.stride)});
    });
  }

  Buffer<A> columns, features;  // The forward pass's tile.
  List<A> list;

 private:
  void GatherTile(const Place& place, int64_t head, const Entries<A>& entries,
                  const Address* rows) {
    products_.gather({entries, 0, vectors_.Reserve(place, tile_.queries()), tile_.NextSamples(head),
                      problem_.channels},
                     rows);
    vectors_.Write(place, tile_.queries());
  }

  template <typename F>
  void ForEachTile(const Patch& pixels, int64_t first_head, int64_t end_head, F f) {
    Span left = {pixels.begin * problem_.folds, pixels.end * problem_.folds};
    while (left.begin < left.end) {
      tile_.Select(pixels.batch, left, left.end);
      for (int64_t head = first_head; head < end_head; ++head) f(head, tile_.Locate(head));
    }
  }

  Place PlaceOf(const Patch& pixels, int64_t head, A* tile) const {
    const int64_t first_pixel = pixels.batch * (problem_.queries / problem_.folds) + pixels.begin;
    return {{tile, kDTypeOf<A>},
            head * problem_.channels - first_pixel * column_stride_,
            column_stride_,
            problem_.heads * problem_.folds * problem_.channels,
            folds_,
            problem_.folds > 1 ? problem_.channels : 0};
  }

  const Folded problem_;
  const Divisor folds_;
  const int64_t column_stride_;
  GatherTerms<A> terms_;
  const Products<A> products_;
  Tile<A> tile_;
  // These are separate buffers, because a gather may leave NaN in the padding lanes, and a dot
  // product needs zeros there.
  VectorStage<A> vectors_, cotangents_;
  Addresses<A> addresses_, tangent_addresses_;
  Buffer<uint32_t> numbers_;
  Buffer<A> zeros_, spare_;
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
