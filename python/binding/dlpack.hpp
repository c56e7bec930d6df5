#pragma once

#include <dlpack/dlpack.h>

#include "binding/array_kind.hpp"

// DLPack's structures and capsules. Ordering against streams is left to the caller.
namespace sumexp::python {

// Throws for a dtype or device that sumexp does not have.
View from_dlpack(const DLTensor& tensor, bool writable = true);
// Takes over what a `__dlpack__` call returned.
Tensor from_capsule(nb::handle capsule);

DLDevice to_dlpack(Device device);
DLManagedTensorVersioned* to_dlpack(const Tensor& tensor);
// What `__dlpack__` returns. Consumers that pass no `max_version` need it without a version.
nb::object to_capsule(const Tensor& tensor, bool versioned);

}  // namespace sumexp::python
