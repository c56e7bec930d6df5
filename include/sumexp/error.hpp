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
  Error(ErrorKind kind, const std::string& message, bool is_about_axis = false)
      : std::runtime_error(message), kind_(kind), is_about_axis_(is_about_axis) {}
  // The same error, under the name of `operation` in place of any that it had.
  Error(const Error& error, const std::string& operation)
      : Error(error.kind_, operation + ": " + error.cause(), error.is_about_axis_) {
    cause_at_ = operation.size() + 2;
  }

  [[nodiscard]] ErrorKind kind() const { return kind_; }
  // Whether an error of the kind `index` is an axis out of range.
  [[nodiscard]] bool is_about_axis() const { return is_about_axis_; }
  // The message without the operation's name.
  [[nodiscard]] const char* cause() const { return what() + cause_at_; }

 private:
  ErrorKind kind_;
  bool is_about_axis_;
  std::size_t cause_at_ = 0;
};

}  // namespace sumexp
