#pragma once

#include <vector>

#include "sumexp/context.hpp"

// Making, copying and moving tensors.
namespace sumexp {

Tensor empty(const Dims& shape, DType dtype = DType::float32, Device device = cpu(), const Context& context = {});
Tensor zeros(const Dims& shape, DType dtype = DType::float32, Device device = cpu(), const Context& context = {});

// Writes `source` into `out`, broadcasting, converting and changing device as needed.
// A copy between two devices has ended when it returns.
void copy(const View& source, const View& out, const Context& context = {});

// These three always copy. `contiguous` gives C order, and the others keep x's order of dimensions.
Tensor contiguous(const View& x, const Context& context = {});
Tensor astype(const View& x, DType dtype, const Context& context = {});
Tensor to_device(const View& x, Device device, const Context& context = {});

// A view where strides can express the new shape, and a copy otherwise. One size may be -1.
Tensor reshape(const Tensor& x, const Dims& shape, const Context& context = {});

// The elements in C order, converted to T, on the host.
template <class T>
std::vector<T> to_vector(const View& x, const Context& context = {}) {
  std::vector<T> values(x.size());
  copy(x, View(values.data(), x.shape()), context);
  return values;
}

// Waits for the work queued on the context's stream.
void synchronize(Device device, const Context& context = {});

// Returns the GPU memory of dropped tensors to the driver. Waits for each device that has any.
void release_gpu_cache();

// Hands x over to work outside this library, on the context's stream. That stream waits for what `producer` has
// queued, and x's memory is not reused before the work has ended.
void share_with_stream(const View& x, CUstream_st* producer, const Context& context);

}  // namespace sumexp
