#include <array>
#include <ostream>

#include "sumexp/device.hpp"
#include "sumexp/dtype.hpp"

namespace sumexp {

std::string_view name_of(DType dtype) {
  static constexpr std::array kNames = {"float16", "bfloat16", "float32", "float64", "bool",  "int8",  "uint8",
                                        "int16",   "uint16",   "int32",   "uint32",  "int64", "uint64"};
  return kNames.at(static_cast<int>(dtype));
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.index : stream << "cpu";
}

}  // namespace sumexp
