#pragma once

#include <optional>
#include <vector>

#include "binding/array_kind.hpp"
#include "core/fail.hpp"

namespace sumexp::python {

// The arrays of one call from Python: their memory, and the stream, threads and allocator of their library.
// Results are of the kind of the first array among the arguments that is more than a number.
// Errors call an object `name`, and leave it to the caller to add the function's name.
class Call : private Allocator {
 public:
  Call(const char* function, const nb::tuple& arguments, nb::handle out = nb::none());

  // The memory of an array, or of what NumPy makes of the object. It lasts as long as the call.
  // Lists and scalars go to the GPU if an earlier array is there.
  View read(nb::handle object, const char* name);
  // The same, but a 0-d array stays in the host's memory.
  View read_or_scalar(nb::handle object, const char* name) { return read_plain(object, name).view; }
  // The same, for as long as the tensor lasts.
  Tensor share(nb::handle object, const char* name);
  // The same, for memory that the call may return, which is then this very array.
  Tensor lend(nb::handle object, const char* name);
  // Nothing for an object that is no array, or whose memory does not hold its values.
  std::optional<Tensor> read_as_it_is(nb::handle object, const char* name);
  // The object itself if its memory holds its values, and otherwise a copy.
  nb::handle plain(nb::handle object, const char* name) { return read_plain(object, name).array; }
  // The memory of `out`, if there is one. After writing it, the caller must call `written`.
  std::optional<View> read_out();
  nb::object written();

  // That of the arrays read so far.
  [[nodiscard]] Device device() const { return device_; }

  // With the stream and the allocator of the arrays' library.
  Context context();
  // Calls `body()` on that library's threads, without the GIL if it may take long.
  template <class Body>
  auto run(Body&& body) {
    const host::BorrowedThreads borrowed(kind_->threads());
    std::optional<WithoutGil> released;
    if (!device_.is_cuda() && elements_ >= kLongCall) released.emplace();
    return body();
  }

  nb::object wrap(const Tensor& result);

 private:
  static constexpr std::int64_t kLongCall = 4096;  // elements in all operands

  struct Plain {
    View view;
    nb::handle array;  // the argument, or a copy that lasts as long as the call
  };

  Tensor allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) override;
  Plain read_plain(nb::handle object, const char* name);

  const char* function_;
  const nb::tuple& arguments_;
  nb::handle out_;
  nb::handle out_copy_;  // stands in for an `out` that cannot be written directly
  ArrayKind* kind_ = nullptr;
  Device device_;
  std::int64_t elements_ = 0;
  std::vector<nb::object> copies_;
  std::vector<Plain> lent_;
};

[[noreturn]] void fail_type(nb::handle object, const char* name, const char* expected);

}  // namespace sumexp::python
