#include "runtime/plan/compatibility.hpp"

#include <gtest/gtest.h>

#include <vector>

#include "sumexp/gpu.hpp"
#include "support/backends.hpp"

namespace sumexp::plan {
namespace {

std::vector<int> chips_served_by(const std::string& architectures, int driver_version = 13000) {
  std::vector<int> chips{70, 75, 80, 86, 89, 90, 100, 103, 120, 121, 130};
  std::erase_if(chips, [&](int chip) { return code_obstacle(chip, architectures, driver_version, 12080); });
  return chips;
}

TEST(Compatibility, ADriverMustBeOfTheToolkitsMajorVersionOrNewer) {
  EXPECT_EQ(driver_obstacle(12090, 13000),
            "the NVIDIA driver is too old: it supports CUDA 12.9, and this build needs CUDA 13.0");
  EXPECT_FALSE(driver_obstacle(12000, 12080));
  EXPECT_FALSE(driver_obstacle(13000, 12080));
}

TEST(Compatibility, MachineCodeServesLaterChipsOfItsFamilyAndPtxAllLaterOnes) {
  EXPECT_EQ(chips_served_by("86-real"), (std::vector{86, 89}));
  EXPECT_EQ(chips_served_by("75-real 100-real"), (std::vector{75, 100, 103}));
  EXPECT_EQ(chips_served_by("80-real 120"), (std::vector{80, 86, 89, 120, 121, 130}));
  EXPECT_EQ(chips_served_by("103-virtual"), (std::vector{103, 120, 121, 130}));
  EXPECT_EQ(chips_served_by("90a 100a-real 120f"), (std::vector{90, 100, 120, 121}));
}

TEST(Compatibility, PtxNeedsADriverAsNewAsTheToolkit) {
  EXPECT_EQ(chips_served_by("75-virtual 80", 12040), (std::vector{80, 86, 89}));
  EXPECT_EQ(
      code_obstacle(90, "80", 12040, 12080),
      "the NVIDIA driver is too old: it supports CUDA 12.4, and this build needs CUDA 12.8 to compile its PTX for "
      "sm_90");
}

TEST(Compatibility, ACallOnAGpuThatIsOfNoUseSaysWhy) {
  const int index = cuda_device_count();
  const std::optional<std::string> reason = cuda_unusable_reason(index);
  ASSERT_TRUE(reason);
  EXPECT_TRUE(test::fails([&] { zeros({2}, DType::float32, cuda(index)); }, ErrorKind::runtime,
                          "zeros: cannot use cuda:" + std::to_string(index) + ": " + *reason));
}

}  // namespace
}  // namespace sumexp::plan
