#include "binding/module.hpp"

#include <nanobind/stl/string_view.h>

#include <string_view>
#include <unordered_map>
#include <vector>

#include "binding/call.hpp"
#include "binding/torch_kind.hpp"
#include "sumexp/error.hpp"

namespace sumexp::python {
namespace {

auto& kernels() {
  static std::unordered_map<std::string_view, Kernel> by_name;
  return by_name;
}

auto& definitions() {
  static std::vector<void (*)(nb::module_&)> all;
  return all;
}

// A program gives the same few string objects again and again.
const Kernel& kernel_named(nb::handle name) {
  static std::unordered_map<PyObject*, const Kernel*> by_identity;
  if (const auto found = by_identity.find(name.ptr()); found != by_identity.end()) return *found->second;
  const auto found = kernels().find(nb::cast<std::string_view>(name));
  if (found == kernels().end()) throw nb::key_error("no kernel has this name");
  by_identity.emplace(PyUnicode_InternFromString(found->second.name), &found->second);
  return found->second;
}

nb::object run_kernel(nb::handle name, const nb::tuple& arguments) {
  const Kernel& kernel = kernel_named(name);
  Call call(kernel.name, arguments);
  return kernel.body(call);
}

nb::object run(nb::handle name, const nb::tuple& arguments) {
  const TorchLayer layer = torch_layer_for(arguments);
  if (layer == TorchLayer::autograd) return imported<"sumexp._torch", "record">()(name, arguments);
  if (layer == TorchLayer::none) {
    try {
      return run_kernel(name, arguments);
    } catch (const TensorWithoutMemory&) {  // NOLINT(bugprone-empty-catch): PyTorch's dispatcher may still take it
    }
  }
  check_before_dispatch(name, arguments);
  return imported<"sumexp._torch", "dispatch">()(name, arguments);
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
  const bool is_axis = std::string_view(error.what()).find(": axis ") != std::string_view::npos;
  return is_axis ? imported<"numpy.exceptions", "AxisError">() : PyExc_IndexError;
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
  module.def("run", run, nb::call_guard<InCall>());
  module.def("run_kernel", run_kernel, nb::call_guard<InCall>());
  for (const auto define : definitions()) define(module);
}

}  // namespace

Kernel::Kernel(const char* name, Body body) noexcept : name(name), body(body) { kernels().emplace(name, *this); }

Definitions::Definitions(void (*define)(nb::module_&)) noexcept { definitions().push_back(define); }

}  // namespace sumexp::python

NB_MODULE(_core, module) { sumexp::python::define_module(module); }
