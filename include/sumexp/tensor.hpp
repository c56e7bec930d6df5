#pragma once

#include <memory>
#include <utility>

#include "sumexp/view.hpp"

namespace sumexp {

// A view that is given an owner for its memory. Copies and views share it.
class Tensor : public View {
 public:
  Tensor(const View& view, std::shared_ptr<void> owner) : View(view) { keep_alive(std::move(owner)); }

  // View's functions, with tensors as results.
  [[nodiscard]] Tensor transpose(int first = -2, int second = -1) const { return own(View::transpose(first, second)); }
  [[nodiscard]] Tensor permute(const Dims& axes) const { return own(View::permute(axes)); }
  [[nodiscard]] Tensor slice(int axis, const Slice& slice) const { return own(View::slice(axis, slice)); }
  [[nodiscard]] Tensor select(int axis, std::int64_t index) const { return own(View::select(axis, index)); }
  [[nodiscard]] Tensor unsqueeze(int axis) const { return own(View::unsqueeze(axis)); }
  [[nodiscard]] Tensor broadcast_to(const Dims& shape, int ignore_last_dims = 0) const {
    return own(View::broadcast_to(shape, ignore_last_dims));
  }

 private:
  static Tensor own(const View& view) { return {view, nullptr}; }
};

}  // namespace sumexp
