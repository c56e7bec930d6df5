#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "core/portable.hpp"
#include "sumexp/dtype.hpp"

namespace sumexp {

template <class T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// One scalar to another type, rounding to nearest even. Kernels use the GPU's instructions for the halves.
template <class To, class From>
SUMEXP_INLINE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
#ifdef __CUDA_ARCH__
  } else if constexpr (std::is_same_v<From, Float16>) {
    return convert<To>(__half2float(__ushort_as_half(value.bits)));
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    return convert<To>(__uint_as_float(static_cast<unsigned>(value.bits) << 16));
#if __CUDA_ARCH__ < 800
  } else if constexpr (std::is_same_v<To, BFloat16> && std::is_same_v<From, float>) {
    // These chips have no such instruction. Where nvcc 13.0 can see the test for NaN, it hangs on the general kernels.
    To half;
    asm("{.reg .b32 word; .reg .pred is_nan; bfe.u32 word, %1, 16, 1; add.u32 word, word, %1;"
        "add.u32 word, word, 0x7fff; shr.u32 word, word, 16; testp.notanumber.f32 is_nan, %2;"
        "selp.b32 word, 0x7fc0, word, is_nan; cvt.u16.u32 %0, word;}"
        : "=h"(half.bits)
        : "r"(__float_as_uint(value)), "f"(value));
    return half;
#endif
  } else if constexpr (kIsHalf<To>) {
    using Source = std::conditional_t<std::is_same_v<From, float>, float, double>;
    To half;
    if constexpr (std::is_same_v<To, Float16>) {
      half.bits = __half_as_ushort(__half(static_cast<Source>(value)));
    } else {
      half.bits = __bfloat16_as_ushort(__nv_bfloat16(static_cast<Source>(value)));
    }
    return half;
#else
  } else if constexpr (kIsHalf<From>) {
    return convert<To>(static_cast<float>(value));
  } else if constexpr (kIsHalf<To> && !std::is_same_v<From, float>) {
    return To(static_cast<double>(value));
#endif
  } else {
    return static_cast<To>(value);
  }
}

// Calls `visitor(T{})` for a dtype known to be floating point, which keeps the integer cases out of kernels.
template <class Visitor>
SUMEXP_INLINE decltype(auto) visit_floating(DType dtype, Visitor&& visitor) {
  if (dtype == DType::float32) return visitor(float{});
  if (dtype == DType::bfloat16) return visitor(BFloat16{});
  if (dtype == DType::float16) return visitor(Float16{});
  return visitor(double{});
}

// Element `offset` of an array whose dtype is known only at run time, and is floating point exactly if `To` is.
template <class To>
SUMEXP_INLINE To load_as(const void* data, DType dtype, std::int64_t offset) {
  const auto load = [&]<class From>(From) { return convert<To>(static_cast<const From*>(data)[offset]); };
  if constexpr (std::is_floating_point_v<To>) {
    return visit_floating(dtype, load);
  } else {
    if (dtype == DType::int64) return load(std::int64_t{});
    return visit(dtype, [&]<class From>(From) {
      if constexpr (std::is_integral_v<From>) return load(From{});
      return To{};
    });
  }
}

template <class From>
SUMEXP_INLINE void store_floating(void* data, DType dtype, std::int64_t offset, From value) {
  visit_floating(dtype, [&]<class To>(To) { static_cast<To*>(data)[offset] = convert<To>(value); });
}

}  // namespace sumexp
