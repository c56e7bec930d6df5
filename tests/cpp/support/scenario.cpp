#include "support/scenario.hpp"

#include <cstring>
#include <iomanip>
#include <iostream>
#include <numeric>

namespace sumexp::test {
namespace {

constexpr int kBatches = 4;
constexpr int kCasesPerBatch = 20;

bool same_bits(const Values& a, const Values& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size() * sizeof(double)) == 0);
}

}  // namespace

Scenario::Scenario(Device device, std::uint64_t seed)
    : device_(device), random_(seed), guarded_(chance(0.7)), hints_(random_hints()) {
  if (setting("SUMEXP_TEST_PORTABLE", 0) != 0) hints_.portable = true;
  description_ << "SUMEXP_TEST_SEED=" << seed << "\n" << std::setprecision(17);
  note("hints", hints_);
}

double Scenario::uniform(double low, double high) {
  return low + (high - low) * static_cast<double>(random_() >> 11) * 0x1p-53;
}

std::int64_t Scenario::integer(std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(high - low + 1));
}

std::int64_t Scenario::log_uniform(std::int64_t low, std::int64_t high) {
  const double value = std::exp(uniform(std::log(low), std::log(high + 1)));
  return std::clamp(static_cast<std::int64_t>(value), low, high);
}

DType Scenario::floating_dtype() {
  return one_of({DType::float32, DType::float32, DType::float16, DType::bfloat16, DType::float64});
}

Values Scenario::values(std::int64_t count, const std::function<double()>& make) {
  Values values(count);
  std::generate(values.begin(), values.end(), make);
  return values;
}

PlanHints Scenario::random_hints() {
  if (chance(0.35)) return {.portable = chance(0.25), .as_large = chance(0.7)};
  const auto maybe = [&](std::int64_t most) {
    if (chance(0.5)) return 0;
    const auto value = static_cast<unsigned>(log_uniform(1, most));
    return static_cast<int>(chance(0.7) ? std::bit_floor(value) : value);
  };
  return {static_cast<PlanHints::Strategy>(integer(0, 3)),
          maybe(2000),
          maybe(1500),
          maybe(300),
          maybe(40),
          chance(0.3) ? maybe(60) : 0,
          chance(0.3),
          chance(0.6)};
}

Dims Scenario::random_strides(const Dims& shape, bool may_broadcast) {
  std::vector<int> order(shape.size());  // the innermost first
  std::iota(order.rbegin(), order.rend(), 0);
  const auto model = std::find_if(arrays_.begin(), arrays_.end(), [&](auto& a) { return a.rank() == shape.size(); });
  if (model != arrays_.end() && chance(0.75)) {
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return std::abs(model->strides()[a]) < std::abs(model->strides()[b]); });
  } else if (chance(0.35)) {
    for (int i = 1; i < shape.size(); ++i) std::swap(order[i], order[integer(0, i)]);
  }
  const bool is_dense = chance(0.65);
  Dims strides = shape;
  std::int64_t stride = is_dense ? 1 : one_of({1, 1, 1, 2, 3});
  for (const int d : order) {
    strides[d] = is_dense ? stride : may_broadcast && chance(0.1) ? 0 : chance(0.15) ? -stride : stride;
    if (strides[d] != 0) stride *= std::max<std::int64_t>(shape[d], 1);
    if (!is_dense && chance(0.4)) stride = chance(0.5) ? stride + integer(1, 5) : (stride + 7) / 8 * 8;
  }
  return strides;
}

Array& Scenario::input(const char* role, DType dtype, const Dims& shape, bool may_broadcast) {
  const Dims strides = random_strides(shape, may_broadcast);
  const Margins margins{guarded_ ? 256 : 0, chance(0.6) ? 0 : integer(1, 7)};
  description_ << "  " << role << ": " << dtype << " " << shape << " strides " << strides << " offset "
               << margins.misalignment << "\n";
  return arrays_.emplace_back(device_, dtype, shape, strides, margins);
}

