#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "binding/interpreter.hpp"
#include "sumexp/dims.hpp"

// Python objects that the binding looks up or builds on every call.
namespace sumexp::python {

template <std::size_t kSize>
struct Literal {
  constexpr Literal(const char (&text)[kSize]) { std::copy_n(text, kSize, characters.begin()); }

  std::array<char, kSize> characters{};
};

// An attribute of a module, imported at first use and never released.
template <Literal kModule, Literal kName>
nb::handle imported() {
  static nb::handle found;  // set apart from its initialisation, whose lock could deadlock with the GIL
  if (!found.is_valid())
    found = nb::getattr(import_module(kModule.characters.data()), kName.characters.data()).release();
  return found;
}

template <Literal kText>
nb::handle interned() {
  static const nb::handle text = PyUnicode_InternFromString(kText.characters.data());
  return text;
}

// A null object if there is none. nanobind's hasattr and getattr would drop every other error too, even a Ctrl-C.
inline nb::object optional_attribute(nb::handle object, const char* name) {
  PyObject* const found = PyObject_GetAttrString(object.ptr(), name);
  if (found == nullptr) {
    if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw nb::python_error();
    PyErr_Clear();
  }
  return nb::steal(found);
}

// Whether compiled code refused an argument, directly or within `own_function` of ours. What a signal handler, a torch
// function mode or the caller's own method raises comes from another Python frame, and must pass unchanged.
inline bool is_refusal(const nb::python_error& error, std::string_view own_function = {}) {
  for (nb::object at = error.traceback(); at.is_valid() && !at.is_none(); at = at.attr("tb_next")) {
    if (nb::cast<nb::str>(at.attr("tb_frame").attr("f_code").attr("co_name")).c_str() != own_function) return false;
  }
  return std::ranges::any_of(
      std::array{PyExc_TypeError, PyExc_ValueError, PyExc_OverflowError, PyExc_BufferError, PyExc_RuntimeError},
      [&](PyObject* type) { return error.matches(type); });
}

inline Dims from_tuple(nb::handle values) {
  std::vector<std::int64_t> dims;
  for (const nb::handle value : values) dims.push_back(nb::cast<std::int64_t>(value));
  return Dims(dims);
}

// Each of `dims` times `scale`.
inline nb::tuple to_tuple(const Dims& dims, std::int64_t scale = 1) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(dims.size()));
  for (int d = 0; d < dims.size(); ++d) PyTuple_SET_ITEM(tuple.ptr(), d, PyLong_FromLongLong(dims[d] * scale));
  return tuple;
}

}  // namespace sumexp::python
