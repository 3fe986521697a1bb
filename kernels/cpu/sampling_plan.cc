// Plans a sampling pass: its loops, its tasks, its scatter and its copies.
#include <stdexcept>

#include "kernels/cpu/kernels.h"

namespace jaxdeform::cpu {
namespace {

// A larger copy has no chance to stay in cache.
constexpr int64_t kLargestPack = 32 << 20;

int64_t ReadsOfSlice(const Sampling& problem, int corners) {
  return problem.queries * problem.samples * corners;
}

int64_t BytesOf(std::initializer_list<Array> arrays) {
  int64_t bytes = 0;
  for (const Array array : arrays) bytes += array.bytes();
  return bytes;
}

bool IsWorthFolding(const Sampling& problem, int corners) {
  if (problem.layout.vector_per != VectorPer::kQuery) return false;
  return problem.channels * ByteWidth(WideOf(problem.data.dtype)) <= kCacheLine / 4 ||
         ReadsOfSlice(problem, corners) < problem.rows;
}

// In the loops of narrow.h, offsets into an example have 32 bits, and a load may take up to three
// rows. Folded heads would stand between neighbouring pixels, which are loaded together.
bool SuitsNarrowLoops(const Folded& problem, const SamplingPass& pass) {
  return pass.direction != Direction::kTangent && problem.IsWarp() && problem.channels <= 4 &&
         problem.data.dtype != DType::kFloat64 && problem.rows >= 3 &&
         problem.rows * problem.channels <= UINT32_MAX &&
         (problem.folds == 1 || CornersOf(pass.map) == 1);
}

// How many arrays have rows that could be packed: the data, its tangent, both or neither.
int PackableArrays(const SamplingPass& pass, Lanes lanes) {
  if (lanes == Lanes::kSamples) return 0;  // The narrow loops always read in place.
  if (pass.direction == Direction::kBackward) return pass.gradients.OfCoefficients();
  return 1 + (pass.tangents.data && pass.tangents.OfCoefficients());
}

class Planner {
 public:
  Planner(const SamplingPass& pass, const Folded& problem, Plan resources, const Choices& choices)
      : pass_(pass),
        problem_(problem),
        choices_(choices),
        resources_(resources),
        threads_(resources.threads),
        corners_(CornersOf(pass.map)),
        format_(resources.kernels->row_format(problem, corners_)),
        slices_(problem.batch * problem.heads),
        reads_(ReadsOfSlice(problem, corners_)),
        gradient_size_(pass.gradients.data.size),
        sums_bytes_(problem.rows * format_.summed_width * format_.element_bytes),
        operand_bytes_(
            BytesOf({problem.data, problem.coordinates, problem.weights, problem.vectors})),
        spare_bytes_(2 * (operand_bytes_ + BytesOf({pass.gradients.data, pass.gradients.coordinates,
                                                    pass.gradients.weights}))) {}

  SamplingPlan Make() {
    const Lanes lanes = SuitsNarrowLoops(problem_, pass_) ? choices_.lanes.value_or(Lanes::kSamples)
                                                          : Lanes::kChannels;
    const int64_t parts =
        choices_.parts.Or(PartsForBalance(), [&](int64_t n) { return n <= problem_.queries; });
    SamplingPlan plan = {resources_, problem_.folds > 1, lanes, format_,
                         Tasks(problem_, parts, threads_)};
    if (pass_.gradients.data) ChooseScatter(plan);
    if (const int arrays = PackableArrays(pass_, lanes)) {
      plan.packing = PackingFor(plan.tasks, arrays);
    }
    return plan;
  }

 private:
  void ChooseScatter(SamplingPlan& plan) {
    // Tasks keep to one example, so none can sum a gradient that several examples share.
    if (problem_.derivative_example) {
      if (!CanBin()) throw std::invalid_argument("a shared data_grad takes under 2^32 vectors");
      return Bin(plan);
    }
    if (choices_.scatter.Is(Scatter::kBinned) && CanBin()) return Bin(plan);
    const Tasks owners(problem_, 1, threads_);
    const int64_t bytes = format_.is_summed_in_place ? 0 : HeldAtOnce(owners) * sums_bytes_;
    const bool can_own = bytes <= spare_bytes_ / 2 || !CanBin();
    const bool must_own = choices_.scatter.Is(Scatter::kOwned) && can_own;
    if (const int64_t parts = PrivateSums(); parts > 1 && !must_own) {
      spare_bytes_ -= parts * slices_ * sums_bytes_;
      plan.scatter = Scatter::kParts;
      plan.tasks = Tasks(problem_, parts, threads_);
      return;
    }
    // Binning about doubles the work.
    const bool idles = threads_ >= 3 * owners.count();
    if (!must_own && CanBin() && (idles || IsSparse() || !can_own)) return Bin(plan);
    spare_bytes_ -= bytes;
    plan.scatter = Scatter::kOwned;
    if (pass_.gradients.OfCoefficients() && threads_ > owners.count()) {
      plan.owners = owners;
    } else {
      plan.tasks = owners;
    }
  }

