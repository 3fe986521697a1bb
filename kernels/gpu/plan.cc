// The thresholds here follow from counts of instructions and sectors, in docs/profiling.md. None
// has been timed on a GPU, so each choice can be fixed by the user, or by the tuner.
#include "kernels/gpu/plan.h"

#include <stdexcept>

#include "kernels/query_images.h"

namespace jaxdeform::gpu {
namespace {

constexpr Scatter kScatters[] = {Scatter::kAtomic, Scatter::kMerged, Scatter::kBanded,
                                 Scatter::kSorted};

// Returns b if the choice is fixed to 2^b with fewest <= b <= most, and otherwise `own`.
int BitsOf(const Choice<int64_t>& choice, int own, int fewest, int most) {
  for (int bits = fewest; bits <= most; ++bits) {
    if (choice.Is(int64_t{1} << bits)) return bits;
  }
  return own;
}

void DescribeBits(const Choice<int64_t>& choice, int bits, int fewest, int most,
                  PlanDescription& text) {
  std::vector<int64_t> counts;
  for (int other = fewest; other <= most; ++other) counts.push_back(int64_t{1} << other);
  text.Add(choice, int64_t{1} << bits, counts,
           "it must be a power of two from " + ToText(counts[0]) + " to " + ToText(counts.back()));
}

class Planner {
 public:
  Planner(const Pass& pass, const Device& device, const Choices& choices)
      : pass_(pass),
        problem_(pass.problem),
        device_(device),
        choices_(choices),
        corners_(CornersOf(pass.map)),
        entries_(problem_.queries * problem_.samples * corners_),
        row_bytes_(problem_.channels * ByteWidth(problem_.data.dtype)) {}

  Plan Make(int64_t workspace_bytes) {
    const auto kernels_for = [&](int vector) {
      return std::visit([&](auto& map) { return KernelsFor(map, problem_, vector); }, pass_.map);
    };
    const int widest = WidestVector();
    plan_.kernels = kernels_for(choices_.vector.Or(widest, [&](int64_t vector) {
      return vector <= widest && kernels_for(vector).vector == vector;
    }));
    plan_.by_points = CanTakePoints() && choices_.points.value_or(true);
    if (pass_.gradients.data) ChooseScatter(workspace_bytes);
    if (WorkspaceBytes(pass_, plan_) > workspace_bytes) {
      throw std::invalid_argument("no kernel can do with so small a workspace");
    }
    plan_.by_points &= plan_.scatter <= Scatter::kAtomic;
    ChooseGroups();
    return plan_;
  }

  PlanDescription Describe() {
    Make(INT64_MAX);
    const Scatter scatter = plan_.scatter;
    const bool is_backward = pass_.direction == Direction::kBackward;
    text_.kernel = !is_backward ? "gather" : "dot";
    if (scatter != Scatter::kNone) {
      text_.kernel = plan_.by_points ? "scatter" : ToText(scatter) + "_scatter";
      std::vector<Scatter> others;
      for (const Scatter other : kScatters) {
        if (!WhyNot(other)) others.push_back(other);
      }
      const bool is_for_cpu = choices_.scatter.value_or(scatter) > Scatter::kSorted;
      text_.Add(choices_.scatter, scatter, others, is_for_cpu ? "this is a GPU" : "");
    }
    if (CanTakePoints()) {
      text_.Add(choices_.points, plan_.by_points, {false, true}, "it needs the atomic scatter");
    }
    if (plan_.by_points) {
      text_.kernel = "point_" + text_.kernel;
    } else {
      DescribeGroups();
    }
    if (problem_.layout.vector_per == VectorPer::kSample) {
      text_.Add(choices_.columns, ColumnBytes(choices_) >> 20, {8, 32, 256});
    }
    text_.workspace_bytes = WorkspaceBytes(pass_, plan_);
    return text_;
  }

