#pragma once

#include "binding/call.hpp"
#include "sumexp/losses.hpp"

// Reads arguments other than arrays. Errors name an object by its `role`.
namespace sumexp::python {

double to_number(Call& call, nb::handle object, const char* role);
std::int64_t to_integer(Call& call, nb::handle object, const char* role);
bool to_flag(Call& call, nb::handle object, const char* role);
// From an integer or a sequence of them.
Dims to_dims(Call& call, nb::handle object, const char* role);
int to_axis(Call& call, nb::handle object, const char* role);
Window to_window(Call& call, nb::handle object, const char* role);
DType to_dtype(nb::handle object, const char* role);
// From NumPy's name.
DType dtype_named(std::string_view name);

// In the order of Reduction.
inline constexpr std::array kReductions = {"none", "sum", "mean"};
Reduction to_reduction(nb::handle object);

}  // namespace sumexp::python
