#include "sumexp/view.hpp"

#include <array>
#include <cmath>
#include <cstddef>
#include <utility>

#include "core/fail.hpp"
#include "core/layout.hpp"

namespace sumexp {

View::View(void* data, DType dtype, const Dims& shape, const Dims& strides, Device device, bool writable)
    : data_(data), shape_(shape), strides_(strides), device_(device), dtype_(dtype), writable_(writable) {
  if (strides.size() != shape.size()) fail(ErrorKind::value, "strides ", strides, " do not match shape ", shape);
  check_shape(shape);
  if (size() == 0) return;
  double reach = 0;
  for (int d = 0; d < rank(); ++d) {
    reach += static_cast<double>(shape[d] - 1) * std::abs(static_cast<double>(strides[d]));
  }
  if (reach > kMaxElements) fail(ErrorKind::value, "strides ", strides, " of shape ", shape, " overflow");
  if (data == nullptr) fail(ErrorKind::value, "an array of shape ", shape, " has a null pointer");
  if ((reinterpret_cast<std::uintptr_t>(data) & (size_of(dtype) - 1)) != 0) {
    fail(ErrorKind::value, "pointer ", data, " is not aligned for ", dtype);
  }
}

void View::keep_alive(std::shared_ptr<void> owner) {
  if (owner_.use_count() == 0) {
    owner_ = std::move(owner);
  } else if (owner.use_count() != 0 && (owner.owner_before(owner_) || owner_.owner_before(owner))) {
    owner_ = {std::make_shared<std::array<std::shared_ptr<void>, 2>>(std::array{owner_, owner}), owner.get()};
  }
}

Dims View::c_strides(const Dims& shape) { return dense_strides(shape, Dims::filled(shape.size(), 0)); }

bool View::broadcasted() const {
  for (int d = 0; d < rank(); ++d) {
    if (shape_[d] > 1 && strides_[d] == 0) return size() > 0;
  }
  return false;
}

View View::restrided(const Dims& shape, const Dims& strides, std::int64_t offset) const {
  View view(static_cast<std::byte*>(data_) + offset * size_of(dtype_), dtype_, shape, strides, device_, writable_);
  view.owner_ = owner_;
  return view;
}

}  // namespace sumexp
