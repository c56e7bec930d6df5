// Sizes past 32-bit indices and float32 counters. They take up to 14 GB, so they run only with SUMEXP_TEST_BIG=1.
#include <cmath>

#include "support/backends.hpp"

namespace sumexp::test {
namespace {

// Zeros with a few other values, read back a few at a time.
class Sparse : public Tensor {
 public:
  Sparse(Device device, DType dtype, const Dims& shape)
      : Sparse(allocate_on(device, shape.product() * size_of(dtype)), device, dtype, shape) {}

  void set(std::int64_t offset, double value) const {
    visit(dtype(), [&]<class T>(T) {
      const auto stored = static_cast<T>(value);
      upload(restrided({}, {}, offset).data(), device(), &stored, sizeof(T));
    });
  }

 private:
  Sparse(const std::shared_ptr<std::byte>& memory, Device device, DType dtype, const Dims& shape)
      : Tensor(View(memory.get(), dtype, shape, c_strides(shape), device), memory) {
    fill_bytes(data(), device, std::byte{0}, size() * size_of(dtype));
  }
};

// Of a dense array.
View last(const View& view, std::int64_t count) { return view.restrided({count}, {1}, view.size() - count); }

class Big : public BackendTest {
 protected:
  void SetUp() override {
    if (setting("SUMEXP_TEST_BIG", 0) == 0) GTEST_SKIP() << "needs SUMEXP_TEST_BIG=1";
    BackendTest::SetUp();
  }

  // The last row is zeros but for its last place, which takes about half of the probability.
  static void check_every_operation(const Dims& shape, int axis) {
    constexpr double kHalfError = 0x1p-7;
    const std::int64_t width = shape[axis];
    const Sparse x(device(), DType::bfloat16, shape);
    const double peak = std::round(std::log(width));
    x.set(x.size() - 1, peak);
    const double log_total = std::log(static_cast<double>(width - 1) + std::exp(peak));
    const double p = std::exp(peak - log_total);
    const SoftmaxOptions options{.axis = axis};

    EXPECT_TRUE(holds(last(softmax(x, options), 1), {p}, kHalfError));
    EXPECT_TRUE(holds(last(log_softmax(x, options), 1), {peak - log_total}, kHalfError));
    EXPECT_TRUE(holds(last(logsumexp(x, options), 1), {log_total}, kHalfError));
    EXPECT_TRUE(holds(last(softmax_backward(x, x, options), 1), {peak * (peak - peak * peak)}, kHalfError));
    EXPECT_TRUE(holds(last(log_softmax_backward(x, x, options), 1), {peak - std::exp(peak) * peak}, kHalfError));
    EXPECT_TRUE(holds(last(topk_softmax(x, {.k = 1}, options).indices, 1), {static_cast<double>(width - 1)}, 0));
    const View uniform = x.restrided(shape, Dims::filled(shape.size(), 0));
    EXPECT_TRUE(
        holds(last(kl_divergence(x, uniform, {.axis = axis}), 1), {p * peak - log_total + std::log(width)}, 1e-4));

    Dims rows = shape;
    rows.erase(axis);
    const Sparse target(device(), DType::int64, rows);
    target.set(target.size() - 1, static_cast<double>(width - 1));
    const TokenLogprobs logprobs = token_logprobs(x, target, {.axis = axis, .return_entropy = true});
    EXPECT_TRUE(holds(last(logprobs.logp, 1), {peak - log_total}, 1e-5));
    EXPECT_TRUE(holds(last(logprobs.entropy.value(), 1), {log_total - p * peak}, 1e-5));
    const auto [loss, gradient, divisor] =
        cross_entropy_with_gradient({}, x, target, {.axis = axis, .reduction = Reduction::none}, {.out = x});
    EXPECT_TRUE(holds(last(loss, 1), {log_total - peak}, 1e-5));
    EXPECT_TRUE(holds(last(gradient, 1), {p - 1}, kHalfError));
  }
};
SUMEXP_TEST_ON(every_device(), Big);

TEST_P(Big, OneRowOfMoreThan2To31) { check_every_operation({1, (1LL << 31) + 5}, 1); }
TEST_P(Big, WideRowsOfMoreThan2To31InAll) { check_every_operation({42'800, 50'257}, 1); }
TEST_P(Big, ShortRowsOfMoreThan2To31InAll) { check_every_operation({(1LL << 25) + 3, 64}, 1); }
TEST_P(Big, ColumnsOfMoreThan2To31InAll) { check_every_operation({1025, (1LL << 21) + 8}, 0); }

TEST_P(Big, ASmallViewThatReachesPast2To32) {
  constexpr std::int64_t kFar = (1LL << 32) + 64;
  const Sparse storage(device(), DType::float16, {kFar + 2});
  storage.set(kFar + 1, 1);
  const double low = 1 / (1 + std::exp(1));
  const View x = storage.restrided({2, 2}, {kFar, 1});
  EXPECT_TRUE(holds(softmax(x), {0.5, 0.5, low, 1 - low}, 1e-3));
  Context apart;  // so that the far row starts a block of its own
  apart.hints = {.lanes = 2, .rows = 1};
  EXPECT_TRUE(holds(softmax(x, {}, apart), {0.5, 0.5, low, 1 - low}, 1e-3));
  EXPECT_TRUE(holds(softmax(x, {.axis = 0}), {0.5, low, 0.5, 1 - low}, 1e-3));
  EXPECT_TRUE(holds(logsumexp(x, {.axis = 0}), {std::log(2), -std::log(low)}, 1e-3));
  EXPECT_TRUE(holds(topk_softmax(x, {.k = 1}, {.axis = 0}).indices, {0, 1}));
  EXPECT_TRUE(holds(token_logprobs(x, array({2}, {1, 1}, DType::int32)).logp, {std::log(0.5), std::log(1 - low)}));
  EXPECT_TRUE(holds(softmax(array({2, 2}, {1, 1, 1, 1}), {.mask = x}), {0, 0, 0, 1}));
  softmax(x, x, {.axis = 0});
  EXPECT_TRUE(holds(last(storage, 2), {0.5, 1 - low}, 1e-3));
}

TEST_P(Big, ASumDoesNotStallAt2To24) {
  const Tensor y = log_softmax(Sparse(device(), DType::float32, {1 << 25, 2}), {.axis = 0});
  EXPECT_TRUE(holds(y, Values(y.size(), -17.32868)));
}

}  // namespace
}  // namespace sumexp::test
