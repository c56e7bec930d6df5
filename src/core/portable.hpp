#pragma once

// Marks code that CUDA kernels and the host share. It is always inlined, so that a copy compiled for one CPU
// instruction set is never linked into a caller built for another.
#ifdef __CUDACC__
#define SUMEXP_INLINE __host__ __device__ __forceinline__
#else
#define SUMEXP_INLINE [[gnu::always_inline]] inline
#endif

// Keeps a kernel's outer and rarely long loops from being unrolled.
#ifdef __CUDA_ARCH__
#define SUMEXP_NO_UNROLL _Pragma("unroll 1")
#else
#define SUMEXP_NO_UNROLL
#endif
