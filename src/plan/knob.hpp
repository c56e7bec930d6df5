#pragma once
#include <cstdlib>
#include <string>
namespace sumexp::plan {
inline bool knobs_are_on() { return std::getenv("SUMEXP_KNOBS") != nullptr; }
inline int knob(const char* name, int value) {
  static const bool on = std::getenv("SUMEXP_KNOBS") != nullptr;
  if (!on) return value;
  const char* text = std::getenv((std::string("K_") + name).c_str());
  return text != nullptr ? std::atoi(text) : value;
}
}  // namespace sumexp::plan