 private:
  // The vectorized kernels and the point kernels index rows and coordinates with 32 bits, and load
  // 2D coordinates as aligned pairs.
  bool FitsFastKernels() const {
    const int64_t vectors = problem_.queries * problem_.VectorsPerQuery();
    bool fits =
        problem_.heads * problem_.channels < 1 << 30 &&
        problem_.batch * Max(problem_.rows, vectors) * problem_.heads <= INT32_MAX - kBlockSize;
    fits &= problem_.batch * problem_.heads * problem_.queries * problem_.samples *
                Max(problem_.rank, problem_.siblings()) <=
            UINT32_MAX;
    fits &= problem_.references.array.size <= UINT32_MAX;
    for (const Array& pairs :
         {problem_.coordinates, problem_.references.array, pass_.gradients.coordinates}) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(pairs.data);
      fits &= problem_.rank != 2 || address % (2 * ByteWidth(pairs.dtype)) == 0;
    }
    return fits;
  }

  int WidestVector() const {
    const bool are_aligned = AreAligned(
        {problem_.data, problem_.vectors, pass_.gradients.data, pass_.tangents.data}, 16);
    if (!are_aligned || !FitsFastKernels()) return 1;
    return problem_.channels % 8 == 0 ? 8 : problem_.channels % 4 == 0 ? 4 : 1;
  }

  bool CanTakePoints() const {
    return plan_.kernels.by_points[0] && problem_.samples == 1 && FitsFastKernels() &&
           problem_.channels <= kMostPointChannels &&
           problem_.rows * problem_.heads * problem_.channels <= UINT32_MAX;
  }

  // Returns the most samples that a query takes from one level, and whether all levels have that
  // many. An op without levels counts as having one.
  std::pair<int64_t, bool> SamplesPerImage() const {
    const auto* map = std::get_if<Levels>(&pass_.map);
    if (!map || map->count == 0) return {problem_.samples, true};
    int64_t most = 0;
    for (int i = 0; i < map->count; ++i) {
      most = Max(most, map->levels[i].end_sample - map->FirstSample(i));
    }
    return {most, most * map->count == problem_.samples};
  }

  // Null if the scatter can serve this pass.
  const char* WhyNot(Scatter scatter) const {
    if (scatter <= Scatter::kMerged) {
      if (pass_.is_deterministic) return "its sums are not reproducible";
      const bool exists = scatter == Scatter::kAtomic || plan_.kernels.merged_scatter;
      return exists ? nullptr : "it needs linear or nearest samples of an image, and vector loads";
    }
    if (problem_.derivative_example) return "several examples add to one gradient";
    const int64_t boxes = entries_ / CornersOfBox(pass_.map);
    if (scatter == Scatter::kSorted)
      return boxes <= INT32_MAX ? nullptr : "a head has 2^31 samples";
    if (pass_.accumulates || pass_.gradients.data.dtype != problem_.data.dtype) {
      return "the gradient is one term of a sum";
    }
    if (problem_.siblings() > 1) return "siblings share their rows";
    const int64_t most_in_row = boxes / problem_.samples * SamplesPerImage().first;
    const bool fits = most_in_row <= kBandEntries && entries_ <= 1 << kBandNumberBits;
    return fits ? nullptr : "there are too many queries";
  }

  // Whether many of a block's entries hit the same rows, so that merging them pays. Its queries
  // must be a tile of pixels, or the data must have no more rows than the block has bins. An
  // encoder has 64 entries per row, and saves four fifths of its atomics. The threshold of 8 is a
  // guess.
  bool EntriesMeet() const {
    const bool are_pixels = QueriesArePixels(problem_, pass_.map);
    const int64_t rows = are_pixels ? Min(problem_.rows, problem_.queries) : problem_.rows;
    return (are_pixels || rows <= kMergedBinsSide * kMergedBinsSide) && entries_ >= 8 * rows;
  }

  // The fewest bands for which a band's rows fit in a block's shared memory, and its entries, if
  // they are spread evenly, fill at most three quarters of their room.
  int FewestBandBits() const {
    int bits = 0;
    while (problem_.rows > int64_t{kBandRows} << bits) ++bits;
    while (entries_ >> bits > kBandEntries * 3 / 4 && problem_.rows >> bits > 1) ++bits;
    return bits;
  }

  // Every band scans the whole list, which must not outweigh summing the entries and writing the
  // rows. A thread scans 32 entries at a time.
  bool AreBandsCheap(int bits) const { return entries_ << bits <= 32 * (problem_.rows + entries_); }

