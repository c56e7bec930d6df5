// Bad input to a row operation gives an error that names the operation and the cause, before anything is written.
#include "support/backends.hpp"
#include "support/reference.hpp"

namespace sumexp::test {
namespace {

using enum ErrorKind;

class BadInput : public BackendTest {
 protected:
  static Array ones(const Dims& shape, DType dtype = DType::float32) {
    return array(shape, Values(shape.product(), 1), dtype);
  }

  // Of softmax on (4, 6).
  static testing::AssertionResult refuses(const SoftmaxOptions& options, ErrorKind kind, const std::string& cause) {
    const Array out = ones({4, 6});
    auto result = fails([&] { softmax(ones({4, 6}), out, options); }, kind, "softmax: " + cause);
    return out.unchanged() ? result : testing::AssertionFailure() << "out was written";
  }

  static testing::AssertionResult refuses_loss(const LossOptions& options, const std::string& cause) {
    return fails([&] { cross_entropy(ones({4, 6}), ones({4}, DType::int64), options); }, value,
                 "cross_entropy: " + cause);
  }
};
SUMEXP_TEST_ON(every_device(), BadInput);

TEST_P(BadInput, Axes) {
  EXPECT_TRUE(refuses({.axis = 2}, ErrorKind::index, "axis 2 is out of range for 2 dimensions"));
  EXPECT_TRUE(refuses({.axis = -3}, ErrorKind::index, "axis -3 is out of range"));
  EXPECT_TRUE(refuses({.axis = {1, -1}}, value, "axis -1 is repeated"));
  EXPECT_TRUE(refuses({.axis = 0, .causal = true}, value, "causal needs the last axis"));
  EXPECT_TRUE(refuses({.axis = Axes::all(), .lengths = 1.0}, value, "lengths needs exactly one axis"));
}

TEST_P(BadInput, ShapesThatDoNotBroadcast) {
  EXPECT_TRUE(refuses({.mask = ones({4, 5})}, value, "mask of shape (4, 5) does not broadcast to (4, 6)"));
  EXPECT_TRUE(refuses({.bias = ones({2, 4, 6})}, value, "bias of shape (2, 4, 6) does not broadcast"));
  EXPECT_TRUE(refuses({.lengths = ones({6}, DType::int32)}, value, "lengths of shape (6,) does not broadcast to (4,)"));
  EXPECT_TRUE(refuses({.temperature = ones({4, 1})}, value, "temperature of shape (4, 1) must be a scalar"));
  EXPECT_TRUE(fails([] { softmax_backward(ones({3}), ones({4})); }, value, "softmax_backward: grad has shape (3,)"));
  EXPECT_TRUE(fails([] { kl_divergence(ones({3}), ones({4})); }, value, "kl_divergence: q_logits has shape (4,)"));
  EXPECT_TRUE(fails([] { token_logprobs(ones({4, 6}), ones({6}, DType::int64)); }, value,
                    "token_logprobs: target has shape (6,), expected (4,)"));
}

TEST_P(BadInput, OperandsOnDifferentDevices) {
  float bias = 0;
  const Device other = device().is_cuda() ? cpu() : cuda();
  EXPECT_TRUE(refuses({.bias = View(&bias, {1}, other)}, value, "bias is on "));
}

TEST_P(BadInput, KOutsideTheRow) {
  EXPECT_TRUE(fails([] { topk_softmax(ones({4, 6}), {.k = 7}); }, value, "topk_softmax: k = 7 is out of range"));
  EXPECT_TRUE(fails([] { topk_softmax(ones({4, 6}), {.k = -1}); }, value, "topk_softmax: k = -1 is out of range"));
}

TEST_P(BadInput, Dtypes) {
  EXPECT_TRUE(fails([] { softmax(ones({4}, DType::int32)); }, type, "softmax: scores of dtype int32 need"));
  EXPECT_TRUE(refuses({.dtype = DType::int32}, type, "dtype must be floating point, not int32"));
  EXPECT_TRUE(refuses({.lengths = ones({4})}, type, "lengths must be integers, not float32"));
  EXPECT_TRUE(refuses({.bias = ones({6}, DType::boolean)}, type, "bias is bool"));
  EXPECT_TRUE(fails([] { token_logprobs(ones({4, 6}), ones({4})); }, type, "token_logprobs: target must be integers"));
}

TEST_P(BadInput, TemperatureAndSoftcap) {
  for (const double bad : {0.0, -1.0, kInf, kNan}) {
    EXPECT_TRUE(refuses({.temperature = bad}, value, "temperature must be finite and positive"));
    EXPECT_TRUE(refuses({.softcap = bad}, value, "softcap must be finite and positive"));
  }
  EXPECT_TRUE(fails([] { softmax_backward(ones({4}), ones({4}), {.softcap = 1}); }, value,
                    "softmax_backward: x is needed with softcap"));
}

TEST_P(BadInput, Out) {
  const Array storage = ones({25});
  const View x = storage.restrided({4, 6}, {6, 1});
  const Array other = ones({4, 6});
  const auto refuses_out = [&](const View& out, ErrorKind kind, const std::string& cause) {
    return fails([&] { log_softmax(x, out); }, kind, "log_softmax: out " + cause);
  };
  EXPECT_TRUE(refuses_out(ones({6, 4}), value, "has shape (6, 4), expected (4, 6)"));
  EXPECT_TRUE(refuses_out(ones({4, 6}, DType::float64), type, "has dtype float64, expected float32"));
  EXPECT_TRUE(refuses_out(View(static_cast<const float*>(other.data()), {4, 6}, device()), value, "is read-only"));
  EXPECT_TRUE(
      refuses_out(other.restrided({4, 6}, {3, 1}), value, "of shape (4, 6) and strides (3, 1) overlaps itself"));
  EXPECT_TRUE(refuses_out(storage.restrided({4, 6}, {6, 1}, 1), value, "partly overlaps x"));
  EXPECT_TRUE(refuses_out(storage.restrided({4, 6}, {1, 4}), value, "partly overlaps x"));
  EXPECT_TRUE(storage.unchanged() && other.unchanged());
}

TEST_P(BadInput, LossOptions) {
  EXPECT_TRUE(refuses_loss({.class_weight = ones({5})}, "class_weight has shape (5,), expected (6,)"));
  EXPECT_TRUE(refuses_loss({.label_smoothing = 1.5}, "label_smoothing must be from 0 to 1"));
  EXPECT_TRUE(refuses_loss({.z_loss = -1}, "z_loss must be finite and not negative"));
  EXPECT_TRUE(refuses_loss({.normalizer = ones({2})}, "normalizer must be a scalar"));
  EXPECT_TRUE(refuses_loss({.reduction = Reduction::sum, .normalizer = 2.0}, "normalizer needs the mean"));
  EXPECT_TRUE(refuses_loss({.shard = Shard{5, 10}}, "a shard of 6 classes from 5 does not lie within 10"));
  EXPECT_TRUE(refuses_loss({.shard = Shard{0, 10}}, "a shard needs the states"));
}

TEST_P(BadInput, Views) {
  const Array x = ones({2});
  EXPECT_TRUE(fails([] { Dims::filled(kMaxRank + 1, 1); }, value, "17 dimensions are more than the limit of 16"));
  EXPECT_TRUE(fails([&] { return x.restrided({1LL << 40, 1LL << 40}, {0, 0}); }, value, "the sizes of shape"));
  EXPECT_TRUE(fails([&] { return x.restrided({-1}, {1}); }, value, "shape (-1,) has a negative size"));
}

TEST_P(BadInput, TheLibraryWorksAfterAFailedAllocation) {
  const Array x = ones({2});
  EXPECT_TRUE(fails([&] { softmax(x.restrided({1LL << 50, 2}, {0, 1})); }, memory, "softmax: "));
  EXPECT_TRUE(holds(softmax(x), {0.5, 0.5}));
}

}  // namespace
}  // namespace sumexp::test
