#pragma once

#include <cstdint>
#include <vector>

#include "support/memory.hpp"

namespace sumexp::test {

// The elements of an array in C order.
using Values = std::vector<double>;

// The offset of each element, in C order.
std::vector<std::int64_t> offsets_of(const Dims& shape, const Dims& strides);

// Reads a view on any device.
Values values_of(const View& view);

// What lies around an array's elements.
struct Margins {
  std::int64_t guard_bytes = 256;
  std::int64_t misalignment = 0;  // in elements
};

// An array of any layout on any device. All of its storage that is not an element holds poison.
class Array : public View {
 public:
  // The elements start as poison too.
  Array(Device device, DType dtype, const Dims& shape, const Dims& strides, Margins margins = {});
  // Dense, in C order.
  Array(Device device, DType dtype, const Dims& shape, const Values& values);

  // Rounds the values to the dtype. Where strides are zero, the last one wins.
  void assign(const Values& values);
  // What was last assigned, as it was stored, read as an array of `shape` by broadcasting.
  [[nodiscard]] Values assigned(const Dims& shape) const;
  [[nodiscard]] Values assigned() const { return assigned(shape()); }
  // Undoes whatever has been written since.
  void restore() const;

  [[nodiscard]] bool unchanged() const;
  [[nodiscard]] bool only_elements_changed() const;

 private:
  Bytes host_;
  std::shared_ptr<std::byte> memory_;
  std::int64_t origin_ = 0;  // of the first element, in bytes
};

}  // namespace sumexp::test
