#include "runtime/cuda/transfer.hpp"

#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/runtime.hpp"

namespace sumexp::gpu {

void transfer(const View& from, const View& to, CUstream_st* stream) {
  if (from.device().is_cuda() && to.device().is_cuda()) synchronize(to.device(), nullptr);
  const Device device = from.device().is_cuda() ? from.device() : to.device();
  const DeviceGuard guard(device);
  const std::size_t bytes = from.size() * size_of(from.dtype());
  if (from.device().type == to.device().type) {
    check(cudaMemcpyPeerAsync(to.data(), to.device().index, from.data(), device.index, bytes, stream), "copying");
  } else {
    check(cudaMemcpyAsync(to.data(), from.data(), bytes, cudaMemcpyDefault, stream), "copying");
  }
  synchronize(device, stream);
}

void synchronize(Device device, CUstream_st* stream) {
  const DeviceGuard guard(device);
  check(cudaStreamSynchronize(stream), "waiting for a stream");
}

void hand_over(const View& x, CUstream_st* producer, CUstream_st* consumer) {
  const auto is_legacy = [](CUstream_st* stream) { return stream == nullptr || stream == cudaStreamLegacy; };
  const DeviceGuard guard(x.device());
  note_use({x.data()}, consumer);
  if (producer == consumer || (is_legacy(producer) && is_legacy(consumer))) return;
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  const std::shared_ptr<CUevent_st> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, producer), "recording an event");
  check(cudaStreamWaitEvent(consumer, event), "ordering two streams");
}

}  // namespace sumexp::gpu
