#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "support/array.hpp"

namespace sumexp::test {

// A device, and a plan to force on it.
struct Backend {
  std::string name;  // has "cuda" in it for a GPU
  Device device;
  PlanHints hints = {};
};

std::vector<Backend> every_device();
std::vector<Backend> every_plan();

std::ostream& operator<<(std::ostream& stream, const Backend& backend);
std::ostream& operator<<(std::ostream& stream, const PlanHints& hints);

// A number from the environment.
double setting(const char* name, double otherwise);

// Skips where the device is missing. Results lie between guard bytes, which it checks at the end.
class BackendTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;
  void TearDown() override;

  [[nodiscard]] static Device device() { return GetParam().device; }
  [[nodiscard]] Context context();
  [[nodiscard]] static Array array(const Dims& shape, const Values& values, DType dtype = DType::float32) {
    return {device(), dtype, shape, values};
  }

 private:
  GuardedAllocator allocator_;
};

// Runs a suite that derives from BackendTest on each of `backends`.
#define SUMEXP_TEST_ON(backends, Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(backends), testing::PrintToStringParamName())

// Within a relative error. Zeros, infinities and NaN must match exactly.
testing::AssertionResult holds(const View& result, const Values& expected, double relative_error = 2e-6);

// Whether `call` throws an Error of this kind, whose message starts so.
testing::AssertionResult fails(const std::function<void()>& call, ErrorKind kind, const std::string& start);

}  // namespace sumexp::test
