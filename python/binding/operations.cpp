// Calls of the table's operations.
#include "binding/operations.hpp"

#include <nanobind/stl/string_view.h>

#include <unordered_map>

#include "binding/module.hpp"
#include "binding/torch_kind.hpp"

namespace sumexp::python {
namespace {

nb::object wrap(Call& call, table::Results& results) {
  if (results.count() == 1) return results.is_given() ? call.written() : call.wrap(results[0]);
  auto several = nb::steal<nb::tuple>(PyTuple_New(results.count()));
  for (int i = 0; i < results.count(); ++i) PyTuple_SET_ITEM(several.ptr(), i, call.wrap(results[i]).release().ptr());
  return several;
}

// One result stands alone, and several make a tuple. With `internal` arguments, it is paired with a dict of what it
// saved.
nb::object execute(nb::handle name, const nb::tuple& arguments, nb::handle out, nb::handle internal) {
  nb::object result;
  with_arguments(name, arguments, out, internal, [&](Call& call, table::AnyCall& target, table::Results& results) {
    call.run([&] { target.run(results); });
    result = wrap(call, results);
    if (internal.is_none()) return;
    nb::dict saved;
    for (const auto& [key, tensor] : results.saved) saved[key] = tensor ? call.wrap(*tensor) : nb::none();
    result = nb::make_tuple(result, saved);
  });
  return result;
}

// The same, but through as much of PyTorch as must see the call.
nb::object run(nb::handle name, const nb::tuple& arguments, nb::handle out) {
  const TorchLayer layer = torch_layer_for(arguments, out);
  if (layer == TorchLayer::autograd) return imported<"sumexp._torch.routing", "record">()(name, arguments, out);
  if (layer == TorchLayer::none) {
    try {
      return execute(name, arguments, out, nb::none());
    } catch (const TensorWithoutMemory&) {  // NOLINT(bugprone-empty-catch): PyTorch's dispatcher may still take it
    }
  }
  const table::Operation& operation = operation_named(name);
  named(operation.name_in_errors, [&] {
    std::size_t next = 0;
    list_parameters(operation, [&](const table::Parameter& parameter) {
      if (next < arguments.size()) check_before_dispatch(arguments[next++], parameter.name, false);
    });
    check_before_dispatch(out, "out", true);
  });
  return imported<"sumexp._torch.routing", "dispatch">()(name, arguments, out);
}

const Bindings kOperations([](nb::module_& module) {
  module.def("run", run, nb::arg(), nb::arg(), nb::arg("out") = nb::none(), nb::call_guard<InCall>());
  module.def("execute", execute, nb::arg(), nb::arg(), nb::arg("out") = nb::none(), nb::arg("internal") = nb::none(),
             nb::call_guard<InCall>());
});

}  // namespace

// A program gives the same few string objects again and again.
const table::Operation& operation_named(nb::handle name) {
  static std::unordered_map<PyObject*, const table::Operation*> by_identity;
  if (const auto found = by_identity.find(name.ptr()); found != by_identity.end()) return *found->second;
  const auto text = nb::cast<std::string_view>(name);
  const auto found = std::ranges::find(table::operations(), text, &table::Operation::name);
  if (found == table::operations().end()) throw nb::key_error("no operation has this name");
  by_identity.emplace(PyUnicode_InternFromString(found->name), &*found);
  return *found;
}

}  // namespace sumexp::python
