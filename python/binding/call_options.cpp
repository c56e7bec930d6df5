// The half of Call that reads arguments other than arrays.
#include <nanobind/stl/string_view.h>

#include <utility>

#include "binding/call.hpp"
#include "core/convert.hpp"

namespace sumexp::python {
namespace {

// A 0-d array has the protocol, but no length.
bool is_sequence(nb::handle object) {
  if (PyTuple_Check(object.ptr()) || PyList_Check(object.ptr())) return true;
  if (PySequence_Check(object.ptr()) == 0 || PyUnicode_Check(object.ptr())) return false;
  const nb::object rank = optional_attribute(object, "ndim");
  return rank.is_valid() ? nb::cast<int>(rank) > 0 : optional_attribute(object, "__len__").is_valid();
}

double only_value(const View& view) {
  return visit(view.dtype(), [&]<class T>(T) { return convert<double>(*static_cast<const T*>(view.data())); });
}

}  // namespace

nb::handle Call::peek() const {
  if (!has_next()) fail(ErrorKind::type, "too few arguments");
  return PyTuple_GET_ITEM(arguments_.ptr(), taken_);
}

nb::handle Call::next() {
  const nb::handle argument = peek();
  ++taken_;
  return argument;
}

void Call::fail_type(nb::handle object, const char* role, const char* expected) const {
  const auto shown = nb::steal<nb::str>(PyUnicode_FromFormat("%.60R", object.ptr()));
  if (!shown.is_valid()) throw nb::python_error();
  fail(ErrorKind::type, role, " must be ", expected, ", not ", shown.c_str());
}

void Call::fail_conversion(nb::handle object, const char* role, const char* expected) const {
  try {
    throw nb::python_error();
  } catch (const nb::python_error& error) {
    if (!is_refusal(error)) throw;
  }
  fail_type(object, role, expected);
}

// An array's own library would read its value without checking that it has memory.
void Call::check_single(nb::handle object, const char* role, const char* expected) {
  if (ArrayKind::of(object) == nullptr) return;
  const std::optional<Tensor> tensor = read_as_it_is(object, role);
  if (tensor && tensor->size() != 1) fail_type(object, role, expected);
}

double Call::to_number(nb::handle object, const char* role) {
  check_single(object, role, "a number");
  const double number = PyFloat_AsDouble(object.ptr());
  if (number == -1 && PyErr_Occurred() != nullptr) fail_conversion(object, role, "a number");
  return number;
}

std::int64_t Call::to_integer(nb::handle object, const char* role) {
  check_single(object, role, "an integer");
  int overflow = 0;
  const std::int64_t integer = PyLong_AsLongLongAndOverflow(object.ptr(), &overflow);
  if (integer == -1 && PyErr_Occurred() != nullptr) fail_conversion(object, role, "an integer");
  if (overflow != 0) fail(ErrorKind::value, role, " does not fit in 64 bits");
  return integer;
}

Numbers Call::numbers(const char* role) {
  const nb::handle object = next();
  if (PyFloat_Check(object.ptr()) || PyLong_Check(object.ptr())) return to_number(object, role);
  const View view = read_plain(object, role).view;
  // A scalar on the host serves a call on any device.
  if (view.rank() == 0 && !view.device().is_cuda()) return only_value(view);
  return view;
}

bool Call::flag(const char* role) {
  const nb::handle object = next();
  if (PyUnicode_Check(object.ptr())) fail_type(object, role, "True or False");
  check_single(object, role, "True or False");
  const int truth = PyObject_IsTrue(object.ptr());
  if (truth < 0) fail_conversion(object, role, "True or False");
  return truth != 0;
}

DType Call::dtype(const char* role) {
  const nb::handle object = next();
  nb::object name;
  try {
    name = imported<"sumexp._inputs", "dtype_name">()(object);
  } catch (const nb::python_error& error) {
    if (!is_refusal(error, "dtype_name")) throw;
    fail_type(object, role, "a dtype");
  }
  const auto text = nb::cast<std::string_view>(name);
  for (int i = 0; i <= static_cast<int>(DType::uint64); ++i) {
    if (name_of(static_cast<DType>(i)) == text) return static_cast<DType>(i);
  }
  fail(ErrorKind::type, role, " ", text, " is not supported");
}

int Call::axis(const char* role) {
  if (peek().is_none() || is_sequence(peek())) {
    const Axes given = axes(role);
    if (!given.list) fail(ErrorKind::value, "exactly one axis is needed, not None");
    if (given.list->size() != 1) fail(ErrorKind::value, "exactly one axis is needed, not ", *given.list);
    return narrow_axis((*given.list)[0]);
  }
  return narrow_axis(integer(role));
}

int Call::narrow_axis(std::int64_t axis) const {
  if (!std::in_range<int>(axis)) fail(ErrorKind::index, "axis ", axis, " is out of range");
  return static_cast<int>(axis);
}

Axes Call::axes(const char* role) { return Axes(optional(&Call::dims, role)); }

Dims Call::dims(const char* role) {
  const nb::handle object = next();
  if (!is_sequence(object)) return {to_integer(object, role)};
  Dims dims;
  for (const nb::handle item : object) {
    if (dims.size() == kMaxRank) fail(ErrorKind::value, role, " has more than ", kMaxRank, " entries");
    dims.push_back(to_integer(item, role));
  }
  return dims;
}

}  // namespace sumexp::python
