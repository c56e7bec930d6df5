// The functions of View that give the same memory another layout.
#include <algorithm>
#include <utility>

#include "core/broadcast.hpp"
#include "core/fail.hpp"
#include "core/layout.hpp"
#include "sumexp/view.hpp"

namespace sumexp {

bool View::is_contiguous() const {
  std::int64_t stride = 1;
  for (int d = rank() - 1; d >= 0; stride *= shape_[d--]) {
    if (shape_[d] != 1 && strides_[d] != stride) return size() == 0;
  }
  return true;
}

View View::transpose(int first, int second) const {
  return named("transpose", [&] {
    const int i = checked_axis(first, rank());
    const int j = checked_axis(second, rank());
    View view = *this;
    std::swap(view.shape_[i], view.shape_[j]);
    std::swap(view.strides_[i], view.strides_[j]);
    return view;
  });
}

View View::permute(const Dims& axes) const {
  return named("transpose", [&] {
    View view = *this;
    std::uint32_t seen = 0;
    for (int d = 0; d < axes.size(); ++d) {
      const int axis = checked_axis(axes[d], rank());
      seen |= 1U << axis;
      if (d >= rank()) continue;
      view.shape_[d] = shape_[axis];
      view.strides_[d] = strides_[axis];
    }
    if (axes.size() != rank() || seen != (1U << rank()) - 1) {
      fail(ErrorKind::value, "axes ", axes, " do not name each dimension of shape ", shape_, " once");
    }
    return view;
  });
}

View View::slice(int axis, const Slice& slice) const {
  return named("slice", [&] {
    if (slice.step == 0) fail(ErrorKind::value, "the step is zero");
    const int d = checked_axis(axis, rank());
    const std::int64_t length = shape_[d];
    const std::int64_t step = std::clamp(slice.step, -length - 1, length + 1);
    const std::int64_t low = step > 0 ? 0 : -1;
    const std::int64_t high = low + length;
    const auto place = [&](std::int64_t index) { return std::clamp(index < 0 ? index + length : index, low, high); };
    const std::int64_t start = slice.start ? place(*slice.start) : step > 0 ? low : high;
    const std::int64_t stop = slice.stop ? place(*slice.stop) : step > 0 ? high : low;
    Dims shape = shape_;
    Dims strides = strides_;
    shape[d] = ceil_div(std::max<std::int64_t>(step > 0 ? stop - start : start - stop, 0), std::abs(step));
    if (shape[d] > 1) strides[d] *= step;
    return restrided(shape, strides, shape.product() == 0 ? 0 : start * strides_[d]);
  });
}

View View::select(int axis, std::int64_t index) const {
  return named("select", [&] {
    const int d = checked_axis(axis, rank());
    if (index < -shape_[d] || index >= shape_[d]) {
      fail(ErrorKind::index, "index ", index, " is out of range for axis ", axis, " of shape ", shape_);
    }
    View view = slice(d, {.start = index});
    view.shape_.erase(d);
    view.strides_.erase(d);
    return view;
  });
}

View View::unsqueeze(int axis) const {
  return named("unsqueeze", [&] {
    const int d = checked_axis(axis, rank() + 1);
    View view = *this;
    view.shape_.insert(d, 1);
    view.strides_.insert(d, d < rank() ? strides_[d] * shape_[d] : 1);
    return view;
  });
}

std::optional<View> View::try_reshape(const Dims& shape) const {
  return named("reshape", [&]() -> std::optional<View> {
    Dims sizes = shape;
    std::int64_t* const unknown = std::find(sizes.begin(), sizes.end(), -1);
    if (unknown != sizes.end()) *unknown = 1;
    check_shape(sizes);
    const bool is_ambiguous = unknown != sizes.end() && sizes.product() == 0;
    if (unknown != sizes.end() && !is_ambiguous) *unknown = size() / sizes.product();
    if (is_ambiguous || sizes.product() != size()) fail(ErrorKind::value, "shape ", shape_, " cannot become ", shape);
    if (is_contiguous()) return restrided(sizes, c_strides(sizes));

    // From the back, each new dimension is cut from a run of old ones that a single stride spans.
    Dims strides = sizes;
    std::int64_t run = 1;
    std::int64_t stride = 1;
    for (int d = sizes.size() - 1, old = rank() - 1; d >= 0; --d) {
      for (; run % sizes[d] != 0; run *= shape_[old--]) {
        if (run == 1) stride = strides_[old];
        if (shape_[old] != 1 && strides_[old] != stride * run) return std::nullopt;
      }
      strides[d] = stride;
      stride *= sizes[d];
      run /= sizes[d];
    }
    return restrided(sizes, strides);
  });
}

View View::broadcast_to(const Dims& shape, int ignore_last_dims) const {
  return named("broadcast_to", [&] {
    check_shape(shape);
    if (ignore_last_dims < 0 || ignore_last_dims > std::min(rank(), shape.size())) {
      fail(ErrorKind::value, "cannot ignore the last ", ignore_last_dims, " dimensions of ", shape_, " and ", shape);
    }
    Dims whole = ignore_last_dims == 0 ? shape : broadcast_shapes(shape_, shape, ignore_last_dims);
    for (int d = rank() - ignore_last_dims; d < rank(); ++d) whole.push_back(shape_[d]);
    return restrided(whole, broadcast_strides(*this, whole, "x"));
  });
}

}  // namespace sumexp
