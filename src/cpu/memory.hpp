#pragma once

#include "core/memory.hpp"

namespace sumexp::host {

std::shared_ptr<void> allocate_bytes(std::size_t bytes, Device device, CUstream_st* stream);

}  // namespace sumexp::host
