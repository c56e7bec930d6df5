#include "rows/whole_states.hpp"

#include "rows/row_ops.hpp"
#include "runtime/devices.hpp"

namespace sumexp {

Tensor whole_states(RowCall call, const std::optional<View>& parts, const GatherStates& gather) {
  if (parts) call.read_states(*parts);
  Dims shape = call.row_shape();
  shape.push_back(ops::state_fields(call.task().problem.op));
  Tensor states = allocate(shape, View::c_strides(shape), call.accumulator(), call.device(), call.context());
  call.write_rows(kStatesOut, states);
  call.run();
  return gather && call.context().explanation == nullptr ? whole_states(call, gather(states), {}) : states;
}

}  // namespace sumexp
