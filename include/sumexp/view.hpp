#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>

#include "sumexp/device.hpp"
#include "sumexp/dims.hpp"
#include "sumexp/dtype.hpp"

namespace sumexp {

// Indices from `start` up to `stop`, as in Python: negative ones count from the end, and all are clamped.
struct Slice {
  std::optional<std::int64_t> start = {};
  std::optional<std::int64_t> stop = {};
  std::int64_t step = 1;
};

// A strided array. Strides count elements, and may be negative or zero.
// One made from a Tensor keeps that memory alive. One made from a pointer leaves that to the caller.
class View {
 public:
  // Throws for a negative size, sizes or strides that overflow, or a pointer not aligned to its element.
  View(void* data, DType dtype, const Dims& shape, const Dims& strides, Device device = cpu(), bool writable = true);

  // A pointer to const gives a read-only view.
  template <class T>
  View(T* data, const Dims& shape, const Dims& strides, Device device = cpu())
      : View(const_cast<std::remove_const_t<T>*>(data), dtype_of<T>, shape, strides, device, !std::is_const_v<T>) {}

  // Dense, in C order.
  template <class T>
  View(T* data, const Dims& shape, Device device = cpu()) : View(data, shape, c_strides(shape), device) {}

  static Dims c_strides(const Dims& shape);

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] Device device() const { return device_; }
  // A temporary gives copies, as `for (auto size : softmax(x).shape())` needs.
  [[nodiscard]] const Dims& shape() const& { return shape_; }
  [[nodiscard]] Dims shape() const&& { return shape_; }
  [[nodiscard]] const Dims& strides() const& { return strides_; }
  [[nodiscard]] Dims strides() const&& { return strides_; }
  [[nodiscard]] const std::shared_ptr<void>& owner() const& { return owner_; }
  [[nodiscard]] std::shared_ptr<void> owner() const&& { return owner_; }
  [[nodiscard]] bool writable() const { return writable_; }
  [[nodiscard]] int rank() const { return shape_.size(); }
  [[nodiscard]] std::int64_t size() const { return shape_.product(); }

  // True when a dimension longer than 1 has stride 0.
  [[nodiscard]] bool broadcasted() const;
  // True when dense in C order.
  [[nodiscard]] bool is_contiguous() const;

  // Views of the same memory. Negative axes and indices count from the end.
  [[nodiscard]] View transpose(int first = -2, int second = -1) const;
  [[nodiscard]] View permute(const Dims& axes) const;
  [[nodiscard]] View slice(int axis, const Slice& slice) const;
  [[nodiscard]] View select(int axis, std::int64_t index) const;
  [[nodiscard]] View unsqueeze(int axis) const;
  // One size may be -1. Gives nothing where no strides can express the new shape.
  [[nodiscard]] std::optional<View> try_reshape(const Dims& shape) const;
  // With `ignore_last_dims`, that many dimensions stay as they are, and the leading ones broadcast both ways.
  [[nodiscard]] View broadcast_to(const Dims& shape, int ignore_last_dims = 0) const;

  // The same memory under another layout, starting `offset` elements further on.
  [[nodiscard]] View restrided(const Dims& shape, const Dims& strides, std::int64_t offset = 0) const;

 protected:
  // Adds to the owner that it may have already.
  void keep_alive(std::shared_ptr<void> owner);

 private:
  void* data_;
  std::shared_ptr<void> owner_;
  Dims shape_;
  Dims strides_;
  Device device_;
  DType dtype_;
  bool writable_;
};

}  // namespace sumexp
