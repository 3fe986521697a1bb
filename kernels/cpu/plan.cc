#include "kernels/cpu/plan.h"

#include <stdexcept>

namespace jaxdeform::cpu {
namespace {

// As hints spell them, in the order of the enumerators.
constexpr const char* kPackings[] = {"none", "task", "shared"};
constexpr const char* kScatters[] = {"none", "owned", "parts", "binned"};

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

class Planner {
 public:
  Planner(const Sampling& problem, const Plan::Request& request)
      : problem_(problem),
        hint_(request.hint),
        format_(request.format),
        threads_(request.threads),
        corners_(request.corners),
        slices_(problem.batch * problem.heads),
        reads_(ReadsOfSlice(problem, corners_)),
        gradient_size_(request.results.data.size),
        sums_bytes_(problem.rows * format_.summed_width * format_.element_bytes),
        operand_bytes_(
            BytesOf({problem.data, problem.coordinates, problem.weights, problem.vectors})),
        spare_bytes_(2 *
                     (operand_bytes_ + BytesOf({request.results.data, request.results.coordinates,
                                                request.results.weights}))) {}

  Plan WithoutScatter() const { return {Tasks(problem_, PartsForBalance(), threads_)}; }

  Plan WithScatter(bool wants_dots) {
    // Tasks keep to one example, so none can sum a gradient that several examples share.
    if (problem_.derivative_example) {
      if (!CanBin()) throw std::invalid_argument("a shared data_grad takes under 2^32 vectors");
      return Binned();
    }
    const std::string_view wanted = hint_.Word("scatter");
    if (wanted == "binned" && CanBin()) return Binned();
    if (const int64_t parts = HintedParts(); parts > 1) {
      spare_bytes_ -= parts * slices_ * sums_bytes_;
      return {Tasks(problem_, parts, threads_), Plan::Packing::kNone, Plan::Scatter::kParts};
    }
    const Tasks owners(problem_, 1, threads_);
    const int64_t bytes = format_.is_summed_in_place ? 0 : HeldAtOnce(owners) * sums_bytes_;
    // Binning about doubles the work.
    const bool idles = threads_ >= 3 * owners.count();
    const bool prefers_bins = wanted != "owned" && (idles || IsSparse());
    if (CanBin() && (prefers_bins || bytes > spare_bytes_ / 2)) return Binned();
    spare_bytes_ -= bytes;
    if (!wants_dots || threads_ <= owners.count()) {
      return {owners, Plan::Packing::kNone, Plan::Scatter::kOwned};
    }
    return {WithoutScatter().tasks, Plan::Packing::kNone, Plan::Scatter::kOwned, owners};
  }

  // Scratch stays within twice the operands and results, and a pack gets what the sums leave.
  Plan::Packing PackingFor(const Tasks& tasks, int arrays) const {
    const int64_t bytes = problem_.rows * format_.packed_width * format_.element_bytes;
    const auto fits = [&](int64_t slices) { return arrays * slices * bytes <= spare_bytes_; };
    const std::string_view wanted = hint_.Word("packing");
    if (wanted == "none") return Plan::Packing::kNone;
    if (wanted == "task" && fits(HeldAtOnce(tasks))) return Plan::Packing::kByTask;
    if (wanted == "shared" && fits(slices_)) return Plan::Packing::kShared;

    const bool uses_whole_lines = format_.is_read_in_place && tasks.most_heads() == problem_.heads;
    if (uses_whole_lines || !format_.IsWorthPacking(reads_, problem_.rows) ||
        tasks.most_heads() * bytes > kLargestPack) {
      return Plan::Packing::kNone;
    }
    const bool is_small = slices_ <= HeldAtOnce(tasks) || slices_ * bytes <= 2 * kLargestPack;
    if (tasks.parts() > 1 && is_small && fits(slices_)) return Plan::Packing::kShared;
    const bool task_gains =
        format_.IsWorthPacking(tasks.most_queries() * problem_.samples * corners_, problem_.rows);
    return task_gains && fits(HeldAtOnce(tasks)) ? Plan::Packing::kByTask : Plan::Packing::kNone;
  }

 private:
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

