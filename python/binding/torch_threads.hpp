#pragma once

#include "cpu/threads.hpp"

namespace sumexp::python {

// PyTorch's threads spin for milliseconds after each of its operations, so work between two of them runs best on those.
// Null in a child of fork, where they may hang. PyTorch must have been imported.
const host::ForeignPool* torch_threads();

}  // namespace sumexp::python
