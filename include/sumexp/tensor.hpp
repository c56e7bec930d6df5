#pragma once

#include <memory>
#include <utility>

#include "sumexp/view.hpp"

namespace sumexp {

// A view that keeps its memory alive. Copies share it.
class Tensor : public View {
 public:
  Tensor(const View& view, std::shared_ptr<void> owner) : View(view), owner_(std::move(owner)) {}

  [[nodiscard]] const std::shared_ptr<void>& owner() const { return owner_; }

 private:
  std::shared_ptr<void> owner_;
};

}  // namespace sumexp
