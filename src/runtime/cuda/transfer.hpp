#pragma once

#include "sumexp/context.hpp"

namespace sumexp::gpu {

// Copies a dense array to one of the same layout on another device, and waits for that. `stream` belongs to the source
// if that is a GPU.
void transfer(const View& from, const View& to, CUstream_st* stream);

void synchronize(Device device, CUstream_st* stream);

// Makes `consumer` wait for what `producer` has queued, and notes that it uses x.
void hand_over(const View& x, CUstream_st* producer, CUstream_st* consumer);

}  // namespace sumexp::gpu