  // Scratch stays within twice the operands and results, and a pack gets what the sums leave.
  Packing PackingFor(const Tasks& tasks, int arrays) const {
    const int64_t bytes = problem_.rows * format_.packed_width * format_.element_bytes;
    const auto fits = [&](int64_t slices) { return arrays * slices * bytes <= spare_bytes_; };
    if (choices_.packing.Is(Packing::kNone)) return Packing::kNone;
    if (choices_.packing.Is(Packing::kByTask) && fits(HeldAtOnce(tasks))) return Packing::kByTask;
    if (choices_.packing.Is(Packing::kShared) && fits(slices_)) return Packing::kShared;

    const bool uses_whole_lines = format_.is_read_in_place && tasks.most_heads() == problem_.heads;
    if (uses_whole_lines || !format_.IsWorthPacking(reads_, problem_.rows) ||
        tasks.most_heads() * bytes > kLargestPack) {
      return Packing::kNone;
    }
    const bool is_small = slices_ <= HeldAtOnce(tasks) || slices_ * bytes <= 2 * kLargestPack;
    if (tasks.parts() > 1 && is_small && fits(slices_)) return Packing::kShared;
    const bool task_gains =
        format_.IsWorthPacking(tasks.most_queries() * problem_.samples * corners_, problem_.rows);
    return task_gains && fits(HeldAtOnce(tasks)) ? Packing::kByTask : Packing::kNone;
  }

  int64_t HeldAtOnce(const Tasks& tasks) const {
    return Min(threads_, tasks.count()) * tasks.most_heads();
  }

  // Several tasks for each thread make up for one that wakes late, if each still fills a tile.
  int64_t PartsForBalance() const {
    constexpr int64_t kReadsOfTile = 512;
    const int64_t whole = Tasks(problem_, 1, 1).count();
    if (whole >= 4 * threads_ || threads_ == 1) return 1;
    const int64_t parts = Min(CeilDiv(8 * threads_, whole), reads_ / kReadsOfTile);
    return Min(Max(parts, CeilDiv(threads_, whole)), problem_.queries);
  }

  // Returns enough parts to occupy a large machine, or 1 if private sums would not pay. Clearing
  // and adding up a part's sums costs about three updates a row, so a part must have many more.
  int64_t PartsForScatter() const {
    constexpr int64_t kTasks = 64, kUpdatesPerRow = 16, kLargestSums = 16 << 20;
    constexpr int64_t kReadsOfTask = 1 << 12;
    const int64_t parts =
        Min(CeilDiv(kTasks, slices_), Min(problem_.queries, reads_ / kReadsOfTask));
    const bool pays = reads_ >= Max(parts, 8) * kUpdatesPerRow * problem_.rows &&
                      parts * slices_ * sums_bytes_ <= Min(kLargestSums, operand_bytes_);
    return pays ? Max(parts, 1) : 1;
  }

  // PartsForScatter, or the fixed number if its sums take at most half of the scratch allowance.
  // Each part costs a sweep over the sums, so fixing only the scatter gives two parts.
  int64_t PrivateSums() const {
    const int64_t usual = PartsForScatter();
    if (usual == 1 && !choices_.scatter.Is(Scatter::kParts)) return 1;
    const auto fits = [&](int64_t parts) {
      return parts > 1 && parts <= Min(problem_.queries, spare_bytes_ / 2 / slices_ / sums_bytes_);
    };
    return choices_.parts.Or(usual == 1 && fits(2) ? 2 : usual, fits);
  }

  // An update names its row and its vector in 32 bits.
  bool CanBin() const {
    return Max(gradient_size_, problem_.vectors.size) / problem_.channels <= UINT32_MAX;
  }

  // Whether binning the updates costs less than an owner's sweeps over its sums, in cycles.
  bool IsSparse() const {
    constexpr int64_t kCyclesPerUpdate = 16;
    const bool stays_cached = format_.is_summed_in_place && sums_bytes_ <= (8 << 20);
    const int64_t bytes_per_cycle = stays_cached ? 16 : 4;
    return reads_ * problem_.siblings() * kCyclesPerUpdate < sums_bytes_ / bytes_per_cycle;
  }

  void Bin(SamplingPlan& plan) {
    // A list stays in the second-level cache while it is sorted.
    constexpr int64_t kLongestList = 1 << 14, kLargestWave = 32 << 20;
    const int64_t update_bytes = 8 + format_.element_bytes;
    const int64_t of_query = problem_.samples * corners_ * problem_.siblings();
    const int64_t heads = Tasks(problem_, 1, 1).most_heads();
    const int64_t capacity = Min(kLongestList, spare_bytes_ / 8 / threads_ / update_bytes);
    const int64_t queries = Max(capacity / (of_query * heads), 1);
    const Tasks tasks(problem_, Max(CeilDiv(problem_.queries, queries), PartsForBalance()),
                      threads_);

    Binning binning = {tasks.count(), tasks.most_queries() * tasks.most_heads() * of_query, true};
    const int64_t list_bytes = binning.capacity * update_bytes;
    const int64_t bytes = binning.lists * list_bytes;
    const bool is_large = bytes > Max(kLargestWave, operand_bytes_ / 2);
    const BinOrder order = choices_.bins.value_or(is_large ? BinOrder::kWaves : BinOrder::kRanges);
    if (order == BinOrder::kWaves || bytes > spare_bytes_ / 2) {
      binning.in_ranges = false;
      binning.lists = Min(binning.lists, 2 * threads_);
      if (ByteWidth(problem_.data.dtype) == 2) spare_bytes_ -= sizeof(float) * gradient_size_;
    }
    spare_bytes_ -= (binning.lists + threads_) * list_bytes;
    plan.scatter = Scatter::kBinned;
    plan.tasks = tasks;
    plan.binning = binning;
  }

