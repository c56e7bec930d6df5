// Times the row operations through the C++ interface, on each device, beside a copy of their input.
// Calls are queued back to back, so a small one's time is the host's or the device's, whichever is longer.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <random>
#include <sstream>
#include <sumexp/sumexp.hpp>
#include <vector>

namespace {

using namespace sumexp;

struct Operands {
  Tensor x;
  Tensor out;
  Tensor target;
};

using Call = std::function<void(const Operands&)>;

struct Operation {
  const char* name;
  double copies;  // its bytes, as a multiple of a copy's
  Call call;
};

// Sets of operands that together do not fit a cache, unless they are small.
std::vector<Operands> make_operands(const Dims& shape, DType dtype, Device device) {
  std::mt19937 engine;
  std::normal_distribution<float> normal(0, 3);
  std::vector<float> values(shape.product());
  std::ranges::generate(values, [&] { return normal(engine); });
  const Tensor x = astype(to_device(View(values.data(), shape), device), dtype);
  std::vector<Operands> sets;
  for (auto count = std::clamp<std::int64_t>((256 << 20) / (x.size() * size_of(dtype)), 2, 32); count > 0; --count) {
    sets.push_back({contiguous(x), contiguous(x), zeros({shape[0]}, DType::int64, device)});
  }
  return sets;
}

double seconds_a_call(const Call& call, const std::vector<Operands>& sets) {
  constexpr int kRounds = 4;
  const Device device = sets[0].x.device();
  synchronize(device);
  const auto start = std::chrono::steady_clock::now();
  for (int round = 0; round < kRounds; ++round) std::ranges::for_each(sets, call);
  synchronize(device);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return elapsed.count() / static_cast<double>(kRounds * sets.size());
}

void measure(benchmark::State& state, const Operation& operation, const Dims& shape, DType dtype, Device device) {
  const std::vector<Operands> sets = make_operands(shape, dtype, device);
  seconds_a_call(operation.call, sets);
  double own = 0;
  double floor = 0;
  while (state.KeepRunning()) {
    const double seconds = seconds_a_call(operation.call, sets);
    state.SetIterationTime(seconds);
    own += seconds;
    floor += operation.copies * seconds_a_call([](const Operands& set) { copy(set.x, set.out); }, sets);
  }
  state.counters["x_copy"] = own / floor;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<Operation> operations = {
      {"softmax", 1, [](const Operands& set) { softmax(set.x, set.out); }},
      {"log_softmax", 1, [](const Operands& set) { log_softmax(set.x, set.out); }},
      {"softmax_axis0", 1, [](const Operands& set) { softmax(set.x, set.out, {.axis = 0}); }},
      {"logsumexp", 0.5, [](const Operands& set) { logsumexp(set.x); }},
      {"cross_entropy", 1,
       [](const Operands& set) { cross_entropy_with_gradient({}, set.x, set.target, {}, {set.out}); }},
  };
  std::vector<Device> devices = {cpu()};
  if (cuda_device_count() > 0) devices.push_back(cuda());
  for (const Device device : devices) {
    for (const Operation& operation : operations) {
      for (const DType dtype : {DType::float32, DType::bfloat16}) {
        for (const Dims& shape :
             {Dims{1, 10}, Dims{64, 1000}, Dims{2'000'000, 12}, Dims{2048, 16384}, Dims{512, 50257}}) {
          std::ostringstream name;
          name << device << '/' << operation.name << '/' << dtype << '/' << shape[0] << 'x' << shape[1];
          benchmark::RegisterBenchmark(name.str().c_str(), measure, operation, shape, dtype, device)
              ->UseManualTime()
              ->Iterations(5)
              ->Unit(benchmark::kMicrosecond);
        }
      }
    }
  }
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