Array& Scenario::input(const char* role, DType dtype, const Dims& shape, const std::function<double()>& make) {
  Array& array = input(role, dtype, shape);
  array.assign(values(array.size(), make));
  return array;
}

std::optional<View> Scenario::destination(DType dtype, const Dims& shape, const Array& overwritten) {
  if (chance(0.4)) return {};
  const bool in_place = chance(0.4) && overwritten.dtype() == dtype && !overwritten.broadcasted();
  written_ = note("in place", in_place) ? &overwritten : &input("out", dtype, shape, false);
  return *written_;
}

std::vector<Values> Scenario::run(const Call& call) {
  Context context;
  context.hints = hints_;
  std::string plan;
  context.explanation = &plan;
  call(context);
  context.explanation = nullptr;
  note("plan", plan);
  if (setting("SUMEXP_TEST_VERBOSE", 0) != 0) std::cerr << description();

  GuardedAllocator allocator;
  if (guarded_) context.allocator = &allocator;
  const int threads = get_num_threads();
  values_.clear();
  for (const int thread_count : {one_of({1, 3, 7}), threads}) {
    set_num_threads(thread_count);
    if (written_ != nullptr) written_->restore();
    results_ = call(context);
    for (std::size_t i = 0; i < results_.size(); ++i) {
      if (i == values_.size()) {
        values_.push_back(values_of(results_[i]));
      } else {
        EXPECT_TRUE(same_bits(values_[i], values_of(results_[i]))) << "result " << i << " differs between two runs";
      }
    }
  }
  EXPECT_TRUE(allocator.guards_intact()) << "a write went outside a result or scratch";
  for (const Array& array : arrays_) {
    EXPECT_TRUE(&array == written_ ? array.only_elements_changed() : array.unchanged()) << "a write went astray";
  }
  if (written_ != nullptr) written_->restore();
  return values_;
}

void Scenario::expect(int result, const Dims& shape, DType dtype, DType accumulator,
                      const std::vector<Bounded>& expected) {
  ASSERT_EQ(results_.at(result).shape(), shape);
  ASSERT_EQ(results_[result].dtype(), dtype);
  std::int64_t wrong = 0;
  std::ostringstream examples;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double got = values_[result][i];
    const Real want = expected[i].value;
    if (got == want || (std::isnan(got) && std::isnan(want))) continue;
    const Real allowed = std::isfinite(want) ? tolerance(expected[i], dtype, accumulator) : 0;
    const bool overflows = dtype == DType::float16 && std::abs(want) + allowed > 65504 && got == want * kInf;
    if (std::abs(got - want) <= allowed || overflows || ++wrong > 4) continue;
    examples << std::setprecision(17) << "\n  element " << i << " is " << got << ", expected " << want << " within "
             << std::setprecision(3) << allowed;
  }
  EXPECT_EQ(wrong, 0) << "of " << expected.size() << " in result " << result << examples.str();
}

std::vector<Backend> every_batch() {
  std::vector<Backend> batches;
  for (const Backend& backend : every_device()) {
    for (int i = 0; i < kBatches; ++i) batches.push_back({backend.name + "_" + std::to_string(i), backend.device});
  }
  return batches;
}

void PropertyTest::for_each_scenario(const std::function<void(Scenario&)>& body) {
  // Seeds follow from the test's name, so that each test and batch has its own.
  const std::string name = testing::UnitTest::GetInstance()->current_test_info()->name();
  const auto hash = std::accumulate(name.begin(), name.end(), 0U, [](unsigned sum, char c) { return sum * 31 + c; });
  const double only = setting("SUMEXP_TEST_SEED", -1);
  const double count = only >= 0 ? 1 : std::ceil(kCasesPerBatch * setting("SUMEXP_TEST_SCALE", 1));
  for (int i = 0; i < count && !HasFailure(); ++i) {
    Scenario scenario(device(), only >= 0 ? static_cast<std::uint64_t>(only) : hash % 100000 * 100000ULL + i);
    try {
      body(scenario);
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
    if (HasFailure()) ADD_FAILURE() << scenario.description();
  }
}

}  // namespace sumexp::test
