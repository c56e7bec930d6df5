#pragma once

#include "runtime/cpu/threads.hpp"

namespace sumexp::python {

// PyTorch's threads spin for milliseconds after each of its operations, so work between two of them runs best on those.
// PyTorch must have been imported.
const host::ForeignPool& torch_threads();

}  // namespace sumexp::python
