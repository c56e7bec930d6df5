#pragma once

#include "binding/array_kind.hpp"

namespace sumexp::python {

ArrayKind& numpy_kind();

// Between DType and numpy.dtype, which CuPy uses too. bfloat16 is that of ml_dtypes.
DType from_numpy_dtype(nb::handle dtype);
nb::object to_numpy_dtype(DType dtype);

}  // namespace sumexp::python
