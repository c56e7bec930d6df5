#pragma once

#include "core/exp2_polynomial.hpp"

// A GPU thread's transcendental functions. Unlike CUDA's own they have no branches, so those of a pack interleave.
#ifdef __CUDACC__
namespace sumexp::ops::on_gpu {

__device__ __forceinline__ float exp2(float power) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
  return power;
}

// Within 3 ulp, subnormal results included.
__device__ __forceinline__ double exp2(double power) {
  constexpr double kToInteger = 0x1.8p52;  // leaves a sum's whole part in its low word
  constexpr int kHighWordOf1100 = 0x40913000;
  const int high = __double2hiint(power);
  const int bounded_high = fabs(power) > 1100 ? (high & static_cast<int>(0x80000000U)) | kHighWordOf1100 : high;
  const double bounded = __hiloint2double(bounded_high, __double2loint(power));
  const double shifted = __dadd_rd(bounded, kToInteger);
  const int whole = __double2loint(shifted);
  const auto two_to = [](int exponent) { return __hiloint2double((exponent + 1023U) << 20, 0); };
  return exp2_of_fraction<double>(bounded - (shifted - kToInteger)) * two_to(whole >> 1) * two_to(whole - (whole >> 1));
}

__device__ __forceinline__ float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float ln(float value) {
  constexpr float kLn2 = 0.6931471805599453F;
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value * kLn2;
}

// Within 3 ulp. The hardware's logarithm is accurate only away from 1; near it, this is a series for 2 atanh(ratio /
// 2).
__device__ __forceinline__ float log1p(float value) {
  const float far = ln(1 + value);
  const float ratio = value * reciprocal(fmaf(value, 0.5F, 1));
  const float square = ratio * ratio;
  const float excess = horner<float>(square, 0.2685149802283715 / 512, 0.2823661980531048 / 128,
                                     0.40007560644911205 / 32, 0.6666664033669923 / 8);
  return fabsf(value - 0.25F) < 0.75F ? fmaf(ratio * square, excess, ratio) : far;
}

}  // namespace sumexp::ops::on_gpu
#endif
