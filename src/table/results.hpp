#pragma once

#include <array>
#include <optional>
#include <vector>

#include "table/parameter.hpp"
#include "table/shape_rule.hpp"

namespace sumexp::table {

// The results of one call: a rule for each, and the memory that the caller gave, or else new memory at first use.
class Results {
 public:
  static constexpr int kMost = 5;

  // `out` receives the result at `index`.
  explicit Results(const Context& context, const std::optional<View>& out = {}, int index = 0);

  void declare(const ShapeRule& rule) { rules_.at(count_++) = rule; }
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] const ShapeRule& rule(int index) const { return rules_[index]; }
  // Throws unless what the caller gave fits its rule, and is apart from the arrays that `list` shows a visitor.
  void check_given(const std::function<void(const Visitor&)>& list) const;
  [[nodiscard]] bool is_given() const { return given_ >= 0; }

  Tensor& operator[](int index);
  // For a result that had to be computed elsewhere. It is copied only into given memory, or to another dtype.
  void deliver(int index, const Tensor& tensor);
  [[nodiscard]] std::optional<Tensor> if_declared(int index) {
    return index < count_ ? std::optional((*this)[index]) : std::nullopt;
  }

  [[nodiscard]] const Context& context() const { return context_; }

  // What the call leaves to shorten its backward operation. That depends on the plan, so it has no rules.
  struct Saved {
    const char* name;
    std::optional<Tensor> tensor;
  };
  std::vector<Saved> saved;

 private:
  const Context& context_;
  int count_ = 0;
  int given_ = -1;
  std::array<ShapeRule, kMost> rules_;
  std::array<std::optional<Tensor>, kMost> tensors_;
};

}  // namespace sumexp::table
