#pragma once

#include <cstdint>
#include <string>

#include "sumexp/tensor.hpp"

struct CUstream_st;  // what cudaStream_t points to

namespace sumexp {

// Lets a caller supply the memory for results and scratch. On a GPU, scratch is dropped as soon as its kernels are
// queued, so the memory may be reused only in the order of the call's stream.
class Allocator {
 public:
  virtual ~Allocator() = default;
  // `strides` are dense, in some order of the dimensions.
  virtual Tensor allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) = 0;
};

// Overrides the GPU planner, for tests and parameter sweeps. Zero leaves a choice to it, and a value that the
// problem or the device cannot take is moved to one that it can.
struct PlanHints {
  enum class Strategy : std::uint8_t { automatic, block, cluster, split };

  Strategy strategy = Strategy::automatic;
  int threads = 0;        // a block
  int lanes = 0;          // threads that share a row
  int rows = 0;           // a block
  int parts = 0;          // blocks that share a row
  int blocks = 0;         // that take the tiles of a cross-entropy's gradient in turn
  bool portable = false;  // as on chips before sm_90: no bulk copies, clusters or dependent launches
  bool as_large = false;  // as if the problem filled the GPU

  bool operator==(const PlanHints&) const = default;
};

// How a call runs. A cudaStream_t converts to it.
struct Context {
  Context(CUstream_st* stream = nullptr) : stream(stream) {}

  CUstream_st* stream;
  Allocator* allocator = nullptr;      // by default, a stream-ordered pool on a GPU and the heap on the CPU
  std::string* explanation = nullptr;  // if set, the call appends its plan here and computes nothing
  PlanHints hints;
};

}  // namespace sumexp
