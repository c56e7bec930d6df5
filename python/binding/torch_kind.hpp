#pragma once

#include "binding/objects.hpp"

namespace sumexp::python {

// How much of PyTorch must see a call.
enum class TorchLayer : std::uint8_t {
  none,
  autograd,    // it has plain tensors, and a gradient is wanted
  dispatcher,  // it is being traced or transformed, or has a tensor subclass
};

TorchLayer torch_layer_for(const nb::tuple& arguments);

// Thrown for a tensor that is no strided array, such as a meta, sparse or batched one. A TypeError, if nothing takes
// it.
struct TensorWithoutMemory : nb::builtin_exception {
  explicit TensorWithoutMemory(const char* message) : builtin_exception(nb::exception_type::type_error, message) {}
};

}  // namespace sumexp::python
