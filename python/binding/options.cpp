#include "binding/options.hpp"

#include <nanobind/stl/string_view.h>

#include <utility>

namespace sumexp::python {
namespace {

// A 0-d array has the protocol, but no length.
bool is_sequence(nb::handle object) {
  if (PyLong_Check(object.ptr())) return false;
  if (PyTuple_Check(object.ptr()) || PyList_Check(object.ptr())) return true;
  if (PySequence_Check(object.ptr()) == 0 || PyUnicode_Check(object.ptr())) return false;
  const nb::object rank = optional_attribute(object, "ndim");
  return rank.is_valid() ? nb::cast<int>(rank) > 0 : optional_attribute(object, "__len__").is_valid();
}

// Fails for the pending Python error, which passes unchanged unless it is a refusal of the argument.
[[noreturn]] void fail_conversion(nb::handle object, const char* name, const char* expected) {
  try {
    throw nb::python_error();
  } catch (const nb::python_error& error) {
    if (!is_refusal(error)) throw;
  }
  fail_type(object, name, expected);
}

// An array's own library would read its value without checking that it has memory.
void check_single(Call& call, nb::handle object, const char* name, const char* expected) {
  if (ArrayKind::of(object) == nullptr) return;
  const std::optional<Tensor> tensor = call.read_as_it_is(object, name);
  if (tensor && tensor->size() != 1) fail_type(object, name, expected);
}

}  // namespace

double to_number(Call& call, nb::handle object, const char* name) {
  check_single(call, object, name, "a number");
  const double number = PyFloat_AsDouble(object.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) fail_conversion(object, name, "a number");
  return number;
}

std::int64_t to_integer(Call& call, nb::handle object, const char* name) {
  check_single(call, object, name, "an integer");
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (integer == -1 && PyErr_Occurred() != nullptr) fail_conversion(object, name, "an integer");
  if (overflow != 0) fail(ErrorKind::value, name, " does not fit in 64 bits");
  return integer;
}

bool to_flag(Call& call, nb::handle object, const char* name) {
  if (PyBool_Check(object.ptr())) return object.ptr() == Py_True;
  if (PyUnicode_Check(object.ptr())) fail_type(object, name, "True or False");
  check_single(call, object, name, "True or False");
  const int truth = PyObject_IsTrue(object.ptr());
  if (truth < 0) fail_conversion(object, name, "True or False");
  return truth != 0;
}

DType dtype_named(std::string_view name) {
  for (int i = 0; i <= static_cast<int>(DType::uint64); ++i) {
    if (name_of(static_cast<DType>(i)) == name) return static_cast<DType>(i);
  }
  fail(ErrorKind::type, name, " is not supported");
}

DType to_dtype(nb::handle object, const char* name) {
  nb::object text;
  try {
    text = imported<"sumexp._inputs", "dtype_name">()(object);
  } catch (const nb::python_error& error) {
    if (!is_refusal(error, "dtype_name")) throw;
    fail_type(object, name, "a dtype");
  }
  try {
    return dtype_named(nb::cast<std::string_view>(text));
  } catch (const Error& error) {
    fail(error.kind(), name, " ", error.what());
  }
}

Reduction to_reduction(nb::handle object) {
  std::string_view name;
  nb::try_cast(object, name);
  const auto* found = std::ranges::find(kReductions, name);
  if (found != kReductions.end()) return static_cast<Reduction>(found - kReductions.begin());
  fail(ErrorKind::value, "reduction must be 'mean', 'sum' or 'none', not ", nb::repr(object).c_str());
}

int to_axis(Call& call, nb::handle object, const char* name) {
  if (object.is_none()) fail(ErrorKind::value, "exactly one axis is needed, not None");
  const Dims axes = to_dims(call, object, name);
  if (axes.size() != 1) fail(ErrorKind::value, "exactly one axis is needed, not ", axes);
  if (!std::in_range<int>(axes[0])) throw Error(ErrorKind::index, text_of("axis ", axes[0], " is out of range"), true);
  return static_cast<int>(axes[0]);
}

Window to_window(Call& call, nb::handle object, const char* name) {
  if (!is_sequence(object) || nb::len(object) != 2) fail_type(object, name, "a pair (left, right)");
  const auto side = [&](const nb::object& given) {
    return given.is_none() ? std::nullopt : std::optional(to_integer(call, given, "a side of window"));
  };
  return {side(object[0]), side(object[1])};
}

Dims to_dims(Call& call, nb::handle object, const char* name) {
  if (!is_sequence(object)) return {to_integer(call, object, name)};
  Dims dims;
  for (const nb::handle item : object) {
    if (dims.size() == kMaxRank) fail(ErrorKind::value, name, " has more than ", kMaxRank, " entries");
    dims.push_back(to_integer(call, item, name));
  }
  return dims;
}

}  // namespace sumexp::python
