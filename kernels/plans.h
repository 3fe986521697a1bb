// What the planners of all backends have in common: the hints that they take, and how they
// describe a plan to Python.
#pragma once

#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace jaxdeform {

// Choices that override a planner's rules, as in "scatter=merged tile=4". Exported programs keep
// their hints, so a planner ignores any that it does not know or cannot follow.
class Hint {
 public:
  Hint() = default;
  explicit Hint(std::string_view text) : text_(" " + std::string(text) + " ") {}

  // The empty string if the hint does not name `key`.
  std::string_view Word(std::string_view key) const {
    const size_t at = text_.find(" " + std::string(key) + "=");
    if (at == text_.npos) return {};
    const size_t begin = at + key.size() + 2;
    return std::string_view(text_).substr(begin, text_.find(' ', begin) - begin);
  }

  int Number(std::string_view key, int otherwise) const {
    const std::string_view word = Word(key);
    std::from_chars(word.data(), word.data() + word.size(), otherwise);
    return otherwise;
  }

  // The same hint, but for the value of `key`.
  Hint With(const std::string& key, const std::string& value) const {
    return Hint(key + "=" + value + text_);
  }

 private:
  std::string text_;
};

// A plan in words, for `jaxdeform.explain` and `jaxdeform.autotune`.
struct PlanDescription {
  std::string kernel;
  std::vector<std::pair<std::string, std::string>> settings = {};
  int64_t workspace_bytes = 0;
  std::string note = {};                     // Why a faster kernel was refused.
  std::vector<std::string> candidates = {};  // The hints that the planner can follow.

  // Records a choice, and the values that a hint could give it.
  void Add(const std::string& key, std::string value,
           const std::vector<std::string>& choices = {}) {
    settings.emplace_back(key, std::move(value));
    for (const std::string& choice : choices) candidates.push_back(key + "=" + choice);
  }
  void Add(const std::string& key, int64_t value, const std::vector<int>& choices = {}) {
    Add(key, std::to_string(value));
    for (const int choice : choices) candidates.push_back(key + "=" + std::to_string(choice));
  }
};

}  // namespace jaxdeform
