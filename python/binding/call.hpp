#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "binding/array_kind.hpp"
#include "core/fail.hpp"
#include "sumexp/softmax.hpp"

namespace sumexp::python {

// One call from Python. A kernel reads its arguments in order, runs, and wraps the results:
//
//   const View x = call.array("x");
//   const DType dtype = call.dtype("dtype");
//   return call.wrap(call.run([&](const Context& context) { return astype(x, dtype, context); }));
//
// Results are of the kind of the first array among the arguments that is more than a number.
class Call : private Allocator {
 public:
  Call(const char* name, const nb::tuple& arguments);

  // Each of these takes the next argument. Errors name it by its `role`.
  nb::handle next();
  View array(const char* role) { return read(next(), role); }
  // For an operation that takes a 0-d array in the host's memory on any device.
  View array_or_scalar(const char* role) { return read_plain(next(), role).view; }
  double number(const char* role) { return to_number(next(), role); }
  std::int64_t integer(const char* role) { return to_integer(next(), role); }
  Numbers numbers(const char* role);
  bool flag(const char* role);
  DType dtype(const char* role);
  int axis(const char* role);
  Axes axes(const char* role);
  Dims dims(const char* role);  // from an integer or a sequence of them
  // An array to write into. The kernel must then return `written()`.
  View out(const char* role);

  // Any of the above, or nothing for None: `call.optional(&Call::array, "mask")`.
  template <class Value>
  std::optional<Value> optional(Value (Call::*take)(const char*), const char* role) {
    if (!peek().is_none()) return (this->*take)(role);
    next();
    return {};
  }

  [[nodiscard]] bool has_next() const { return taken_ < arguments_.size(); }
  [[nodiscard]] nb::handle peek() const;
  // The memory of an array, or of what NumPy makes of the object. It lasts as long as the call.
  // Lists and scalars go to the GPU if an earlier array is there.
  View read(nb::handle object, const char* role);
  // The same, for as long as the tensor lasts.
  Tensor share(nb::handle object, const char* role);
  // The object itself if its memory holds its values, and otherwise a copy.
  nb::handle plain(nb::handle object, const char* role) { return read_plain(object, role).array; }

  // Calls `body(context)` on the caller's stream, threads and allocator, without the GIL if it may take long.
  template <class Body>
  auto run(Body&& body) {
    const Context prepared = context();
    const host::BorrowedThreads borrowed(kind_->threads());
    std::optional<WithoutGil> released;
    if (!device_.is_cuda() && elements_ >= kLongCall) released.emplace();
    return body(prepared);
  }

  // The name that errors start with, for a kernel that serves a function of another name.
  void rename(const char* name) { name_ = name; }
  nb::object wrap(const Tensor& result);
  nb::object written();

  template <class... Pieces>
  [[noreturn]] void fail(ErrorKind kind, const Pieces&... pieces) const {
    sumexp::fail(kind, name_, ": ", pieces...);
  }
  [[noreturn]] void fail_type(nb::handle object, const char* role, const char* expected) const;

 private:
  static constexpr std::int64_t kLongCall = 4096;  // elements in all operands

  struct Plain {
    View view;
    nb::handle array;  // the argument, or a copy that lasts as long as the call
  };

  Tensor allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) override;
  Context context();
  Plain read_plain(nb::handle object, const char* role);
  std::optional<Tensor> read_as_it_is(nb::handle object, const char* role);
  // Fails for the pending Python error, which passes unchanged unless it is a refusal of the argument.
  [[noreturn]] void fail_conversion(nb::handle object, const char* role, const char* expected) const;
  void check_single(nb::handle object, const char* role, const char* expected);
  double to_number(nb::handle object, const char* role);
  std::int64_t to_integer(nb::handle object, const char* role);
  [[nodiscard]] int narrow_axis(std::int64_t axis) const;

  const char* name_;
  const nb::tuple& arguments_;
  std::size_t taken_ = 0;
  ArrayKind* kind_ = nullptr;
  Device device_;
  std::int64_t elements_ = 0;
  nb::handle out_;
  nb::handle out_copy_;  // stands in for an `out` that cannot be written directly
  std::vector<nb::object> copies_;
};

}  // namespace sumexp::python
