// Scatter for samples that lie close together: a block sorts them by pixel in shared memory, sums
// in registers the updates that meet, and makes one atomic for each sum.
//
// A block takes a tile of neighbouring queries in one head, and the samples of theirs that read one
// image. Its bins are pixels, wrapped round the image. Pixels that share a bin cost more atomics,
// and never a wrong sum: a sum ends wherever its row changes.
#pragma once

#include "kernels/gpu/block_sort.h"
#include "kernels/gpu/launch.h"
#include "kernels/gpu/query_order.h"
#include "kernels/gpu/samples.h"

namespace jaxdeform::gpu {

// In a volume, a block's samples are too few for many to meet.
template <typename Samples, int kPack>
constexpr bool kCanMerge = Samples::kRank == 2 && Samples::kCorners <= 4 && kPack >= 4;

// One lane's sums for the corners of a sample, which are a box of kSide x kSide pixels. It has four
// channels, in runs of kWidth that lie `shift` apart.
template <int kSide, int kWidth>
class BoxSums {
 public:
  static constexpr int kCorners = kSide * kSide, kParts = 4 / kWidth;
  using RowRun = Run<int32_t, kCorners>;

  // A part with no shift but the first is past the last channel.
  JD_DEVICE BoxSums(const AtomicRows<float, 4>& target, const int (&shift)[kParts],
                    const RowRun& rows)
      : target_(target), shift_(shift), rows_(rows) {}

  // Sorted boxes mostly stay, or move right by a pixel, which keeps the sums of their right column.
  JD_DEVICE void MoveTo(const RowRun& rows) {
    bool stays = true, slides = kSide > 1;
    JD_UNROLL for (int c = 0; c < kCorners; ++c) stays &= rows[c] == rows_[c];
    if (!stays) {
      JD_UNROLL for (int c = 0; kSide > 1 && c < kCorners; c += 2) slides &=
          rows[c] == rows_[c + 1];
      FlushColumn(0);
      if (kSide > 1 && !slides) FlushColumn(1);
      JD_UNROLL for (int c = 0; c < kCorners; ++c) {
        JD_UNROLL for (int i = 0; i < 4; ++i) {
          Sum(c, i) = c % kSide < kSide - 1 && slides ? Sum((c + 1) % kCorners, i) : 0;
        }
      }
    }
    rows_ = rows;
  }

  template <typename Cotangent>
  JD_DEVICE void Add(const Run<float, kCorners>& coefficients, const Cotangent (&parts)[kParts]) {
    JD_UNROLL for (int i = 0; i < 4; ++i) {
      const float cotangent = parts[i / kWidth][i % kWidth];
      JD_UNROLL for (int c = 0; c < kCorners; ++c) Sum(c, i) += coefficients[c] * cotangent;
    }
  }

  JD_DEVICE void Flush() const {
    JD_UNROLL for (int column = 0; column < kSide; ++column) FlushColumn(column);
  }

 private:
  JD_DEVICE float& Sum(int corner, int i) { return sums_[corner][i / kWidth][i % kWidth]; }

  JD_DEVICE void FlushColumn(int column) const {
    JD_UNROLL for (int c = column; c < kCorners; c += kSide) {
      if (rows_[c] == kNoRow) continue;
      JD_UNROLL for (int part = 0; part < kParts; ++part) {
        if (part == 0 || shift_[part] != 0) target_.Add(rows_[c], shift_[part], sums_[c][part]);
      }
    }
  }

  AtomicRows<float, 4> target_;
  const int (&shift_)[kParts];
  RowRun rows_;
  float sums_[kCorners][kParts][kWidth] = {};
};

template <typename T, typename Samples>
class MergedScatter {
  static constexpr int kCorners = Samples::kCorners, kBoxSide = kCorners == 4 ? 2 : 1;
  static constexpr int kOwn = kCorners == 4 ? 4 : 8, kCapacity = kOwn * kBlockSize;  // Samples.
  static constexpr int kBinsSide = 32;
  static constexpr int kBatch = 4;  // Samples whose cotangents a lane asks for at a time.
  using Sort = BlockSort<kBinsSide * kBinsSide>;

