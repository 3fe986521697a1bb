// The gather's staging area for bilinear samples. It saves L1 traffic in two ways: a sample takes
// 20 bytes of shared memory, where StagedEntries takes 32, and corners whose coefficient is zero
// are not loaded.
#pragma once

#include "kernels/gpu/groups.h"

namespace jaxdeform::gpu {

// A box is the 2 x 2 pixels around a sample. With `left` the row index of a line's left pixel:
//
//   sum += line_weight * ((1 - right) * rows[left] + right * rows[left + 1])    for each line
//
// An out-of-bounds line has line_weight = 0. If only one column is in bounds, it becomes the left
// column, with right = 0, and its interpolation weight moves into line_weight.
class StagedBoxes {
 public:
  // Stages corners [corner, corner + 4) of this lane's sample. All lanes of a warp must call this.
  template <typename Thread, typename Sample>
  JD_DEVICE void Write(const Thread& thread, const Sample& sample, int corner) {
    auto footprint = sample.footprint;
    constexpr int kLast = std::extent_v<decltype(footprint.taps)> - 1;
    auto& columns = footprint.taps[kLast];
    const float fraction = footprint.fraction[kLast];
    const bool has_left = !columns.outside[0], has_right = !columns.outside[1];
    const float column_weight = !has_left ? fraction : has_right ? 1 : 1 - fraction;
    // From here on, the footprint's left column stands for the whole line.
    footprint.fraction[kLast] = 0;
    columns.pixel[0] = has_left ? columns.pixel[0] : columns.pixel[1];
    columns.outside[0] &= columns.outside[1];

    Box box = {footprint.UncheckedRow(corner), has_left && has_right ? fraction : 0, {}};
    // Out-of-bounds lines get 0 * weight: zero normally, and NaN for a NaN coordinate.
    const float weight = sample.weight[0] * column_weight,
                zero_or_nan = 0 * column_weight * footprint.Weight(0);
    JD_UNROLL for (int line = 0; line < 2; ++line) {
      const int left = corner + 2 * line;
      box.line_weight[line] =
          footprint.Outside(left) ? zero_or_nan : weight * footprint.Weight(left);
    }
    SyncWarp();
    boxes_.Store(FirstSlot(thread) + thread.lane, box);
    bottoms_.Store(ThreadInBlock(), footprint.UncheckedRow(corner + 2));
    SyncWarp();
  }

  // Adds the boxes in the group's first `length` slots to `sum`. columns[0] is the data, and
  // columns[1] is the data shifted by one row, for the right-hand corners.
  //
  // A corner that is not loaded multiplies the stale value in its registers by zero. Skipping that
  // product would take a predicate, and ptxas then serialises the loads. But a stale inf times zero
  // turns an infinite sum into NaN. So whenever the caller gets a NaN, it sums again with
  // `is_retry`, which zeroes the registers before each box.
  template <typename Thread, typename T, int kPack>
  JD_DEVICE void Add(const Thread& thread, int length, const Rows<T, kPack> (&columns)[2],
                     bool is_retry, float (&sum)[kPack]) const {
    const auto add = [&](int slot, uint32_t bottom, Pack<T, kPack>(&values)[4]) {
      const Box box = boxes_.Load(slot);
      float coefficients[4];
      JD_UNROLL for (int c = 0; c < 4; ++c) {
        const float coefficient = box.line_weight[c / 2] * (c % 2 == 0 ? 1 - box.right : box.right);
        // A NaN coefficient loads nothing: its pixel may not exist, and the sum gets NaN anyway.
        const bool is_nonzero = coefficient < 0 || coefficient > 0;
        columns[c % 2].LoadIf(is_nonzero, c < 2 ? box.top : bottom, values[c]);
        coefficients[c] = coefficient;
      }
      JD_UNROLL for (int c = 0; c < 4; ++c) {
        JD_UNROLL for (int i = 0; i < kPack; ++i) sum[i] += coefficients[c] * values[c][i];
      }
    };
    int slot = FirstSlot(thread);
    const int padding = slot - (ThreadInBlock() - thread.lane);
    const int end = slot + length, end_of_pairs = is_retry ? slot : end - 1;
    Pack<T, kPack> values[4];
    JD_NO_UNROLL for (; slot < end_of_pairs; slot += 2) {
      const auto bottoms = bottoms_.LoadRun<2>(slot - padding);
      add(slot, bottoms[0], values);
      add(slot + 1, bottoms[1], values);
    }
    JD_NO_UNROLL for (; slot < end; ++slot) {
      Pack<T, kPack> zeros[4];
      add(slot, bottoms_.Load(slot - padding), zeros);
    }
  }

 private:
  struct Box {
    uint32_t top;  // The row index of the upper left pixel.
    float right, line_weight[2];
  };

  // There is twice the padding of StagedEntries, so that each pair of boxes starts at an even slot.
  static constexpr int kBoxSlots = 2 * kSlots - kBlockSize;
  template <typename Thread>
  static JD_DEVICE int FirstSlot(const Thread& thread) {
    return 2 * thread.first_slot - (ThreadInBlock() - thread.lane);
  }

  SharedArray<Box, kBoxSlots> boxes_;
  SharedArray<uint32_t, kBlockSize> bottoms_;  // The row indices of the lower left pixels.
};

}  // namespace jaxdeform::gpu
