#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>

#include "sumexp/dims.hpp"

// Python objects that the binding looks up or builds on every call.
namespace sumexp::python {

namespace nb = nanobind;

template <std::size_t kSize>
struct Literal {
  constexpr Literal(const char (&text)[kSize]) { std::copy_n(text, kSize, letters.begin()); }

  std::array<char, kSize> letters{};
};

// An attribute of a module, imported at first use and never released.
template <Literal kModule, Literal kName>
nb::handle imported() {
  static nb::handle found;  // set apart from its initialisation, whose lock could deadlock with the GIL
  if (!found.is_valid())
    found = nb::getattr(nb::module_::import_(kModule.letters.data()), kName.letters.data()).release();
  return found;
}

template <Literal kText>
nb::handle interned() {
  static const nb::handle text = PyUnicode_InternFromString(kText.letters.data());
  return text;
}

// Each of `dims` times `scale`.
inline nb::tuple to_tuple(const Dims& dims, std::int64_t scale = 1) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(dims.size()));
  for (int d = 0; d < dims.size(); ++d) PyTuple_SET_ITEM(tuple.ptr(), d, PyLong_FromLongLong(dims[d] * scale));
  return tuple;
}

}  // namespace sumexp::python
