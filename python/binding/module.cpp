#include "binding/module.hpp"

#include <vector>

#include "binding/torch_kind.hpp"
#include "sumexp/error.hpp"

namespace sumexp::python {
namespace {

auto& bindings() {
  static std::vector<void (*)(nb::module_&)> all;
  return all;
}

nb::handle class_of(const Error& error) {
  switch (error.kind()) {
    case ErrorKind::value: return PyExc_ValueError;
    case ErrorKind::type: return PyExc_TypeError;
    case ErrorKind::memory: return PyExc_MemoryError;
    case ErrorKind::runtime: return PyExc_RuntimeError;
    case ErrorKind::index: break;
  }
  // NumPy's users catch a bad axis as a ValueError and PyTorch's as an IndexError. This class is both.
  return error.is_about_axis() ? imported<"numpy.exceptions", "AxisError">() : PyExc_IndexError;
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // The mark lets sumexp.torch tell a refused call from, say, a signal handler's error of the same class.
    const nb::object raised = class_of(error)(error.what());
    raised.attr("is_from_sumexp") = true;
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

void define_module(nb::module_& module) {
  nb::register_exception_translator(translate);
  const nb::exception<TensorWithoutMemory> registered(module, "TensorWithoutMemory", PyExc_TypeError);
  for (const auto define : bindings()) define(module);
}

}  // namespace

Bindings::Bindings(void (*define)(nb::module_&)) noexcept { bindings().push_back(define); }

}  // namespace sumexp::python

NB_MODULE(_core, module) { sumexp::python::define_module(module); }
