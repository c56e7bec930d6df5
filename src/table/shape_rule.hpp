#pragma once

#include <array>
#include <cstdint>

#include "sumexp/softmax.hpp"

// A rule points at the numbers in a call's arguments that give a result's layout. A front end with symbolic sizes
// follows the pointers to its symbols.
namespace sumexp::table {

struct Dimension {
  const std::int64_t* size;    // a size of an array, or an integer argument; null for `fixed_size`
  const std::int64_t* stride;  // the result is dense, in the order of these; null where C order decides
  std::int64_t fixed_size;
};

class ShapeRule {
 public:
  ShapeRule() : ShapeRule(DType::float32, cpu()) {}
  ShapeRule(DType dtype, Device device) : dtype(dtype), device(device) {}

  // Appends one of an array's dimensions, with its place in memory unless `in_c_order`.
  ShapeRule& add(const View& array, int dimension, bool in_c_order = false);
  ShapeRule& add(const Dimension& dimension);
  // Appends the dimensions that two arrays broadcast to, less the last `ignored` of each. A null one is a number.
  ShapeRule& add_broadcast(const View* a, const View* b, int ignored = 0);

  [[nodiscard]] Dims shape() const;
  // The strides whose order the result takes.
  [[nodiscard]] Dims model_strides() const;
  [[nodiscard]] Tensor allocate(const Context& context) const;

  DType dtype;
  Device device;
  bool in_place = false;  // the result may be written over an input of its own layout
  int rank = 0;
  std::array<Dimension, kMaxRank> dimensions;
};

// x's shape and order of dimensions. It may be written in place.
ShapeRule like(const View& x, DType dtype);
ShapeRule c_ordered(const View& x, DType dtype);
// One value for each row of x, in its order of dimensions.
ShapeRule rows_of(const View& x, const Axes& axes, DType dtype, bool keepdims = false);

}  // namespace sumexp::table
