#pragma once

#include "cuda/driver.hpp"
#include "cuda/runtime.hpp"

namespace sumexp::gpu {

// A kernel's attributes in all of a device's contexts. The runtime's functions reach only the current one, which need
// not be that of a call's stream.
class KernelAttributes {
 public:
  KernelAttributes(const void* kernel, int device) : device_(device) {
    check(cudaGetKernel(&kernel_, kernel), "loading a kernel");
  }

  // For the driver's functions that take their context from a stream.
  [[nodiscard]] CUfunction function() const { return reinterpret_cast<CUfunction>(kernel_); }

  [[nodiscard]] bool has_sm90_features() const { return get(CU_FUNC_ATTRIBUTE_PTX_VERSION) >= 90; }

  // Allows it all of a block's shared memory, and clusters of 16.
  void raise_limits(int shared_bytes_per_block) const {
    set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        shared_bytes_per_block - get(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES));
    if (has_sm90_features()) set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  }

 private:
  [[nodiscard]] int get(CUfunction_attribute attribute) const {
    int value = 0;
    check(SUMEXP_DRIVER(cuKernelGetAttribute)(&value, attribute, kernel_, device_), "loading a kernel");
    return value;
  }

  void set(CUfunction_attribute attribute, int value) const {
    check(SUMEXP_DRIVER(cuKernelSetAttribute)(attribute, value, kernel_, device_), "raising a kernel's limits");
  }

  CUkernel kernel_ = nullptr;
  int device_;
};

}  // namespace sumexp::gpu
