#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <random>
#include <sstream>
#include <string>

#include "support/backends.hpp"
#include "support/reference.hpp"

namespace sumexp::test {

// One seeded random case of a property test: it makes the arrays, runs the call, checks it, and describes it all.
class Scenario {
 public:
  using Call = std::function<std::vector<Tensor>(const Context&)>;

  Scenario(Device device, std::uint64_t seed);

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] std::string description() const { return description_.str(); }
  template <class Value>
  Value note(const char* name, const Value& value) {
    description_ << "  " << name << ": " << value << "\n";
    return value;
  }

  // The standard distributions differ between libraries, so these make their own.
  double uniform(double low = 0, double high = 1);
  double normal() { return (uniform() + uniform() + uniform() - 1.5) * 2; }
  bool chance(double probability) { return uniform() < probability; }
  std::int64_t integer(std::int64_t low, std::int64_t high);  // both included
  std::int64_t log_uniform(std::int64_t low, std::int64_t high);
  template <class Value>
  Value one_of(std::initializer_list<Value> values) {
    return values.begin()[integer(0, std::ssize(values) - 1)];
  }
  DType floating_dtype();
  Values values(std::int64_t count, const std::function<double()>& make);

  // With a random layout, often that of the first array of its rank.
  Array& input(const char* role, DType dtype, const Dims& shape, bool may_broadcast = true);
  Array& input(const char* role, DType dtype, const Dims& shape, const std::function<double()>& make);
  Array& keep(Array array) { return arrays_.emplace_back(std::move(array)); }
  // None, a new array, or `overwritten` if that can hold the result.
  std::optional<View> destination(DType dtype, const Dims& shape, const Array& overwritten);

  // Runs twice under random hints. Checks that the bits repeat, and that nothing but results was written.
  std::vector<Values> run(const Call& call);
  // The shape and dtype of a result of the last run, and each of its values.
  void expect(int result, const Dims& shape, DType dtype, DType accumulator, const std::vector<Bounded>& expected);

 private:
  Dims random_strides(const Dims& shape, bool may_broadcast);
  PlanHints random_hints();

  Device device_;
  std::mt19937_64 random_;
  std::ostringstream description_;
  bool guarded_;  // otherwise arrays are tight, for the sanitizers
  PlanHints hints_;
  std::deque<Array> arrays_;
  const Array* written_ = nullptr;
  std::vector<Tensor> results_;
  std::vector<Values> values_;
};

// Each suite runs in several batches a device, so that sharding spreads it.
std::vector<Backend> every_batch();

// SUMEXP_TEST_SCALE multiplies the number of cases, SUMEXP_TEST_ELEMENTS bounds their size, SUMEXP_TEST_SEED picks a
// single one, and SUMEXP_TEST_VERBOSE=1 prints each before it runs.
class PropertyTest : public BackendTest {
 protected:
  static void for_each_scenario(const std::function<void(Scenario&)>& body);
};

}  // namespace sumexp::test
