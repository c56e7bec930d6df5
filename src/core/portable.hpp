#pragma once

// Marks code that CUDA kernels and the host share. It is always inlined, so that a copy compiled for one CPU
// instruction set is never linked into a caller built for another.
#ifdef __CUDACC__
#define SUMEXP_INLINE __host__ __device__ __forceinline__
#else
#define SUMEXP_INLINE [[gnu::always_inline]] inline
#endif
#define SUMEXP_INLINE_LAMBDA __attribute__((always_inline))

// A kernel unrolls its loops over registers, and not its outer and rarely long ones.
#ifdef __CUDA_ARCH__
#define SUMEXP_UNROLL _Pragma("unroll")
#define SUMEXP_NO_UNROLL _Pragma("unroll 1")
#else
#define SUMEXP_UNROLL
#define SUMEXP_NO_UNROLL
#endif
