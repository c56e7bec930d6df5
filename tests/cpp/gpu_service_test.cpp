// What a long-running GPU program relies on: streams, graphs, recovery and steady memory.
#include <gtest/gtest.h>

#if SUMEXP_HAS_CUDA
#include <cuda_runtime_api.h>
#include <malloc.h>

#include <cmath>
#include <cstdlib>
#include <random>
#include <thread>

#include "support/backends.hpp"

namespace sumexp::test {
namespace {

Values random_values(std::int64_t count, int seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<> normal(0, 3);
  Values values(count);
  for (double& value : values) value = normal(engine);
  return values;
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::shared_ptr<CUstream_st> new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

// One shape for each strategy: many short rows, a block a row, a cluster, and a small and a large split.
const std::array kShapes = {Dims{5000, 10}, Dims{300, 2049}, Dims{40, 100003}, Dims{1, 900001}, Dims{3, 1500001}};

struct Problem {
  explicit Problem(const Dims& shape, int seed = 0)
      : x(cuda(), DType::float32, shape, random_values(shape.product(), seed)),
        y(cuda(), DType::float32, shape, View::c_strides(shape)) {}

  // What the CPU makes of x.
  [[nodiscard]] Values expected() const {
    return values_of(softmax(Array(cpu(), DType::float32, x.shape(), x.assigned())));
  }

  Array x;
  Array y;
};

class GpuService : public BackendTest {};
SUMEXP_TEST_ON(std::vector<Backend>({{"cuda", cuda()}, {"cuda_portable", cuda(), {.portable = true}}}), GpuService);

Context on(const std::shared_ptr<CUstream_st>& stream) {
  Context context(stream.get());
  context.hints = GpuService::GetParam().hints;
  return context;
}

bool captures_and_replays() {
  const auto stream = new_stream();
  std::vector<Problem> problems(kShapes.begin(), kShapes.end());
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t replay = nullptr;
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal));
  for (const Problem& problem : problems) softmax(problem.x, problem.y, {}, on(stream));
  check(cudaStreamEndCapture(stream.get(), &graph));
  check(cudaGraphInstantiate(&replay, graph));
  bool is_right = true;
  for (const int seed : {1, 2}) {
    for (Problem& problem : problems) problem.x.assign(random_values(problem.x.size(), seed));
    check(cudaDeviceSynchronize());
    check(cudaGraphLaunch(replay, stream.get()));
    check(cudaStreamSynchronize(stream.get()));
    for (const Problem& problem : problems) is_right = is_right && holds(problem.y, problem.expected(), 1e-5);
  }
  return is_right;
}

TEST_P(GpuService, GraphCaptureWorksAsAProcesssFirstCall) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // starts a new process
  EXPECT_EXIT(std::_Exit(captures_and_replays() ? 0 : 1), testing::ExitedWithCode(0), "");
}

TEST_P(GpuService, EightThreadsRunOnEightStreams) {
  std::vector<Problem> problems;
  problems.reserve(8);
  for (int i = 0; i < 8; ++i) problems.emplace_back(kShapes.at(i % kShapes.size()), i);
  check(cudaDeviceSynchronize());
  {
    std::vector<std::jthread> threads;
    threads.reserve(problems.size());
    for (const Problem& problem : problems) {
      threads.emplace_back([&problem] {
        const auto stream = new_stream();
        // Each call reads what the one before it wrote, so a launch that started too early would show.
        for (int i = 0; i < 50; ++i) softmax(log_softmax(problem.x, {}, on(stream)), problem.y, {}, on(stream));
        check(cudaStreamSynchronize(stream.get()));
      });
    }
  }
  for (const Problem& problem : problems) EXPECT_TRUE(holds(problem.y, problem.expected(), 2e-5));
}

TEST_P(GpuService, WorksAfterRunningOutOfMemory) {
  const Problem problem(kShapes.back());
  try {
    softmax(problem.x.restrided({std::int64_t{1} << 20, problem.x.size()}, {0, 1}));
    FAIL() << "12 TB were allocated";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::memory);
    EXPECT_TRUE(std::string(error.what()).starts_with("softmax: ")) << error.what();
  }
  EXPECT_TRUE(holds(softmax(problem.x), problem.expected(), 1e-5));
}

TEST_P(GpuService, MemoryStaysLevelOverManyCalls) {
  const auto stream = new_stream();
  const Problem problem({2, 100000});
  Context context = on(stream);
  context.hints.strategy = PlanHints::Strategy::split;
  const auto heap_and_pool_after = [&](int calls) {
    std::vector<void*> results;
    for (int i = 0; i < calls; ++i) {
      void* const result = softmax(problem.x, {}, context).data();
      if (std::ranges::find(results, result) == results.end()) results.push_back(result);
    }
    check(cudaStreamSynchronize(stream.get()));
    return std::pair(mallinfo2().uordblks, results.size());
  };
  const auto [heap_before, few_results] = heap_and_pool_after(5000);
  const auto [heap_after, many_results] =
      heap_and_pool_after(static_cast<int>(100000 * setting("SUMEXP_TEST_SCALE", 1)));
  EXPECT_LE(heap_after, heap_before + (256 << 10));
  // Results and scratch share a pool, so a leak of either would move the results on.
  EXPECT_LE(many_results, few_results + 2);
}

TEST_P(GpuService, GivesTheSameBitsOnEveryRun) {
  for (const Dims& shape : kShapes) {
    const Problem problem(shape);
    const Array targets(cuda(), DType::int64, {shape[0]}, Values(shape[0], 3));
    const auto bits = [&] {
      const LossAndGradient result = cross_entropy_with_gradient({}, problem.x, targets, {}, {problem.y}, on(nullptr));
      return std::pair(download(result.loss.data(), cuda(), 4),
                       download(problem.y.data(), cuda(), problem.y.size() * 4));
    };
    const auto first = bits();
    for (int run = 0; run < 100; ++run) ASSERT_TRUE(bits() == first) << shape << ", run " << run;
  }
}

}  // namespace
}  // namespace sumexp::test
#endif
