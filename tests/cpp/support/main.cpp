#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>

#include "sumexp/cpu.hpp"

// The library falls back to a lesser instruction set in silence, which must not pass for a test of the one asked for.
int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const char* wanted = std::getenv("SUMEXP_CPU_TARGET");
  if (wanted == nullptr || *wanted == '\0' || sumexp::cpu_instruction_set() == wanted) return RUN_ALL_TESTS();
  std::cout << "Skipped: this processor lacks " << wanted << "\n";
  return SUMEXP_SKIP_CODE;
}
