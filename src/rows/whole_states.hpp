#pragma once

#include "rows/row_call.hpp"
#include "sumexp/distillation.hpp"

namespace sumexp {

// The states of the call's rows, from the states of their `parts` or else from their places, joined with those of any
// other shards.
Tensor whole_states(RowCall call, const std::optional<View>& parts, const GatherStates& gather);

}  // namespace sumexp
