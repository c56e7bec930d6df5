// The documented edge cases of the softmax family, on every back end and plan.
#include "support/backends.hpp"
#include "support/reference.hpp"

namespace sumexp::test {
namespace {

using SoftmaxEdge = BackendTest;
SUMEXP_TEST_ON(every_plan(), SoftmaxEdge);

const double kLogHalf = std::log(0.5);

TEST_P(SoftmaxEdge, LogSoftmaxKeepsItsAccuracyNearZero) {
  EXPECT_TRUE(holds(log_softmax(array({2}, {20, 0}), {}, context()), {-2.06115362e-9, -20}));
}

TEST_P(SoftmaxEdge, ThePeakIsSubtractedBeforeAnyScaling) {
  EXPECT_TRUE(holds(softmax(array({2}, {1e10, 0}), {}, context()), {1, 0}, 0));
  EXPECT_TRUE(holds(softmax(array({2}, {1e10, 0}), {.temperature = 0.7}, context()), {1, 0}, 0));
  EXPECT_TRUE(holds(softmax(array({2}, {3e38, -3e38}), {.temperature = 0.5}, context()), {1, 0}, 0));
  EXPECT_TRUE(holds(softmin(array({2}, {3e38, -3e38}), {.temperature = 0.5}, context()), {0, 1}, 0));
  EXPECT_TRUE(holds(log_softmax(array({2}, {3e38, -3e38}), {.temperature = 4.0}, context()), {0, -1.5e38}));
}

TEST_P(SoftmaxEdge, HalvesAccumulateInFloat32) {
  const Array zeros = array({70'000}, Values(70'000, 0), DType::float16);
  EXPECT_TRUE(holds(log_softmax(zeros, {}, context()), Values(70'000, -11.15625), 0));
}

TEST_P(SoftmaxEdge, Float64KeepsSubnormalProbabilities) {
  EXPECT_TRUE(holds(softmax(array({2}, {0, -720}, DType::float64), {}, context()), {1, std::exp(-720.0)}, 1e-9));
}

TEST_P(SoftmaxEdge, ALongRowMayStartWithMinusInfinity) {
  Values x(100'000, -kInf);
  Values expected(x.size(), 0);
  std::fill(x.end() - 4, x.end(), 7);
  std::fill(expected.end() - 4, expected.end(), 0.25);
  EXPECT_TRUE(holds(softmax(array({100'000}, x), {}, context()), expected));
  EXPECT_TRUE(holds(logsumexp(array({100'000}, x), {}, context()), {7 + std::log(4)}));
}

TEST_P(SoftmaxEdge, NanOrInfinitySpoilsItsRowOnly) {
  const Array x = array({3, 2}, {1, kNan, 5, 5, kInf, 1});
  EXPECT_TRUE(holds(softmax(x, {}, context()), {kNan, kNan, 0.5, 0.5, kNan, kNan}));
  EXPECT_TRUE(holds(log_softmax(x, {}, context()), {kNan, kNan, kLogHalf, kLogHalf, kNan, kNan}));
  EXPECT_TRUE(holds(logsumexp(x, {}, context()), {kNan, 5 - kLogHalf, kInf}));
}

TEST_P(SoftmaxEdge, AnUnmaskedRowOfMinusInfinityIsNan) {
  const Array x = array({2}, {-kInf, -kInf});
  EXPECT_TRUE(holds(softmax(x, {}, context()), {kNan, kNan}));
  EXPECT_TRUE(holds(log_softmax(x, {}, context()), {kNan, kNan}));
}

TEST_P(SoftmaxEdge, AMaskedRowWithNothingLeftIsZero) {
  const Array x = array({1, 2}, {-kInf, -kInf});
  const Array grad = array({1, 2}, {1, 2});
  const Array keep = array({2}, {1, 0}, DType::boolean);
  const Array bias = array({2}, {0, -kInf});
  for (const SoftmaxOptions& options :
       {SoftmaxOptions{.mask = keep}, {.bias = bias}, {.lengths = 1.0}, {.lengths = 0.0}, {.causal = true}}) {
    const Tensor y = softmax(x, options, context());
    const Tensor log_y = log_softmax(x, options, context());
    EXPECT_TRUE(holds(y, {0, 0}));
    EXPECT_TRUE(holds(log_y, {-kInf, -kInf}));
    EXPECT_TRUE(holds(softmax_backward(grad, y, options, context()), {0, 0}));
    EXPECT_TRUE(holds(log_softmax_backward(grad, log_y, options, context()), {0, 0}));
  }
}

// Kernels skip what lies outside a mask's span, and do not apply a mask that is solid within it.
TEST_P(SoftmaxEdge, APaddingMaskMayStartLateAndHaveAHole) {
  constexpr std::int64_t kHeads = 17;
  struct Span {
    std::int64_t begin, end, hole;
  };
  const std::vector<Span> spans = {{0, 700, -1}, {13, 611, -1}, {5, 650, 300}, {0, 0, -1}, {64, 65, -1}, {0, 640, 638}};
  const auto count = static_cast<std::int64_t>(spans.size());
  for (const std::int64_t width : {701, 1024}) {
    for (const bool heads_first : {false, true}) {
      Values keep;
      Values scores(kHeads * count * width);
      Values expected(scores.size());
      for (std::int64_t i = 0; i < count * width; ++i) {
        const auto [begin, end, hole] = spans[i / width];
        const std::int64_t place = i % width;
        keep.push_back(place >= begin && place < end && place != hole ? 1 : 0);
        for (std::int64_t head = 0; head < kHeads; ++head) {
          const std::int64_t at = (heads_first ? head * count + i / width : i / width * kHeads + head) * width + place;
          scores[at] = keep.back() != 0 ? 1 : kNan;
          expected[at] = keep.back() != 0 ? 1 / static_cast<double>(end - begin - (hole < 0 ? 0 : 1)) : 0;
        }
      }
      const Array x = array(heads_first ? Dims{kHeads, count, width} : Dims{count, kHeads, width}, scores);
      const Array mask = array(heads_first ? Dims{count, width} : Dims{count, 1, width}, keep, DType::boolean);
      EXPECT_TRUE(holds(softmax(x, {.mask = mask}, context()), expected)) << width << ' ' << heads_first;
    }
  }
}

TEST_P(SoftmaxEdge, AWideMaskKeepsItsMeaningInALargeCall) {
  const Array row = array({4}, {1, 1, 1, 1});
  const View x = row.broadcast_to({1 << 19, 4});
  for (const DType dtype : {DType::int64, DType::float16}) {
    const Tensor y = softmax(x, {.mask = array({4}, {256, -0.0, 0, -1}, dtype)}, context());
    EXPECT_TRUE(holds(y.restrided({4}, {y.strides()[1]}, y.strides()[0] * 1000), {0.5, 0, 0, 0.5}));
  }
}

TEST_P(SoftmaxEdge, HiddenPlacesHaveNoEffect) {
  const Array x = array({4}, {3, 3, kNan, kInf});
  const Array grad = array({4}, {1, 3, kInf, kNan});
  const Array keep = array({4}, {1, -2, 0, -0.0});
  const Array bias = array({4}, {0, 0, -kInf, -kInf});
  for (const SoftmaxOptions& options : {SoftmaxOptions{.mask = keep}, {.bias = bias}, {.lengths = 2.0}}) {
    const Tensor y = softmax(x, options, context());
    const Tensor log_y = log_softmax(x, options, context());
    EXPECT_TRUE(holds(y, {0.5, 0.5, 0, 0}));
    EXPECT_TRUE(holds(log_y, {kLogHalf, kLogHalf, -kInf, -kInf}));
    EXPECT_TRUE(holds(softmax_backward(grad, y, options, context()), {-0.5, 0.5, 0, 0}));
    EXPECT_TRUE(holds(log_softmax_backward(grad, log_y, options, context()), {-1, 1, 0, 0}));
  }
}

TEST_P(SoftmaxEdge, InfinitiesBypassTheCap) {
  EXPECT_TRUE(holds(softmax(array({3}, {1e30, -kInf, 1e20}), {.softcap = 5}, context()), {0.5, 0, 0.5}));
}

TEST_P(SoftmaxEdge, LengthsOutsideTheRowAreClamped) {
  const Array lengths = array({3}, {1e15, -1e15, 1}, DType::int64);
  EXPECT_TRUE(holds(softmax(array({3, 2}, Values(6, 1)), {.lengths = lengths}, context()), {0.5, 0.5, 0, 0, 1, 0}));
}

TEST_P(SoftmaxEdge, CausalAlignsTheLastQueryWithTheLastKey) {
  EXPECT_TRUE(holds(softmax(array({3, 2}, Values(6, 1)), {.causal = true}, context()), {0, 0, 1, 0, 0.5, 0.5}));
}

TEST_P(SoftmaxEdge, LogSumExpOfNothingIsMinusInfinity) {
  const Array banned = array({2}, {-kInf, -kInf});
  EXPECT_TRUE(holds(logsumexp(array({2, 0}, {}), {}, context()), {-kInf, -kInf}));
  EXPECT_TRUE(holds(logsumexp(banned, {}, context()), {-kInf}));
  EXPECT_TRUE(holds(logsumexp_backward(array({}, {1}), banned, {}, context()), {0, 0}));
}

TEST_P(SoftmaxEdge, EmptyAndZeroDimensionalArrays) {
  for (const Dims& shape : {Dims{0}, Dims{0, 3}, Dims{3, 0}}) {
    EXPECT_EQ(softmax(array(shape, {}), {}, context()).shape(), shape);
  }
  EXPECT_EQ(logsumexp(array({0, 3}, {}), {}, context()).shape(), Dims{0});
  EXPECT_EQ(topk_softmax(array({2, 1}, {1, 2}), {.k = 0}, {}, context()).values.shape(), (Dims{2, 0}));
  EXPECT_TRUE(holds(softmax(array({}, {-7}), {}, context()), {1}));
}

TEST_P(SoftmaxEdge, TopKRanksTiesByIndexAndHiddenPlacesLast) {
  const Array x = array({6}, {9, -0.0, -kInf, 0, kNan, 0});
  const Array keep = array({6}, {0, 1, 1, 1, 0, 1}, DType::boolean);
  const TopK top = topk_softmax(x, {.k = 6}, {.mask = keep}, context());
  EXPECT_TRUE(holds(top.indices, {1, 3, 5, 2, 0, 4}));
  EXPECT_TRUE(holds(top.values, {1 / 3.0, 1 / 3.0, 1 / 3.0, 0, 0, 0}));
}

TEST_P(SoftmaxEdge, TopKOfNanGivesDifferentValidIndices) {
  const TopK top = topk_softmax(array({40}, Values(40, kNan)), {.k = 3}, {}, context());
  EXPECT_TRUE(holds(top.indices, {0, 1, 2}));
  EXPECT_TRUE(holds(top.values, {kNan, kNan, kNan}));
}

TEST_P(SoftmaxEdge, AReadOnlyReversedInput) {
  const Array x = array({3}, {0, std::log(3), std::log(4)});
  const View reversed(static_cast<const float*>(x.data()) + 2, {3}, {-1}, device());
  EXPECT_TRUE(holds(softmax(reversed, {}, context()), {0.5, 0.375, 0.125}));
}

TEST_P(SoftmaxEdge, AGradientMayBeExpandedOrTransposed) {
  const Array y = array({2, 2}, {0.25, 0.75, 0.5, 0.5});
  const Array grad = array({2, 2}, {1, 2, 5, 4});
  EXPECT_TRUE(holds(softmax_backward(grad.restrided({2, 2}, {1, 2}), y, {}, context()), {-0.75, 0.75, -0.5, 0.5}));
  EXPECT_TRUE(holds(softmax_backward(grad.restrided({2, 2}, {0, 0}), y, {}, context()), {0, 0, 0, 0}));
}

TEST_P(SoftmaxEdge, AResultFollowsItsInputsOrderInMemory) {
  const Array x = array({2, 3, 4}, Values(24, 0));
  EXPECT_EQ(softmax(x.restrided({4, 2, 3}, {1, 12, 4}), {}, context()).strides(), (Dims{1, 12, 4}));
}

TEST_P(SoftmaxEdge, InPlaceGivesTheSameBits) {
  for (const std::int64_t width : {5, 300, 9'000, 150'000}) {
    Values values(2 * width);
    std::generate(values.begin(), values.end(), [angle = 0.0]() mutable { return 9 * std::sin(angle += 1); });
    const Array x = array({2, width}, values);
    const Values expected = values_of(softmax(x, {}, context()));
    softmax(x, x, {}, context());
    EXPECT_TRUE(holds(x, expected, 0));
  }
}

TEST_P(SoftmaxEdge, SixteenDimensions) {
  const Array x = array(Dims::filled(kMaxRank, 2), Values(1 << kMaxRank, 1));
  EXPECT_TRUE(holds(softmax(x, {.axis = {0, 5, 10}}, context()), Values(x.size(), 0.125)));
}

}  // namespace
}  // namespace sumexp::test
