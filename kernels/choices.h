// The choices that make up a plan: those that a call fixes, and how a planner reports its own.
// docs/plans.md says what each means, and jaxdeform/_core/choices.py has the same list.
#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace jaxdeform {

// How the data's gradient is summed.
enum class Scatter {
  kNone,  // That gradient is not wanted.

  // On a GPU. kAtomic is in gpu/dot_and_scatter.h, and the others are in gpu/<name>_scatter.*.
  kAtomic,  // An atomic addition for each entry, in the kernel that takes the dots.
  kMerged,  // A block sums the entries that meet at a pixel, and makes one atomic for each sum.
  kBanded,  // A block collects the entries of a band of rows, and writes each row once.
  kSorted,  // All entries are sorted by row, and summed in that order.

  // On a CPU.
  kOwned,   // One task adds up the whole of a slice, which is one head of one example.
  kParts,   // Several tasks share a slice, each with private sums.
  kBinned,  // Tasks list their updates, and the rows' owners add those; see cpu/bins.h.
};

// Who copies a head's rows side by side: nobody, each task that reads them, or all threads at once.
enum class Packing { kNone, kByTask, kShared };

// What the lanes of a SIMD vector hold.
enum class Lanes { kChannels, kSamples };

// How the binned scatter assigns rows to bins. With kRanges, a bin is a contiguous range of rows,
// and all updates are listed before any is added. With kWaves, small groups of rows are spread over
// the bins to balance the load, and the updates come in batches that reuse the lists.
enum class BinOrder { kRanges, kWaves };

// The words for the enumerators, in their order.
template <typename... Words>
constexpr std::array<std::string_view, sizeof...(Words)> Listed(Words... words) {
  return {words...};
}
constexpr auto WordsFor(Scatter) {
  return Listed("none", "atomic", "merged", "banded", "sorted", "owned", "parts", "binned");
}
constexpr auto WordsFor(Packing) { return Listed("none", "task", "shared"); }
constexpr auto WordsFor(Lanes) { return Listed("channels", "samples"); }
constexpr auto WordsFor(BinOrder) { return Listed("ranges", "waves"); }
constexpr auto WordsFor(bool) { return Listed("0", "1"); }

template <typename T>
std::string ToText(const T& value) {
  if constexpr (std::is_same_v<T, int64_t>) {
    return std::to_string(value);
  } else if constexpr (std::is_same_v<T, std::string>) {
    return value;
  } else {
    return std::string(WordsFor(value)[int(value)]);
  }
}

// The value that a call fixes for one choice, if any. Exported programs keep their choices, so a
// value that is unknown to this release counts as none.
template <typename T>
struct Choice : std::optional<T> {
  Choice(std::string_view name, std::string_view text) : name(name) {
    if (text.empty()) return;
    const std::string words = " " + std::string(text), key = " " + std::string(name) + "=";
    const size_t at = words.find(key), begin = at + key.size();
    if (at != words.npos) Parse(words.substr(begin, words.find(' ', begin) - begin));
  }

  // The fixed value if there is one that `fits`, and otherwise the planner's `own`.
  template <typename F>
  T Or(const T& own, F fits) const {
    return *this && fits(**this) ? **this : own;
  }
  bool Is(const T& value) const { return *this && **this == value; }

  std::string_view name;

 private:
  void Parse(const std::string& word) {
    if constexpr (std::is_same_v<T, int64_t>) {
      int32_t count = 0;
      std::from_chars(word.data(), word.data() + word.size(), count);
      if (count > 0) this->emplace(count);
    } else if constexpr (std::is_same_v<T, std::string>) {
      this->emplace(word);
    } else {
      for (size_t i = 0; i < WordsFor(T{}).size(); ++i) {
        if (word == WordsFor(T{})[i]) this->emplace(T(i));
      }
    }
  }
};

struct Choices {
  std::string_view text;  // Such as "scatter=merged tile=4". Only the initialisers below read it.

  Choice<Scatter> scatter{"scatter", text};
  Choice<int64_t> tile{"tile", text};
  Choice<int64_t> part_rows{"part_rows", text};
  Choice<int64_t> part_length{"part_length", text};

  // The CPU's.
  Choice<std::string> isa{"isa", text};
  Choice<int64_t> threads{"threads", text};
  Choice<bool> fold{"fold", text};
  Choice<Lanes> lanes{"lanes", text};
  Choice<Packing> packing{"packing", text};
  Choice<int64_t> parts{"parts", text};
  Choice<BinOrder> bins{"bins", text};

  // The GPUs'.
  Choice<bool> points{"points", text};
  Choice<int64_t> vector{"vector", text};
  Choice<int64_t> splits{"splits", text};
  Choice<int64_t> bundle{"bundle", text};
  Choice<int64_t> bands{"bands", text};
  Choice<int64_t> chunk{"chunk", text};
  Choice<int64_t> columns{"columns", text};
};

// A plan in words, for `jaxdeform.explain` and `jaxdeform.autotune`.
struct PlanDescription {
  std::string kernel;
  std::string settings = {};    // Every choice, as in Choices::text.
  std::string candidates = {};  // The values that a tuner should try, in the same form.
  int64_t workspace_bytes = 0;
  std::string note = {};  // Why a faster kernel, or a fixed choice, was refused.

  void Note(const std::string& text) { note += (note.empty() ? "" : "; ") + text; }

  // Records the value that a choice has. `rule` says which fixed values the planner refuses, and is
  // empty if it refuses none, or has given its reason already.
  template <typename T>
  void Add(const Choice<T>& choice, const typename Choice<T>::value_type& value,
           const std::vector<T>& others, const std::string& rule = {}) {
    const auto word = [&](const T& x) { return std::string(choice.name) + "=" + ToText(x); };
    settings += word(value) + " ";
    for (size_t i = 0; i < others.size(); ++i) candidates += word(others[i]) + " ";
    if (choice && *choice != value && !rule.empty())
      Note("no " + word(*choice) + ", since " + rule);
  }
};

}  // namespace jaxdeform
