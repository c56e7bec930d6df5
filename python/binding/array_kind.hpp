#pragma once

#include <optional>

#include "binding/objects.hpp"
#include "runtime/cpu/threads.hpp"
#include "sumexp/context.hpp"

namespace sumexp::python {

struct Allocation {
  void* data = nullptr;
  nb::object array;
};

// A Python object that keeps a tensor's memory alive.
nb::capsule keeper_of(const Tensor& tensor);

// One library's arrays. To add a kind, define a static object of a subclass: constructing it registers it.
class ArrayKind {
 public:
  // `name` is as messages give it: "a NumPy array".
  explicit ArrayKind(const char* name) noexcept;
  ArrayKind(const ArrayKind&) = delete;
  ArrayKind& operator=(const ArrayKind&) = delete;
  virtual ~ArrayKind() = default;

  // Null for an object that is no known array.
  static ArrayKind* of(nb::handle object) {
    const bool is_option = object.is_none() || PyFloat_CheckExact(object.ptr()) || PyLong_Check(object.ptr());
    return is_option ? nullptr : of_type(object.type());
  }

  [[nodiscard]] const char* name() const { return name_; }

  // The array's own memory, with an owner only if the array is not enough to keep it.
  // None if sumexp._inputs.as_array must make a plain copy first.
  virtual std::optional<Tensor> read(nb::handle array) = 0;
  // Whether the array stands for a number, and so leaves the kind of the results to other arguments.
  [[nodiscard]] virtual bool is_number(nb::handle /*array*/) const { return false; }
  // Whether integers serve as scores, which are then float64, as in SciPy.
  [[nodiscard]] virtual bool promotes_integers() const { return false; }
  // Where the library queues its own work on a GPU.
  virtual CUstream_st* stream(Device /*device*/) { return nullptr; }
  // The threads that the library works on, if sumexp should use those and keep to their number.
  [[nodiscard]] virtual const host::ForeignPool* threads() const { return nullptr; }
  // Whether results and scratch come from `allocate`, rather than from sumexp's own memory.
  [[nodiscard]] virtual bool allocates() const { return false; }
  virtual Allocation allocate(const Dims& /*shape*/, const Dims& /*strides*/, DType /*dtype*/, Device /*device*/) {
    return {};
  }
  // An array that shares `tensor`, whose memory did not come from `allocate` in this layout.
  virtual nb::object adopt(const Tensor& tensor) = 0;
  // The result where the library would put that of a function of these arguments.
  virtual nb::object place(nb::object result, const nb::tuple& /*arguments*/) { return result; }
  // Throws if the library forbids writing into an array whose memory would allow it.
  virtual void check_writable(nb::handle /*array*/) {}
  virtual void mark_written(nb::handle /*array*/) {}

 protected:
  // Asked once for each type. Must not import the library.
  virtual bool includes(nb::handle type) = 0;

  // Whether `type` derives from `module.name`, where that module is already imported.
  static bool derives_from(nb::handle type, const char* module, const char* name);

 private:
  static ArrayKind* of_type(nb::handle type);

  const char* name_;
  ArrayKind* next_;
};

}  // namespace sumexp::python
