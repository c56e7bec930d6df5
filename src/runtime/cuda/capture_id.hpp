#pragma once

#include <cstdint>

#include "sumexp/context.hpp"

namespace sumexp::gpu {

// Tells one graph capture from another. It is 0 for a stream that is not being captured.
std::uint64_t capture_id(Device device, CUstream_st* stream);

}  // namespace sumexp::gpu
