#pragma once

#include <cstdint>
#include <stdexcept>

#include "binding/objects.hpp"

namespace sumexp::python {

// How much of PyTorch must see a call.
enum class TorchLayer : std::uint8_t {
  none,
  autograd,    // it has plain tensors, and a gradient is wanted
  dispatcher,  // it is being traced or transformed, or has a tensor subclass
};

TorchLayer torch_layer_for(const nb::tuple& arguments, nb::handle out);

// Fails as a plain call would for a freed storage or an `out` that may not be written. PyTorch's own operations, which
// the dispatcher may run in its place, would crash or write first.
void check_before_dispatch(nb::handle object, const char* name, bool is_out);

// Thrown for a tensor that is no strided array, such as a meta, sparse or batched one. PyTorch's dispatcher may still
// take the call. In Python it is a TypeError.
struct TensorWithoutMemory : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace sumexp::python
