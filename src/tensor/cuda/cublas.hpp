#pragma once

#include "sumexp/context.hpp"
#include "tensor/matmul_problem.hpp"

namespace sumexp::gpu {

// This thread's cuBLAS handle for the current context, set up for one call. The library is loaded at its first use, so
// that everything else works without it.
class Cublas {
 public:
  Cublas(Device device, const Context& context);

  // The operands have layouts that BLAS takes, and the result's is by rows. A batch of one dimension goes by its
  // strides, and any other by the list of addresses.
  void multiply(const MatmulProblem& problem, void* const* addresses = nullptr) const;

 private:
  void* handle_;
  Tensor workspace_;
};

}  // namespace sumexp::gpu
