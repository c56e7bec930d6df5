#pragma once

#include <cstdint>
#include <string_view>

// The sources in cpu/vector/ are compiled once for each instruction set, each time into the namespace
// sumexp::host::SUMEXP_TARGET. Other code declares their entry points with SUMEXP_DECLARE_FOR_TARGETS, and calls
// SUMEXP_FOR_TARGET(name)(arguments). Keep whatever those sources define or instantiate within that namespace:
// the linker would otherwise pick one copy for all instruction sets.
namespace sumexp::host {

enum class Target : std::uint8_t { portable, avx2, avx512 };

// The best that the processor has, and that the environment variable SUMEXP_CPU_TARGET allows.
Target active_target();
std::string_view name_of(Target target);

}  // namespace sumexp::host

// clang-format off
#ifdef __x86_64__
#define SUMEXP_DECLARE_FOR_TARGETS(...) \
  namespace portable { __VA_ARGS__ }    \
  namespace avx2 { __VA_ARGS__ }        \
  namespace avx512 { __VA_ARGS__ }
#define SUMEXP_FOR_TARGET(name)                                                              \
  (::sumexp::host::active_target() == ::sumexp::host::Target::avx512 ? ::sumexp::host::avx512::name \
   : ::sumexp::host::active_target() == ::sumexp::host::Target::avx2 ? ::sumexp::host::avx2::name   \
                                                                     : ::sumexp::host::portable::name)
#else
#define SUMEXP_DECLARE_FOR_TARGETS(...) namespace portable { __VA_ARGS__ }
#define SUMEXP_FOR_TARGET(name) ::sumexp::host::portable::name
#endif
// clang-format on
