#include "support/array.hpp"

#include <cstring>
#include <stdexcept>

namespace sumexp::test {
namespace {

// The elements' extent in bytes, counted from the first one.
struct Reach {
  std::int64_t before = 0;
  std::int64_t bytes = 0;
};

Reach reach_of(DType dtype, const Dims& shape, const Dims& strides) {
  if (shape.product() == 0) return {};
  Reach reach{0, size_of(dtype)};
  for (int d = 0; d < shape.size(); ++d) {
    const std::int64_t span = (shape[d] - 1) * strides[d] * size_of(dtype);
    reach.before += std::max<std::int64_t>(-span, 0);
    reach.bytes += std::abs(span);
  }
  return reach;
}

Values read(const std::byte* origin, DType dtype, const Dims& shape, const Dims& strides) {
  Values values;
  values.reserve(shape.product());
  visit(dtype, [&]<class T>(T) {
    for (const std::int64_t offset : offsets_of(shape, strides)) {
      values.push_back(static_cast<double>(reinterpret_cast<const T*>(origin)[offset]));
    }
  });
  return values;
}

}  // namespace

std::vector<std::int64_t> offsets_of(const Dims& shape, const Dims& strides) {
  if (shape.product() == 0) return {};
  std::vector<std::int64_t> offsets(shape.product());
  std::int64_t known = 1;
  for (int d = shape.size() - 1; d >= 0; known *= shape[d--]) {
    for (std::int64_t i = known; i < known * shape[d]; ++i) offsets[i] = offsets[i - known] + strides[d];
  }
  return offsets;
}

Values values_of(const View& view) {
  const Reach reach = reach_of(view.dtype(), view.shape(), view.strides());
  const Bytes bytes = download(static_cast<const std::byte*>(view.data()) - reach.before, view.device(), reach.bytes);
  return read(bytes.data() + reach.before, view.dtype(), view.shape(), view.strides());
}

Array::Array(Device device, DType dtype, const Dims& shape, const Dims& strides, Margins margins)
    : View(nullptr, dtype, {0}, {1}) {
  const Reach reach = reach_of(dtype, shape, strides);
  const std::int64_t lead = margins.guard_bytes + margins.misalignment * size_of(dtype);
  host_.assign(lead + reach.bytes + margins.guard_bytes, kPoison);
  memory_ = allocate_on(device, host_.size());
  origin_ = lead + reach.before;
  View::operator=(View(memory_.get() + origin_, dtype, shape, strides, device));
  restore();
}

Array::Array(Device device, DType dtype, const Dims& shape, const Values& values)
    : Array(device, dtype, shape, c_strides(shape)) {
  assign(values);
}

void Array::assign(const Values& values) {
  if (std::ssize(values) != size()) throw std::invalid_argument("the values do not fill the array");
  visit(dtype(), [&]<class T>(T) {
    auto value = values.begin();
    for (const std::int64_t offset : offsets_of(shape(), strides())) {
      reinterpret_cast<T*>(host_.data() + origin_)[offset] = static_cast<T>(*value++);
    }
  });
  restore();
}

Values Array::assigned(const Dims& shape) const {
  Dims broadcast = Dims::filled(shape.size(), 0);
  for (int d = 0; d < rank(); ++d) broadcast[shape.size() - rank() + d] = this->shape()[d] == 1 ? 0 : strides()[d];
  return read(host_.data() + origin_, dtype(), shape, broadcast);
}

void Array::restore() const { upload(memory_.get(), device(), host_.data(), host_.size()); }

bool Array::unchanged() const {
  const Bytes now = download(memory_.get(), device(), host_.size());
  return now.empty() || std::memcmp(now.data(), host_.data(), now.size()) == 0;
}

bool Array::only_elements_changed() const {
  Bytes now = download(memory_.get(), device(), host_.size());
  const int size = size_of(dtype());
  for (const std::int64_t offset : offsets_of(shape(), strides())) {
    std::memcpy(&now[origin_ + offset * size], &host_[origin_ + offset * size], size);
  }
  return now.empty() || std::memcmp(now.data(), host_.data(), now.size()) == 0;
}

}  // namespace sumexp::test
