#pragma once

#include "sumexp/context.hpp"

namespace sumexp::python {

// Adds what `sumexp.explain` and `sumexp._testing.forced_plan` ask of the calls made under them.
void apply_planning(Context& context);

}  // namespace sumexp::python
