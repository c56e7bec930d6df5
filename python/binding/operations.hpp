#pragma once

#include "binding/arguments.hpp"

namespace sumexp::python {

const table::Operation& operation_named(nb::handle name);

// Those that are not internal, with their defaults.
inline void list_parameters(const table::Operation& operation, const table::Visitor& each) {
  operation.with_call([&](table::AnyCall& call) {
    call.list([&](const table::Parameter& parameter) {
      if (parameter.revision != table::kInternal) each(parameter);
    });
  });
}

// Reads a call of an operation, and gives it to `body(call, target, results)`. Errors get the operation's name.
template <class Body>
void with_arguments(nb::handle name, const nb::tuple& arguments, nb::handle out, nb::handle internal, Body&& body) {
  const table::Operation& operation = operation_named(name);
  Call call(operation.name_in_errors, arguments, out);
  const auto read = [&](table::AnyCall& target) {
    read_arguments(call, target, arguments, internal);
    const std::optional<View> given = call.read_out();
    const Context context = call.context();
    table::Results results(context, given);
    body(call, target, results);
  };
  named(operation.name_in_errors, [&] { operation.with_call(std::cref(read)); });
}

}  // namespace sumexp::python
