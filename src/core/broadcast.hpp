#pragma once

#include "sumexp/view.hpp"

namespace sumexp {

// The shape that both broadcast to, less the last `ignored` dimensions of each. Throws, naming both, if there is none.
Dims broadcast_shapes(const Dims& a, const Dims& b, int ignored = 0);

// The view with each of its first `dimensions` cut to size 1 where it has stride 0.
View without_repeats(const View& view, int dimensions);

}  // namespace sumexp
