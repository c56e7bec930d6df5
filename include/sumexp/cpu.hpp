#pragma once

#include <cstddef>
#include <string_view>

// Process-wide settings of the CPU back end.
namespace sumexp {

// The most threads that a CPU call uses, the caller's included. The default is the number of cores that affinity and
// the container's quota allow, or OMP_NUM_THREADS if that is lower. Only the rounding of matmul depends on it.
int get_num_threads();
// Throws unless `count` is positive.
void set_num_threads(int count);

// "avx512", "avx2" or "portable".
std::string_view cpu_instruction_set();

// Large CPU results are kept for reuse once freed, up to a bound. This returns them to the system, and says how many
// bytes they were.
std::size_t release_cpu_cache();

}  // namespace sumexp
