// The lifetime of GPU memory across streams and graphs.
#if SUMEXP_HAS_CUDA
#include <cuda_runtime_api.h>

#include "support/backends.hpp"

namespace sumexp::test {
namespace {

constexpr std::int64_t kCount = 1 << 24;

std::shared_ptr<CUstream_st> new_stream() {
  cudaStream_t stream = nullptr;
  EXPECT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  return {stream, cudaStreamDestroy};
}

Tensor filled(double value, const Context& context) {
  Tensor x = zeros({kCount}, DType::float32, cuda(), context);
  add(x, value, x, context);
  return x;
}

std::size_t free_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  EXPECT_EQ(cudaMemGetInfo(&free, &total), cudaSuccess);
  return free;
}

using GpuPool = BackendTest;
SUMEXP_TEST_ON(std::vector<Backend>({{"cuda", cuda()}}), GpuPool);

TEST_P(GpuPool, TensorsOutliveTheirStreamsAndAreStillReclaimed) {
  const std::size_t before = free_bytes();
  for (int i = 1; i <= 200; ++i) {
    const Tensor x = filled(i, new_stream().get());
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    if (i % 50 == 0) {
      EXPECT_TRUE(holds(x.select(0, -1), {1.0 * i}));
    }
  }
  EXPECT_GT(free_bytes() + (3ULL << 30), before);  // of the 13 GB that were dropped
  const std::size_t cached = free_bytes();
  release_gpu_cache();
  EXPECT_GT(free_bytes(), cached);
}

TEST_P(GpuPool, MemoryInUseOnAnotherStreamIsNotReused) {
  const auto home = new_stream();
  const auto other = new_stream();
  std::optional<Tensor> x = filled(1, home.get());
  synchronize(cuda(), home.get());
  const Tensor total = filled(0, other.get());
  for (int i = 0; i < 100; ++i) add(total, *x, total, other.get());
  x.reset();
  filled(7, home.get());
  EXPECT_TRUE(holds(total.select(0, -1), {100}));
}

TEST_P(GpuPool, AGraphKeepsItsMemoryFromLaunchToLaunch) {
  const auto stream = new_stream();
  const Tensor x = filled(1, stream.get());
  const Tensor matrix = reshape(x.slice(0, {0, 256 * 256}), {256, 256});
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal), cudaSuccess);
  const Tensor result = matmul(add(matrix, 1, stream.get()), matrix, stream.get());
  ASSERT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
  cudaGraphExec_t runnable = nullptr;
  ASSERT_EQ(cudaGraphInstantiate(&runnable, graph), cudaSuccess);
  ASSERT_EQ(cudaGraphDestroy(graph), cudaSuccess);
  for (const double value : {2, 3}) {
    add(x, 1, x, stream.get());
    release_gpu_cache();
    ASSERT_EQ(cudaGraphLaunch(runnable, stream.get()), cudaSuccess);
    EXPECT_TRUE(holds(result.select(0, 5).select(0, 9), {256 * (value + 1) * value}));
  }
  ASSERT_EQ(cudaGraphExecDestroy(runnable), cudaSuccess);
  release_gpu_cache();
  EXPECT_TRUE(holds(result.select(0, 0).select(0, 0), {256 * 12}));
}

}  // namespace
}  // namespace sumexp::test
#endif