  struct Box {
    Run<int32_t, kCorners> rows;
    Run<float, kCorners> coefficients;
    uint32_t vector;  // Counted within the example.
  };

  struct Shared {
    Sort sort;
    SharedArray<int32_t, (kCapacity + kBatch) * kCorners> rows;
    SharedArray<float, (kCapacity + kBatch) * kCorners> coefficients;
    SharedArray<uint32_t, kCapacity + kBatch> vectors;

    JD_DEVICE void Put(int place, const Box& box) {
      rows.Store(place * kCorners, box.rows);
      coefficients.Store(place * kCorners, box.coefficients);
      vectors.Store(place, box.vector);
    }
  };

 public:
  static constexpr int kBlocksPerCore = 3;

  MergedScatter(const Samples& samples, const AnyMap& map, int64_t samples_per_image, Array sums)
      : samples_(samples),
        sums_(sums),
        group_bits_(GroupBits(samples.problem.channels / 4)),
        part_length_(Min(samples_per_image, kMaxGroup)),
        tile_queries_(kCapacity / part_length_.value()),
        parts_(CeilDiv(samples.problem.samples, part_length_.value())),
        tiles_(CeilDiv(samples.problem.queries, tile_queries_)),
        heads_(samples.problem.heads),
        order_(samples.problem, map, tile_queries_) {}

  int64_t threads() const {
    return samples_.problem.batch * heads_.value() * tiles_.value() * parts_.value() * kBlockSize;
  }

  JD_DEVICE void operator()(int64_t index) const {
    Shared& shared = SharedMemory<Shared>();
    int64_t part = uint64_t(index) / kBlockSize;
    uint32_t tile = parts_.Divide(part), head = tiles_.Divide(tile);
    const uint32_t batch = heads_.Divide(head);

    Box boxes[kOwn];
    int bins[kOwn], places[kOwn], count = kCapacity;
    bool is_far = false;
    JD_UNROLL for (int k = 0; k < kOwn; ++k) {
      places[k] = k * kBlockSize + ThreadInBlock();
      const auto pixel = Locate(batch, head, tile, int(part), places[k], boxes[k]);
      const int bin = pixel[0] % kBinsSide * kBinsSide + pixel[1] % kBinsSide;
      bins[k] = ReadsAny(boxes[k]) ? bin : Sort::kNoBin;
      if (k == 0) is_far = IsFar(pixel);
    }
    shared.sort.Clear();
    // Samples that are far apart would not meet, so they are left as they are.
    const bool sorts = CountInBlock(is_far) <= kBlockSize / 2;
    if (sorts) count = shared.sort.Place(bins, places);
    JD_UNROLL for (int k = 0; k < kOwn; ++k) {
      if (!sorts || bins[k] != Sort::kNoBin) shared.Put(places[k], boxes[k]);
    }
    if (ThreadInBlock() < kBatch) shared.Put(count + ThreadInBlock(), EmptyBox());
    SyncBlock();
    HasVectorAtomics() ? Add<4>(shared, count, batch, head) : Add<1>(shared, count, batch, head);
  }

 private:
  // The block's sample number `own`. Returns the pixel of its first corner.
  JD_DEVICE Point<uint32_t, 2> Locate(uint32_t batch, uint32_t head, uint32_t tile, int part,
                                      uint32_t own, Box& box) const {
    const uint32_t in_tile = part_length_.Divide(own), place = tile * tile_queries_ + in_tile;
    const int n = part * int(part_length_.value()) + own;
    const bool exists = in_tile < tile_queries_ && place < uint32_t(samples_.problem.queries) &&
                        n < samples_.count();
    const uint32_t query = order_[place];
    const auto sample =
        samples_.template Locate<float>(samples_.QueryAt(batch, head, query, exists), n);
    JD_UNROLL for (int c = 0; c < kCorners; ++c) {
      box.rows[c] = sample.Row(c);
      box.coefficients[c] = sample.Coefficient(c);
    }
    box.vector = !exists ? 0 : Samples::kColumns ? query * samples_.count() + n : query;
    return sample.footprint.first_pixel;
  }

