#pragma once

#include <cuda.h>

#include "cuda/shared_library.hpp"

// CUDA's driver interface. Unlike the runtime's, it starts a context only when asked to.
namespace sumexp::gpu {

// Throws unless the machine has a driver that is new enough for this build. The first call starts it.
const SharedLibrary& driver();

// As CUDA writes it: 12040 is 12.4.
int driver_version();

void check(CUresult status, const char* doing);

}  // namespace sumexp::gpu

#define SUMEXP_DRIVER(name) SUMEXP_FUNCTION_IN(::sumexp::gpu::driver(), name)
