// Brings rows and vectors of any type and width to the inner loops as whole vectors of the wide
// type: in place where they already are that, and through a buffer where not.
#pragma once

#include <vector>

#include "kernels/cpu/memory.h"
#include "kernels/cpu/products.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

template <typename A>
int64_t PaddedWidth(int64_t channels) {
  return RoundUp(channels, Simd<A>::kLanes);
}

template <typename A>
bool IsUsableInPlace(Array array, int64_t channels) {
  return array.dtype == kDTypeOf<A> && channels == PaddedWidth<A>(channels);
}

// Strided rows are fetched this far ahead, which covers the latency of memory.
constexpr int64_t kRowsAhead = 16;

// Converts `count` rows of an array, from element `first` on, and pads each with zeros.
template <typename A>
void ReadRows(Array array, int64_t first, int64_t stride, int64_t count, int64_t channels, A* to,
              int64_t to_stride) {
  const int64_t last_vector = PaddedWidth<A>(channels) - Simd<A>::kLanes;
  VisitFloats(array, [=](const auto* from) {
    for (int64_t i = 0; i < count; ++i) {
      if (i + kRowsAhead < count) Prefetch(from + first + (i + kRowsAhead) * stride, channels);
      if (channels % Simd<A>::kLanes) {
        Simd<A>::Store(to + i * to_stride + last_vector, typename Simd<A>::Real{});
      }
      Copy<A>(from + first + i * stride, to + i * to_stride, channels);
    }
  });
}

template <typename A>
void WriteRows(Array array, int64_t first, int64_t stride, int64_t count, int64_t channels,
               const A* from, int64_t from_stride) {
  VisitFloats(array, [=](auto* to) {
    for (int64_t i = 0; i < count; ++i) {
      if (i + kRowsAhead < count) Prefetch(to + first + (i + kRowsAhead) * stride, channels);
      Copy<A>(from + i * from_stride, to + first + i * stride, channels);
    }
  });
}

// The data's rows in a run of heads of one example.
template <typename A>
class RowStage {
 public:
  explicit RowStage(const Sampling& problem)
      : problem_(problem),
        width_(PaddedWidth<A>(problem.channels)),
        stride_(problem.heads * problem.channels),
        in_place_(IsUsableInPlace<A>(problem.data, problem.channels)) {
    zeros_.Zeros(width_);
  }

  // Prepares for about `reads` reads in each of the heads [first_head, first_head + heads).
  //
  // One head's rows lie H * D apart, and so compete for a few of the cache's sets. Packing them
  // side by side pays once each is read a few times, if the copy has a chance to stay in cache.
  void Open(int64_t batch, int64_t first_head, int64_t heads, int64_t reads) {
    first_ = batch * problem_.rows * stride_;
    first_head_ = first_head;
    const int64_t size = heads * problem_.rows * width_;
    is_sparse_ = reads < kReadsWorthPacking * problem_.rows;
    is_packed_ =
        !is_sparse_ && size * sizeof(A) <= kLargestPack && !(in_place_ && heads == problem_.heads);
    if (!is_packed_) return;
    A* packed = buffer_.Reserve(size);
    for (int64_t h = 0; h < heads; ++h) {
      ReadRows(problem_.data, first_ + (first_head + h) * problem_.channels, stride_, problem_.rows,
               problem_.channels, packed + h * problem_.rows * width_, width_);
    }
  }