  static JD_DEVICE Box EmptyBox() {
    Box box = {};
    JD_UNROLL for (int c = 0; c < kCorners; ++c) box.rows[c] = kNoRow;
    return box;
  }

  static JD_DEVICE bool ReadsAny(const Box& box) {
    int32_t common_bits = kNoRow;
    JD_UNROLL for (int c = 0; c < kCorners; ++c) common_bits &= box.rows[c];
    return common_bits != kNoRow;
  }

  // Whether a sample is so far from one of a nearby query that the bins could not hold both.
  static JD_DEVICE bool IsFar(const Point<uint32_t, 2>& pixel) {
    bool is_far = false;
    JD_UNROLL for (int axis = 0; axis < 2; ++axis) {
      is_far |= ShuffleXor(pixel[axis], kMaxGroup / 2) - pixel[axis] + kBinsSide / 2 > kBinsSide;
    }
    return is_far;
  }

  // Each group takes an equal chunk of the boxes. Its lanes' channels interleave in runs of kWidth,
  // so that its atomics fill whole sectors.
  template <int kWidth>
  JD_DEVICE void Add(const Shared& shared, int count, uint32_t batch, uint32_t head) const {
    using Sums = BoxSums<kBoxSide, kWidth>;
    constexpr int kParts = Sums::kParts, kRound = kBlockSize * kBatch;
    const int lane = ThreadInBlock() & ((1 << group_bits_) - 1), stride = kWidth << group_bits_;
    const int chunk = ((count << group_bits_) + kRound - 1) / kRound * kBatch;
    const int begin = (ThreadInBlock() >> group_bits_) * chunk;
    const int end = begin + chunk < count ? begin + chunk : count;
    const int channels = begin < end ? int(samples_.problem.channels) : 0;
    const int64_t sums_at = samples_.RowsAt(samples_.problem.derivative_example[batch], head);
    for (int channel = lane * kWidth; channel < channels; channel += stride * kParts) {
      const Rows<T, 4> cotangents(samples_.problem.vectors,
                                  samples_.VectorsAt(batch, head, 0) + channel,
                                  samples_.row_stride);
      int shift[kParts] = {};
      JD_UNROLL for (int part = 1; part < kParts; ++part) {
        if (channel + part * stride < channels) shift[part] = part * stride;
      }
      Sums sums({sums_, sums_at + channel, samples_.row_stride}, shift,
                shared.rows.template LoadRun<kCorners>(begin * kCorners));
      JD_NO_UNROLL for (int at = begin; at < end; at += kBatch) {
        const auto vectors = shared.vectors.template LoadRun<kBatch>(at);
        Pack<T, kWidth> values[kBatch][kParts];
        JD_UNROLL for (int k = 0; k < kBatch * kParts; ++k) {
          values[k / kParts][k % kParts] =
              cotangents.template Load<kWidth>(vectors[k / kParts], shift[k % kParts]);
        }
        JD_UNROLL for (int k = 0; k < kBatch; ++k) {
          sums.MoveTo(shared.rows.template LoadRun<kCorners>((at + k) * kCorners));
          sums.Add(shared.coefficients.template LoadRun<kCorners>((at + k) * kCorners), values[k]);
        }
      }
      sums.Flush();
    }
  }

  Samples samples_;
  Array sums_;
  int group_bits_;
  Divisor part_length_;  // The samples of each query that a block takes.
  uint32_t tile_queries_;
  Divisor parts_, tiles_, heads_;
  QueryOrder order_;
};

}  // namespace jaxdeform::gpu
