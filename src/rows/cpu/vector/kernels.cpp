#include "rows/cpu/vector/kernels.hpp"

#include "rows/row_ops.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

template <class Op, class T>
void start(const Tile<T>& tile, Plane<T> states) {
  const ops::Constants<Vector<T>> constants = in_all_lanes(*tile.constants);
  for (int row = 0; row < tile.rows; row += kLanes<T>) {
    const auto prior = load_fields<ops::State<typename Op::Prior, Vector<T>>, false>(states, row);
    store_fields(Op::start(prior, constants), states, row);
  }
}

template <class Op, class T>
void merge(const Tile<T>& tile, Plane<T> states, Plane<const T> others) {
  using State = ops::State<Op, Vector<T>>;
  for (int row = 0; row < tile.rows; row += kLanes<T>) {
    auto state = load_fields<State, false>(states, row);
    ops::merge(state, load_fields<State, false>(others, row),
               load_fields<ops::Scaling<Vector<T>>, false>(tile.inputs, row));
    store_fields(state, states, row);
  }
}

template <class Op, class T>
void finish(const Tile<T>& shared_tile, Plane<const T> states, Plane<T> finished) {
  using V = Vector<T>;
  const Tile<T> tile = shared_tile;
  const ops::Constants<V> constants = in_all_lanes(*tile.constants);
  for (int row = 0; row < tile.rows; row += kLanes<T>) {
    const auto state = load_fields<ops::State<Op, V>, false>(states, row);
    store_fields(Op::finish(state, load_fields<ops::RowInputs<V>, false>(tile.inputs, row), constants), finished, row);
  }
}

}  // namespace

template <class T>
Kernels<T> kernels_for(RowOp op, const Tiling& tiling) {
  return ops::visit(op, [&]<class Op>(Op) {
    static_assert(ops::State<Op, T>::kFields <= kMostStateFields);
    static_assert(kFieldsOf<typename Op::template Row<T>, T> <= kMostRowFields);
    Kernels<T> kernels{.state_fields = ops::State<Op, T>::kFields,
                       .prior_fields = 0,
                       .keeps_weights = kKeepsWeights<Op>,
                       .start = nullptr,
                       .fold = fold_kernel_for<T>(op, tiling),
                       .merge = merge<Op, T>,
                       .finish = finish<Op, T>,
                       .emit = emit_kernel_for<T>(op, tiling)};
    if constexpr (Op::kGiven > 0) {
      kernels.prior_fields = ops::State<typename Op::Prior, T>::kFields;
      kernels.start = start<Op, T>;
    }
    return kernels;
  });
}

template Kernels<float> kernels_for(RowOp, const Tiling&);
template Kernels<double> kernels_for(RowOp, const Tiling&);

}  // namespace sumexp::host::SUMEXP_TARGET
