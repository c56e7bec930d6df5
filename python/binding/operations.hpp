#pragma once

#include "binding/objects.hpp"
#include "table/operation.hpp"

namespace sumexp::python {

const table::Operation& operation_named(nb::handle name);

}  // namespace sumexp::python
