#include <numeric>
#include <random>

#include "support/backends.hpp"

namespace sumexp::test {
namespace {

class Tensors : public BackendTest {
 protected:
  // 0, 1, 2 and so on.
  static Array counting(const Dims& shape, DType dtype = DType::float32) {
    Values values(shape.product());
    std::iota(values.begin(), values.end(), 0);
    return array(shape, values, dtype);
  }
};
SUMEXP_TEST_ON(every_device(), Tensors);

TEST_P(Tensors, AViewKeepsItsStorageAlive) {
  std::optional<Tensor> whole = to_device(counting({2, 3, 4}), device());
  const std::weak_ptr<void> storage = whole->owner();
  std::optional<Tensor> view = reshape(*whole, {6, -1}).slice(0, {.step = -2}).transpose().select(0, -1);
  whole.reset();
  EXPECT_EQ(to_vector<int>(*view), std::vector({23, 15, 7}));
  EXPECT_FALSE(storage.expired());
  view.reset();
  EXPECT_TRUE(storage.expired());
}

TEST_P(Tensors, ReshapeCopiesOnlyWhenItMust) {
  const Tensor x = contiguous(counting({2, 3}));
  EXPECT_EQ(reshape(x.transpose(), {3, 1, 2}).data(), x.data());
  EXPECT_TRUE(holds(reshape(x.transpose(), {6}, context()), {0, 3, 1, 4, 2, 5}));
}

TEST_P(Tensors, BroadcastingMayLeaveTheLastDimensions) {
  const Tensor wide = zeros({4, 5}, DType::float32, device()).broadcast_to({2, 3, 4}, 2);
  EXPECT_EQ(wide.shape(), Dims({2, 4, 5}));
  EXPECT_TRUE(wide.broadcasted());
  EXPECT_EQ(counting({2, 3, 4}).broadcast_to({4, 5}, 2).shape(), Dims({2, 3, 4}));
  EXPECT_TRUE(fails([&] { add(wide, 1, wide); }, ErrorKind::value, "add: out of shape (2, 4, 5)"));
  EXPECT_TRUE(holds(sum_to(counting({3}).broadcast_to({2, 4, 3}), {1, 3}, context()), {0, 8, 16}));
}

TEST_P(Tensors, NumbersYieldToArrays) {
  const Array x = counting({3}, DType::int32);
  EXPECT_EQ((x + 1).dtype(), DType::int32);
  EXPECT_EQ((x * 0.5).dtype(), DType::float64);
  EXPECT_EQ((counting({3}, DType::bfloat16) * 0.5).dtype(), DType::bfloat16);
  EXPECT_TRUE(holds((10 - x.unsqueeze(1)) / (x + 1), {10, 5, 10.0 / 3, 9, 4.5, 3, 8, 4, 8.0 / 3}));
  EXPECT_TRUE(holds(greater(x, 0.5, context()), {0, 1, 1}));
}

// Sizes around those of vectors and tiles, into results between guard bytes.
TEST_P(Tensors, TransposingCopiesWriteExactlyTheirResult) {
  for (const DType dtype : {DType::uint8, DType::int16, DType::float32, DType::float64}) {
    for (const std::int64_t rows : {3, 16, 65, 136}) {
      for (const std::int64_t columns : {2, 24, 67, 256}) {
        Values values(2 * rows * columns);
        for (std::size_t i = 0; i < values.size(); ++i) values[i] = static_cast<double>(i % 251);
        const Array x = array({2, rows, columns}, values, dtype);
        EXPECT_EQ(values_of(contiguous(x.transpose(), context())), values_of(x.transpose())) << x.shape() << dtype;
      }
    }
  }
}

TEST_P(Tensors, TransposingCopiesBetweenPaddedAndMisalignedArrays) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): the same cases on every run
  const auto below = [&](int bound) { return static_cast<std::int64_t>(random() % bound); };
  for (int trial = 0; trial < 300; ++trial) {
    const DType dtype = std::array{DType::uint8, DType::int16, DType::float32, DType::float64}.at(trial % 4);
    const Dims shape{1 + below(12), 2 + below(8 << below(6)), 2 + below(8 << below(6))};
    const auto make = [&](int dense) {
      const bool is_padded = below(3) == 0;
      Dims strides{0, 1, 1};
      strides[3 - dense] = shape[dense] + (is_padded ? below(9) : 0);
      strides[0] = strides[3 - dense] * shape[3 - dense] + (is_padded ? below(9) : 0);
      if (below(10) == 0) strides[3 - dense] *= -1;
      return Array(device(), dtype, shape, strides, {.misalignment = below(2) * below(16)});
    };
    Array x = make(1);
    Values values(x.size());
    for (double& value : values) value = static_cast<double>(below(251));
    x.assign(values);
    const Array out = make(2);
    copy(x, out, context());
    ASSERT_TRUE(values_of(out) == values && out.only_elements_changed())
        << dtype << shape << x.strides() << out.strides();
  }
}

TEST_P(Tensors, MatmulBackwardSumsOverBroadcastBatches) {
  const Array a = counting({2, 1, 2});
  const Array b = counting({2, 3});
  EXPECT_TRUE(holds(matmul(a, b, context()), {3, 4, 5, 9, 14, 19}));
  const MatmulGradients gradients = matmul_backward(counting({2, 1, 3}), a, b, {}, context());
  EXPECT_TRUE(holds(gradients.a.value(), {5, 14, 14, 50}));
  EXPECT_TRUE(holds(gradients.b.value(), {6, 8, 10, 9, 13, 17}));
  EXPECT_FALSE(matmul_backward(counting({2, 1, 3}), a, b, {.b = false}).b);
  EXPECT_TRUE(fails([&] { matmul(b, b); }, ErrorKind::value, "matmul: a of shape (2, 3) and b of shape (2, 3)"));
}

TEST_P(Tensors, ALinearHeadMatchesItsWholeLogits) {
  const Tensor hidden = counting({5, 3}, DType::float64) / 10;
  const Tensor weight = 1 / (counting({70, 3}, DType::float64) + 1);
  const Array target = array({5}, {0, 69, -100, 3, 64}, DType::int64);
  const LossAndGradient whole = cross_entropy_with_gradient({}, matmul(hidden, weight.transpose()), target);
  const Array two = array({}, {2}, DType::float64);
  const MatmulGradients expected = matmul_backward(whole.gradient * two, hidden, weight.transpose());

  const LinearHead head{.hidden = hidden, .weight = weight, .workspace_bytes = 2500};
  const HeadWanted wanted{.hidden = true, .weight = true};
  const LinearLoss forward = linear_cross_entropy(head, target, {}, wanted, context());
  EXPECT_TRUE(holds(forward.loss, values_of(whole.loss), 1e-12));
  for (const HeadSaved& saved : {forward.saved, HeadSaved{}}) {
    const HeadGradients found = linear_cross_entropy_backward(two, head, target, {}, wanted, saved, context());
    EXPECT_TRUE(holds(found.hidden.value(), values_of(expected.a.value()), 1e-9));
    EXPECT_TRUE(holds(found.weight.value(), values_of(expected.b.value().transpose()), 1e-9));
  }
}

}  // namespace
}  // namespace sumexp::test
