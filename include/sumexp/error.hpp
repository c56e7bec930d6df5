#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace sumexp {

enum class ErrorKind : std::uint8_t {
  value,    // a shape, size or option that the operation cannot take
  type,     // a dtype that the operation cannot take
  index,    // an axis, index or target out of range
  memory,   // a failed allocation
  runtime,  // a failed CUDA or BLAS call, or a missing back end
};

// Every failure in the library. The message starts with the operation's name.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace sumexp
