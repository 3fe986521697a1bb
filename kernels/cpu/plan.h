// How a pass of a sampling op is shared out, and what it may copy.
//
// Only the `parts` of Scatter::kParts decide the order of any sum, and they follow from the shapes
// and the hint. Everything else may depend on the number of threads.
#pragma once

#include <optional>

#include "kernels/cpu/folded.h"
#include "kernels/cpu/memory.h"
#include "kernels/plans.h"

namespace jaxdeform::cpu {

// The steps [begin, end) of the walk, in a run of heads of one example.
struct Task {
  int64_t batch, first_head, heads, part, begin, end;
};

// Those of one run of heads come one after the other, in the walk's order.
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
  bool lanes_are_samples = false;  // Whether the loops are those of narrow.h.

  // Rows that can be read in place gain only locality, which pays once each is read a few times.
  // Others are converted either way, and in bulk that costs about a read for each cache line.
  bool IsWorthPacking(int64_t reads, int64_t rows) const {
    if (is_read_in_place) return reads >= 2 * rows;
    return reads * kCacheLine >= rows * Min(packed_width * element_bytes, kCacheLine);
  }
};

// The sizes of a Bins.
struct Binning {
  int64_t lists;     // That are filled before the bins are emptied.
  int64_t capacity;  // Of a list, in updates.
  // Whether a bin is a range of rows, and gets all of its updates at once. Otherwise small groups
  // of rows are dealt round the bins, which evens out the work.
  bool in_ranges;
};

struct Plan {
  enum class Packing {
    kNone,
    kByTask,  // Each task copies the heads that it reads.
    kShared,  // The threads copy all of the data first.
  };
  enum class Scatter {
    kNone,
    kOwned,   // One task adds up the whole of a slice, which is one head of one example.
    kParts,   // Several do, each into private sums. For many samples on a small map.
    kBinned,  // Tasks list their updates, and the rows' owners add those; see bins.h.
  };

  // What the planner is told besides the problem.
  struct Request {
    int corners;
    RowFormat format;
    int threads;
    SamplingGradients results;  // None in a forward or tangent pass.
    int arrays;                 // How many arrays the pass reads rows of: the data, its tangent.
    const Hint& hint;           // Of scatter, parts and packing.
  };

  static Plan For(const Sampling& problem, const Request& request);
  static PlanDescription Describe(const Sampling& problem, const Request& request);

  // The dtype of the rows and the vectors in the inner loops. Packed rows have the wide type.
  DType DTypeOfLoops() const {
    return packing == Packing::kNone ? format.unpacked_dtype : WideOf(format.unpacked_dtype);
  }

  Tasks tasks;
  Packing packing = Packing::kNone;
  Scatter scatter = Scatter::kNone;
  // If the owners are fewer than the threads they only scatter, and `tasks` only take the dots.
  std::optional<Tasks> owners = {};
  Binning binning = {};
  RowFormat format = {};
};

bool IsWorthFolding(const Sampling& problem, int corners, int64_t element_bytes);

}  // namespace jaxdeform::cpu