  const SamplingPass& pass_;
  const Folded& problem_;
  const Choices& choices_;
  const Plan resources_;
  const int threads_, corners_;
  const RowFormat format_;
  const int64_t slices_, reads_, gradient_size_, sums_bytes_, operand_bytes_;
  int64_t spare_bytes_;
};

}  // namespace

// A task takes enough heads to use the whole of each cache line of weights that it touches, as
// long as that leaves every thread a task.
Tasks::Tasks(const Sampling& problem, int64_t parts, int threads)
    : batch_(problem.batch), heads_(problem.heads), queries_(problem.queries), parts_(parts) {
  const int64_t line = kCacheLine / sizeof(float);
  const int64_t wanted = problem.layout.heads_last ? line : CeilDiv(line, problem.samples);
  groups_ = Min(Max(CeilDiv(heads_, wanted), CeilDiv(threads, batch_ * parts)), heads_);
}

Task Tasks::operator[](int64_t i) const {
  const int64_t part = i % parts_, group = i / parts_ % groups_;
  const int64_t first_head = group * heads_ / groups_;
  return {i / parts_ / groups_,
          first_head,
          (group + 1) * heads_ / groups_ - first_head,
          part,
          part * queries_ / parts_,
          (part + 1) * queries_ / parts_};
}

SamplingPlan PlanFor(const HostPass& pass, const Machine& machine, const Choices& choices) {
  const Sampling& problem = pass.problem;
  const int corners = CornersOf(pass.map);
  const double reads = double(problem.queries) * problem.samples * corners * problem.siblings();
  const double work = reads * (problem.channels + 16) + double(problem.rows) * problem.channels;
  const Plan resources =
      PlanResources(work * problem.batch * problem.heads, problem.channels, machine, choices);
  const Folded folded(problem, choices.fold.value_or(IsWorthFolding(problem, corners)));
  return Planner(pass, folded, resources, choices).Make();
}

PlanDescription DescribeKernel(const HostPass& pass, const SamplingPlan& plan,
                               const Choices& choices) {
  constexpr const char* kTooLarge = "its scratch would be too large beside the operands";
  PlanDescription text = {pass.gradients ? "dot" : "gather"};
  if (plan.scatter != Scatter::kNone) {
    text.kernel = ToText(plan.scatter) + "_scatter";
    const Scatter wanted = choices.scatter.value_or(plan.scatter);
    const char* rule = kTooLarge;
    if (wanted == Scatter::kParts && pass.problem.queries == 1) rule = "there is only one query";
    if (pass.problem.derivative_example) rule = "several examples add to one gradient";
    if (wanted < Scatter::kOwned) rule = "this is a CPU";
    text.Add(choices.scatter, plan.scatter, {Scatter::kOwned, Scatter::kParts, Scatter::kBinned},
             rule);
  }
  const int64_t parts = plan.tasks.parts();
  if (plan.scatter == Scatter::kParts) {
    text.Add(choices.parts, parts, {2, 8, 32},
             "it takes two or more, each with a query and with room for its sums");
  } else if (plan.scatter == Scatter::kBinned) {
    text.Add(choices.bins, plan.binning.in_ranges ? BinOrder::kRanges : BinOrder::kWaves,
             {BinOrder::kRanges, BinOrder::kWaves}, kTooLarge);
  } else if (plan.scatter == Scatter::kNone || plan.owners) {
    text.Add(choices.parts, parts, {CeilDiv(parts, 4), plan.threads > 1 ? 4 * parts : parts},
             "there are fewer queries");
  }
  if (PackableArrays(pass, plan.lanes) > 0) {
    text.Add(choices.packing, plan.packing, {Packing::kNone, Packing::kByTask, Packing::kShared},
             kTooLarge);
  }
  if (Folded::IsPossible(pass.problem)) text.Add(choices.fold, plan.folds, {false, true});
  if (SuitsNarrowLoops(Folded(pass.problem, plan.folds), pass)) {
    text.Add(choices.lanes, plan.lanes, {Lanes::kSamples, Lanes::kChannels});
  }
  if (plan.packing == Packing::kByTask && pass.problem.mask) {
    text.Note("a task packs its rows only if the mask leaves it enough queries");
  }
  return text;
}

}  // namespace jaxdeform::cpu
