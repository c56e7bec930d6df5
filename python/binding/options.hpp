#pragma once

#include "binding/call.hpp"
#include "sumexp/losses.hpp"

// Reads arguments other than arrays. Errors call an object `name`.
namespace sumexp::python {

double to_number(Call& call, nb::handle object, const char* name);
std::int64_t to_integer(Call& call, nb::handle object, const char* name);
bool to_flag(Call& call, nb::handle object, const char* name);
// From an integer or a sequence of them.
Dims to_dims(Call& call, nb::handle object, const char* name);
int to_axis(Call& call, nb::handle object, const char* name);
Window to_window(Call& call, nb::handle object, const char* name);
DType to_dtype(nb::handle object, const char* name);
// From NumPy's name.
DType dtype_named(std::string_view name);

// In the order of Reduction.
inline constexpr std::array kReductions = {"none", "sum", "mean"};
Reduction to_reduction(nb::handle object);

}  // namespace sumexp::python