  // The scatters to try, the best first.
  std::vector<Scatter> Preferences() {
    std::vector<Scatter> scatters;
    // Bands need few entries per row, which are summed serially. They also need rows of at least a
    // 32-byte sector, since adjacent rows belong to different blocks and cannot be coalesced.
    const bool suits_bands =
        entries_ <= 8 * problem_.rows && row_bytes_ >= 32 && !plan_.by_points && !EntriesMeet();
    if (AreBandsCheap(FewestBandBits()) && (suits_bands || pass_.is_deterministic)) {
      scatters.push_back(Scatter::kBanded);
    }
    const int64_t samples = problem_.batch * problem_.heads * problem_.queries * problem_.samples;
    const int64_t blocks = samples / (kBlockSize * MergedSamplesPerThread(corners_));
    if (EntriesMeet() && !plan_.by_points && blocks >= 2 * device_.sms) {
      // With one block on an SM, nothing hides the latency at its barriers. That is the case with
      // 64 KiB of shared memory, as on gfx90a, gfx942 and sm_75.
      if (WhyNot(Scatter::kMerged) || plan_.kernels.merged_scatter.blocks_per_sm(device_) > 1) {
        scatters.push_back(Scatter::kMerged);
      } else if (!choices_.scatter) {
        text_.Note("no merged scatter, since one block of it fills a multiprocessor");
      }
    }
    scatters.insert(scatters.end(), {Scatter::kAtomic, Scatter::kSorted, Scatter::kBanded});
    return scatters;
  }

  void ChooseScatter(int64_t workspace_bytes) {
    std::vector<Scatter> scatters = Preferences();
    for (const Scatter scatter : kScatters) {
      if (choices_.scatter.Is(scatter)) scatters.insert(scatters.begin(), scatter);
    }
    const char* why_not = nullptr;
    for (const Scatter scatter : scatters) {
      if (!(why_not = WhyNot(scatter))) {
        if (TryScatter(scatter, workspace_bytes)) return;
        why_not = "the workspace is too small";
      }
      const bool is_plain_to_see =
          pass_.is_deterministic && scatter <= Scatter::kMerged && !choices_.scatter.Is(scatter);
      const std::string refusal = "no " + ToText(scatter) + " scatter, since " + why_not;
      if (!is_plain_to_see && text_.note.find(refusal) == std::string::npos) text_.Note(refusal);
    }
    throw std::invalid_argument("no kernel can sum this gradient: " + text_.note);
  }

  // Fills in the plan for this scatter, and returns whether it fits in the workspace.
  bool TryScatter(Scatter scatter, int64_t workspace_bytes) {
    plan_.scatter = scatter;
    const auto fits = [&] { return WorkspaceBytes(pass_, plan_) <= workspace_bytes; };
    if (scatter == Scatter::kMerged) {
      const auto [per_image, are_equal] = SamplesPerImage();
      Plan::Merged& merged = plan_.merged;
      merged.samples = Min(are_equal ? per_image : problem_.samples, kMaxGroup);
      merged.queries = kBlockSize / merged.samples * MergedSamplesPerThread(corners_);
      merged.line_bits = LineBits(merged.queries);
      // The merged scatter can also take the dots, if a group has a lane for each of the four
      // corners and one block covers all channels.
      merged.takes_dots = corners_ == 4 && problem_.channels > 8 && problem_.channels <= 128;
    } else if (scatter == Scatter::kBanded) {
      int bits = FewestBandBits();
      while (problem_.batch * problem_.heads << bits <= device_.sms && bits < MostBandBits() &&
             AreBandsCheap(bits + 1)) {
        ++bits;
      }
      plan_.band_bits = BitsOf(choices_.bands, bits, FewestBandBits(), MostBandBits());
    } else if (scatter == Scatter::kSorted) {
      // A thread sums a chunk of boxes. Longer chunks have fewer carries to store.
      plan_.chunks = CeilDiv(entries_ / CornersOfBox(pass_.map), ChunkLength());
      while (plan_.chunks > 1 && !fits()) plan_.chunks /= 2;
    }
    return fits();
  }

  int64_t ChunkLength() const { return choices_.chunk.value_or(64); }

  // Up to sixteen times the fewest bands, as long as each keeps 32 rows.
  int MostBandBits() const {
    int bits = FewestBandBits();
    for (int i = 0; i < 4 && problem_.rows >> bits >= 64; ++i) ++bits;
    return bits;
  }