  // Where a tile's entries, in the heads from `head` on, can read their rows.
  const Address* Find(int64_t head, const Entries<A>& entries) {
    if (is_packed_) {
      const A* const packed = buffer_.data() + (head - first_head_) * problem_.rows * width_;
      return addresses_.Find(entries, {packed, width_, problem_.rows * width_, zeros_.data()});
    }
    const int64_t first = first_ + head * problem_.channels, channels = problem_.channels;
    const int64_t stride = stride_, width = width_;
    // Calls f(the entry's place in the planes, its row in the data or null).
    const auto for_each_row = [&](auto f) {
      VisitFloats(problem_.data, [&](const auto* data) {
        for (int64_t i = 0, size = entries.size(), own = 0; i < size; ++i) {
          for (int64_t at = i; at < entries.corners * entries.plane; at += entries.plane) {
            const int32_t row = entries.row[at];
            f(at, row == kNoRow ? nullptr : data + first + row * stride + own * channels);
          }
          own = own + 1 < entries.heads ? own + 1 : 0;
        }
      });
    };
    if (is_sparse_) {
      for_each_row([&](int64_t, const auto* row) {
        if (row) Prefetch(row, Min(channels, 64));
      });
    }
    if (in_place_) {
      return addresses_.Find(entries,
                             {problem_.data.As<A>() + first, stride, channels, zeros_.data()});
    }
    Address* const addresses = addresses_.Reserve(entries);
    A* copy = buffer_.Reserve(entries.corners * entries.size() * width);
    for_each_row([&](int64_t at, const auto* row) {
      addresses[at] = AddressOf(row ? copy : zeros_.data());
      if (!row) return;
      if (width != channels)
        Simd<A>::Store(copy + width - Simd<A>::kLanes, typename Simd<A>::Real{});
      Copy<A>(row, copy, channels);
      copy += width;
    });
    return addresses;
  }

 private:
  static constexpr int64_t kReadsWorthPacking = 2;
  static constexpr uint64_t kLargestPack = 32 << 20;

  const Sampling problem_;
  const int64_t width_, stride_;
  const bool in_place_;
  int64_t first_ = 0, first_head_ = 0;
  bool is_sparse_ = false, is_packed_ = false;
  Buffer<A> buffer_, zeros_;
  Addresses<A> addresses_;
};

// The vectors of a tile's queries in one head.
template <typename A>
class VectorStage {
 public:
  // Vector v of a query starts at element `first + query * query_stride + v * stride`.
  struct Place {
    Array array;
    int64_t first, query_stride, stride;
  };

  VectorStage(int64_t queries, int64_t vectors_per_query, int64_t channels)
      : vectors_(vectors_per_query),
        channels_(channels),
        width_(PaddedWidth<A>(channels)),
        of_query_(queries) {}

  // Room for results, which `Write` then delivers.
  Vectors<A> Reserve(const Place& place, const std::vector<int64_t>& queries) {
    const bool in_place = IsUsableInPlace<A>(place.array, channels_);
    const int64_t size = of_query_.size() * vectors_ * width_;
    if (!in_place && !buffer_.data()) buffer_.Zeros(size);
    for (size_t i = 0; i < queries.size(); ++i) {
      of_query_[i] =
          in_place ? place.array.template As<A>() + (place.first + queries[i] * place.query_stride)
                   : buffer_.data() + i * vectors_ * width_;
    }
    return {of_query_.data(), in_place ? place.stride : width_};
  }

  Vectors<A> Read(const Place& place, const std::vector<int64_t>& queries) {
    const Vectors<A> vectors = Reserve(place, queries);
    ForEachStaged(place, queries, [](auto* own, A* staged, int64_t n) { Copy<A>(own, staged, n); });
    return vectors;
  }

  void Write(const Place& place, const std::vector<int64_t>& queries) {
    ForEachStaged(place, queries, [](auto* own, A* staged, int64_t n) { Copy<A>(staged, own, n); });
  }

  // Starts fetching the vectors of the queries [begin, end).
  void Prefetch(const Place& place, int64_t begin, int64_t end) const {
    VisitFloats(place.array, [&](const auto* data) {
      for (int64_t query = begin; query < end; ++query) {
        for (int64_t v = 0; v < vectors_; ++v) {
          JAXDEFORM_ISA::Prefetch(
              data + (place.first + query * place.query_stride + v * place.stride), channels_);
        }
      }
    });
  }

 private:
  template <typename F>
  void ForEachStaged(const Place& place, const std::vector<int64_t>& queries, F f) {
    if (IsUsableInPlace<A>(place.array, channels_)) return;
    VisitFloats(place.array, [&](auto* data) {
      for (size_t i = 0; i < queries.size(); ++i) {
        auto* own = data + (place.first + queries[i] * place.query_stride);
        for (int64_t v = 0; v < vectors_; ++v) {
          f(own + v * place.stride, of_query_[i] + v * width_, channels_);
        }
      }
    });
  }

  const int64_t vectors_, channels_, width_;
  std::vector<A*> of_query_;
  Buffer<A> buffer_;
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