  // Enough for a large machine, or none. Clearing and adding up a part's sums costs about three
  // updates a row, so each part must have several times as many.
  int64_t PartsForScatter() const {
    constexpr int64_t kTasks = 64, kUpdatesPerRow = 16, kLargestSums = 16 << 20;
    constexpr int64_t kReadsOfTask = 1 << 12;
    const int64_t parts =
        Min(CeilDiv(kTasks, slices_), Min(problem_.queries, reads_ / kReadsOfTask));
    const bool pays = reads_ >= Max(parts, 8) * kUpdatesPerRow * problem_.rows &&
                      parts * slices_ * sums_bytes_ <= Min(kLargestSums, operand_bytes_);
    return pays ? Max(parts, 1) : 1;
  }

  // The same under the hint, if the parts' sums leave half of the scratch allowance. Each part
  // costs a sweep over the sums, so a hint that gives no number gets the fewest.
  int64_t HintedParts() const {
    const int64_t usual = PartsForScatter();
    const std::string_view scatter = hint_.Word("scatter");
    if (scatter == "owned" || (scatter != "parts" && usual == 1)) return 1;
    const int64_t parts = Min(hint_.Number("parts", Max(usual, 2)), problem_.queries);
    return parts > 0 && parts <= spare_bytes_ / 2 / (slices_ * sums_bytes_) ? parts : usual;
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

  Plan Binned() {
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
    if (binning.lists * list_bytes > Min(spare_bytes_ / 2, Max(kLargestWave, operand_bytes_ / 2))) {
      binning.in_ranges = false;
      binning.lists = Min(binning.lists, 2 * threads_);
      if (ByteWidth(problem_.data.dtype) == 2) spare_bytes_ -= sizeof(float) * gradient_size_;
    }
    spare_bytes_ -= (binning.lists + threads_) * list_bytes;
    return {tasks, Plan::Packing::kNone, Plan::Scatter::kBinned, {}, binning};
  }

  const Sampling& problem_;
  const Hint& hint_;
  const RowFormat format_;
  const int threads_, corners_;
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

Plan Plan::For(const Sampling& problem, const Request& request) {
  Planner planner(problem, request);
  Plan plan = request.results.data ? planner.WithScatter(request.results.OfCoefficients())
                                   : planner.WithoutScatter();
  if (request.arrays > 0) plan.packing = planner.PackingFor(plan.tasks, request.arrays);
  plan.format = request.format;
  return plan;
}

PlanDescription Plan::Describe(const Sampling& problem, const Request& request) {
  const Plan plan = For(problem, request);
  PlanDescription description = {request.results ? "dot" : "gather"};
  // Records a choice, with the values that the planner would really follow.
  const auto add = [&](const std::string& key, auto chosen, const std::vector<std::string>& all) {
    std::vector<std::string> followed;
    for (const std::string& value : all) {
      const Hint hint = request.hint.With(key, value);
      const Request other = {request.corners, request.format, request.threads,
                             request.results, request.arrays, hint};
      if (chosen(For(problem, other)) == value) followed.push_back(value);
    }
    description.Add(key, chosen(plan), followed);
  };
  if (plan.scatter != Scatter::kNone) {
    description.kernel = kScatters[int(plan.scatter)] + std::string("_scatter");
    add("scatter", [](const Plan& p) { return kScatters[int(p.scatter)]; },
        {kScatters + 1, std::end(kScatters)});
  }
  if (plan.scatter == Scatter::kParts) {
    add("parts", [](const Plan& p) { return std::to_string(p.tasks.parts()); }, {"2", "8", "32"});
  } else if (plan.scatter == Scatter::kBinned) {
    description.Add("bins", plan.binning.in_ranges ? "ranges" : "waves");
  }
  if (request.arrays > 0) {
    add("packing", [](const Plan& p) { return kPackings[int(p.packing)]; },
        {kPackings, std::end(kPackings)});
  }
  description.Add("tasks", plan.tasks.count() + (plan.owners ? plan.owners->count() : 0));
  if (plan.packing == Packing::kByTask && problem.mask) {
    description.note = "A task packs its rows only if the mask leaves it enough queries.";
  }
  return description;
}

bool IsWorthFolding(const Sampling& problem, int corners, int64_t element_bytes) {
  if (problem.layout.vector_per != VectorPer::kQuery) return false;
  return problem.channels * element_bytes <= kCacheLine / 4 ||
         ReadsOfSlice(problem, corners) < problem.rows;
}

}  // namespace jaxdeform::cpu
