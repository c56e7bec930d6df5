#pragma once

#include "binding/objects.hpp"

namespace sumexp::python {

// Whether PyTorch must see a call: it would record it for autograd, is tracing or transforming, or has a subclass in
// it.
bool needs_torch_layer(const nb::tuple& arguments);

// Thrown for a tensor that is no strided array, such as a meta, sparse or batched one. A TypeError, if nothing takes
// it.
struct TensorWithoutMemory : nb::builtin_exception {
  explicit TensorWithoutMemory(const char* message) : builtin_exception(nb::exception_type::type_error, message) {}
};

}  // namespace sumexp::python