  // The lines of a strip, chosen so that a tile of `queries` pixels is about square.
  int LineBits(int64_t queries) const {
    int bits = 0;
    while (4 << 2 * bits <= queries) ++bits;
    return QueriesArePixels(problem_, pass_.map) ? BitsOf(choices_.tile, bits, 0, 5) : 0;
  }

  int MostSplitBits() const { return Max(GroupBits(problem_.samples) - plan_.group_bits, 0); }

  void ChooseGroups() {
    if (plan_.by_points) return;
    const int vector = plan_.kernels.vector;
    if (vector == 1 && problem_.data.dtype != DType::kFloat64 && !choices_.vector.Is(1)) {
      text_.Note(
          problem_.channels % 4 != 0 ? "scalar loads, since the channels are no multiple of 4"
          : WidestVector() == 1      ? "scalar loads, since an array is huge or misaligned"
                                     : "scalar loads, since this method has no such vector kernel");
    }
    plan_.group_bits = GroupBits(CeilDiv(problem_.channels, vector));

    // Narrow heads are bundled up to half a cache line, or most of each line in L1 would be unused.
    // If heads are the weights' last axis, only a bundle of all heads makes those loads coalesced.
    while (problem_.heads % (2 * plan_.bundle) == 0 && 2 * plan_.bundle * row_bytes_ <= 64 &&
           plan_.bundle < 8) {
      plan_.bundle *= 2;
    }
    if (problem_.layout.heads_last) plan_.bundle = problem_.heads;
    plan_.bundle = choices_.bundle.Or(plan_.bundle,
                                      [&](int64_t heads) { return problem_.heads % heads == 0; });
    plan_.line_bits = LineBits((kBlockSize >> plan_.group_bits) / plan_.bundle);

    // Doubles the splits while the whole grid still fits on the GPU at the kernel's occupancy.
    int bits = 0;
    if (MostSplitBits() > 0) {
      const SamplingKernel& kernel = plan_.kernels.by_groups[int(pass_.direction)];
      const int64_t wave = int64_t{device_.sms} * kernel.blocks_per_sm(device_) * kBlockSize;
      const int64_t threads = problem_.batch * problem_.queries * problem_.heads
                              << plan_.group_bits;
      while (bits < MostSplitBits() && threads << (bits + 1) <= wave) ++bits;
    }
    plan_.split_bits = BitsOf(choices_.splits, bits, 0, MostSplitBits());
  }

  void DescribeGroups() {
    const int64_t vector = plan_.kernels.vector;
    text_.Add(choices_.vector, vector, {Min(vector, 4), vector},
              "this dtype, method and number of channels have no such kernel");
    DescribeBits(choices_.splits, plan_.split_bits, 0, MostSplitBits(), text_);
    if (problem_.heads > 1) {
      text_.Add(choices_.bundle, plan_.bundle, {1, problem_.heads}, "it must divide the heads");
    }
    if (QueriesArePixels(problem_, pass_.map)) {
      const bool merges = plan_.scatter == Scatter::kMerged;
      text_.Add(choices_.tile, 1 << (merges ? plan_.merged.line_bits : plan_.line_bits),
                {1, 4, 8, 16}, "it must be a power of two up to 32");
    }
    if (plan_.scatter == Scatter::kSorted) text_.Add(choices_.chunk, ChunkLength(), {32, 64, 256});
    if (plan_.scatter == Scatter::kBanded) {
      DescribeBits(choices_.bands, plan_.band_bits, FewestBandBits(), MostBandBits(), text_);
    }
  }

  const Pass& pass_;
  const Sampling& problem_;
  const Device& device_;
  const Choices& choices_;
  const int corners_;
  const int64_t entries_;  // Of one head in one example.
  const int64_t row_bytes_;
  Plan plan_ = {};
  PlanDescription text_ = {};
};

}  // namespace

Plan Plan::For(const Pass& pass, const Device& device, int64_t workspace_bytes,
               const Choices& choices) {
  return Planner(pass, device, choices).Make(workspace_bytes);
}

PlanDescription Plan::Describe(const Pass& pass, const Device& device, const Choices& choices) {
  return Planner(pass, device, choices).Describe();
}

// A matrix product reads the im2col columns next, so they should stay in L2: an H100 has 50 MB.
int64_t ColumnBytes(const Choices& choices) { return choices.columns.value_or(32) << 20; }

}  // namespace jaxdeform::gpu
