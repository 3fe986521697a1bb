// Every decision about how the CPU runs a pass: the instruction set, the threads, how the work is
// shared out, and what may be copied. The kernels only follow these plans.
//
// Whatever decides the order of a sum follows from the shapes and the fixed choices alone.
// Everything else may depend on the number of threads.
#pragma once

#include <algorithm>
#include <optional>

#include "kernels/choices.h"
#include "kernels/cpu/folded.h"
#include "kernels/cpu/memory.h"
#include "kernels/cpu/problems.h"

namespace jaxdeform::cpu {

struct Kernels;

// What a pass may use.
struct Machine {
  int64_t threads;
  size_t widest_set;               // An index into SupportedKernels().
  bool wakes_all_threads = false;  // However little work there is. For tests.

  // The threads that are worth waking for `work` multiply-adds. Waking one takes about 20 us, in
  // which the caller does about 200,000.
  int ThreadsFor(double work) const {
    return wakes_all_threads ? threads : std::clamp<double>(work / 2e5, 1, threads);
  }
};

// What every plan has.
struct Plan {
  const Kernels* kernels;
  int threads;
};

// `work` is in multiply-adds, and `channels` is the width of the rows that the inner loops read.
Plan PlanResources(double work, int64_t channels, const Machine&, const Choices&);
void DescribeResources(const Plan&, const Machine&, const Choices&, PlanDescription&);

// The steps [begin, end) of the walk, in a run of heads of one example.
struct Task {
  int64_t batch, first_head, heads, part, begin, end;
};

// The tasks of a pass. The tasks of one run of heads are consecutive, in the order of the walk.
class Tasks {
 public:
  Tasks(const Sampling& problem, int64_t parts, int threads);

  int64_t parts() const { return parts_; }
  int64_t most_heads() const { return CeilDiv(heads_, groups_); }
  int64_t most_queries() const { return CeilDiv(queries_, parts_); }
  int64_t count() const { return batch_ * groups_ * parts_; }
  Task operator[](int64_t i) const;

 private:
  int64_t batch_, heads_, queries_, parts_, groups_;
};

// What an instruction set's inner loops make of the problem's rows.
struct RowFormat {
  int64_t element_bytes;  // Of the wide type.
  int64_t packed_width, summed_width;
  bool is_read_in_place, is_summed_in_place;
  // The dtype of the rows and the vectors in the inner loops, when the rows are not packed.
  DType unpacked_dtype;

  // Rows that can be read in place gain only locality, which pays once each is read a few times.
  // Others are converted either way, and in bulk that costs about a read for each cache line.
  bool IsWorthPacking(int64_t reads, int64_t rows) const {
    if (is_read_in_place) return reads >= 2 * rows;
    return reads * kCacheLine >= rows * Min(packed_width * element_bytes, kCacheLine);
  }
};

// The sizes of a Bins.
struct Binning {
  int64_t lists;     // How many are filled before the bins are emptied.
  int64_t capacity;  // Of a list, in updates.
  bool in_ranges;    // See BinOrder.
};

struct SamplingPlan : Plan {
  // The dtype of the rows and the vectors in the inner loops. Packed rows have the wide type.
  DType DTypeOfLoops() const {
    return packing == Packing::kNone ? format.unpacked_dtype : WideOf(format.unpacked_dtype);
  }

  bool folds;   // See folded.h. The members below describe the folded problem.
  Lanes lanes;  // With samples in the lanes, the loops are those of narrow.h.
  RowFormat format;
  Tasks tasks;
  Packing packing = Packing::kNone;
  Scatter scatter = Scatter::kNone;
  // If the owners are fewer than the threads they only scatter, and `tasks` only take the dots.
  std::optional<Tasks> owners = {};
  Binning binning = {};
};

// What an instruction set's kernels make of a convolution.
struct ColumnFormat {
  int64_t block_pixels;                   // The pixels that the matrix product takes at once.
  int64_t column_stride, feature_stride;  // The elements of one pixel in a tile.
  int64_t row_lines;                      // The cache lines of one pixel of the image's sums.
  // The bytes that the copy of one image takes, and its sums for the owned and the binned scatter.
  int64_t image_bytes, owned_bytes, binned_bytes;
};

// An image is cut into tiles of pixels, and a tile into pieces for the threads. The images go in
// runs, and the tiles of a backward pass in waves.
struct ConvolutionPlan : Plan {
  bool folds;
  ColumnFormat format;
  int filter_threads;  // The threads that pack the kernel for the matrix product.
  int64_t tile_pixels = 0, image_tiles = 0, pieces = 1, piece_pixels = 0;
  int64_t run_images = 1, wave_tiles = 0;
  bool is_binned = false;  // Otherwise the scatter is by owners.
  Binning binning = {};
};

SamplingPlan PlanFor(const HostPass&, const Machine&, const Choices&);
ConvolutionPlan PlanFor(const Convolution&, const Machine&, const Choices&);
Plan PlanFor(const Pooling&, const Machine&, const Choices&);
Plan PlanFor(const Labels&, const Machine&, const Choices&);
Plan PlanFor(const Prelu&, const Machine&, const Choices&);

// All of a plan but its resources.
PlanDescription DescribeKernel(const HostPass&, const SamplingPlan&, const Choices&);
PlanDescription DescribeKernel(const Convolution&, const ConvolutionPlan&, const Choices&);
PlanDescription DescribeKernel(const Pooling&, const Plan&, const Choices&);
PlanDescription DescribeKernel(const Labels&, const Plan&, const Choices&);
PlanDescription DescribeKernel(const Prelu&, const Plan&, const Choices&);

}  // namespace jaxdeform::cpu
