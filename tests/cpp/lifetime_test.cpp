// Whatever is made from a temporary Tensor keeps its memory alive.
#include <functional>

#include "support/backends.hpp"

namespace sumexp::test {
namespace {

class Lifetime : public testing::Test {
 protected:
  // {{1, 2}, {3, 4}}, in memory that `is_alive` watches.
  Tensor watched() {
    const Tensor tensor = contiguous(View(values_.data(), {2, 2}));
    memory_ = tensor.owner();
    return tensor;
  }
  [[nodiscard]] bool is_alive() const { return !memory_.expired(); }

  template <class Holder>
  void expect_kept_by(const std::function<Holder()>& make) {
    {
      const Holder holder = make();
      EXPECT_TRUE(is_alive());
    }
    EXPECT_FALSE(is_alive());
  }

 private:
  std::array<float, 4> values_{1, 2, 3, 4};
  std::weak_ptr<void> memory_;
};

TEST_F(Lifetime, AViewAndItsViewsKeepATemporary) {
  const auto view = [&]() -> View { return watched(); };
  expect_kept_by<View>(view);
  expect_kept_by<View>([&] { return view().transpose().permute({1, 0}).unsqueeze(0); });
  expect_kept_by<View>([&] { return view().slice(0, {1}).select(0, 0).broadcast_to({3, 2}); });
  expect_kept_by<View>([&] { return view().restrided({2}, {1}, 1); });
  expect_kept_by<View>([&] { return watched().try_reshape({4}).value(); });
}

TEST_F(Lifetime, OptionsKeepATemporary) {
  expect_kept_by<SoftmaxOptions>([&] { return SoftmaxOptions{.temperature = watched()}; });
  expect_kept_by<SoftmaxOptions>([&] { return SoftmaxOptions{.mask = watched()}; });
  expect_kept_by<LossOptions>([&] { return LossOptions{.normalizer = watched()}; });
  expect_kept_by<Saved>([&] { return Saved(watched()); });
  expect_kept_by<Operand>([&] { return Operand(watched()); });
  expect_kept_by<Destination>([&] { return Destination{watched()}; });
  expect_kept_by<LinearHead>([&] { return LinearHead{.hidden = zeros({1}), .weight = watched()}; });
}

TEST_F(Lifetime, AnAssignedBiasIsRead) {
  SoftmaxOptions options;
  options.bias = watched();
  ASSERT_TRUE(is_alive());
  const View y = softmax(zeros({2, 2}), options);
  EXPECT_EQ(to_vector<float>(y), to_vector<float>(softmax(watched())));
}

TEST_F(Lifetime, AGradientKeepsItsDestination) {
  expect_kept_by<Tensor>([&] {
    return cross_entropy_with_gradient({}, zeros({2, 2}), zeros({2}, DType::int64), {}, {watched()}).gradient;
  });
}

TEST_F(Lifetime, ASecondOwnerDoesNotReplaceTheFirst) {
  expect_kept_by<Tensor>([&] { return Tensor(watched(), nullptr); });
  expect_kept_by<Tensor>([&] { return Tensor(watched(), std::make_shared<int>()); });
  expect_kept_by<Tensor>([&] { return Tensor(zeros({1}), watched().owner()); });
}

template <class T>
constexpr bool kPointsIntoTemporary = requires { *std::declval<T>().array(); };

TEST_F(Lifetime, ATemporaryGivesNoReferenceToItself) {
  static_assert(std::is_same_v<decltype(watched().shape()), Dims>);
  static_assert(std::is_same_v<decltype(watched().strides()[0]), std::int64_t>);
  static_assert(!std::is_reference_v<decltype(watched().owner())>);
  static_assert(kPointsIntoTemporary<Numbers&> && !kPointsIntoTemporary<Numbers> && !kPointsIntoTemporary<Operand>);
  std::vector<std::int64_t> strides;
  for (const std::int64_t stride : watched().strides()) strides.push_back(stride);
  EXPECT_EQ(strides, std::vector<std::int64_t>({2, 1}));
}

}  // namespace
}  // namespace sumexp::test
