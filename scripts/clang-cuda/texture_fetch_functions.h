// Lets clang-tidy parse CUDA 13, which no longer has a header of this name. It also declares what clang lacks.
#pragma once

template <class T>
__attribute__((device)) T __ldca(const T* address);
template <class T>
__attribute__((device)) void __stcs(T* address, T value);
