#pragma once

#include <string_view>

#include "sumexp/view.hpp"

// Checks that many operations share. Each throws an Error that calls the operand `name`.
namespace sumexp {

void check_device(const View& view, Device device, std::string_view name);
void check_floating(const View& view, std::string_view name);
void check_same_shape(const View& view, const Dims& shape, std::string_view name);

// `out` can hold the result: it has the shape, dtype and device, is writable, and does not overlap itself.
void check_out(const View& out, const Dims& shape, DType dtype, Device device);

// `out` shares no memory with `input`, or, if `in_place` allows it, is exactly `input`.
void check_apart(const View& out, const View& input, std::string_view name, bool in_place);

}  // namespace sumexp
