#include "rows/cpu/vector/kernels.hpp"

#include "rows/row_ops.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

template <class T, class Fields>
SUMEXP_INLINE void store_fields(const Fields& fields, Plane<T> plane, int row) {
  scatter_fields<Vector<T>>(fields,
                            [&](int i, Vector<T> value) SUMEXP_INLINE_LAMBDA { store(value, plane.line(i) + row); });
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
    return Kernels<T>{
        ops::State<Op, T>::kFields,    kKeepsWeights<Op>, fold_kernel_for<T>(op, tiling), merge<Op, T>, finish<Op, T>,
        emit_kernel_for<T>(op, tiling)};
  });
}

template Kernels<float> kernels_for(RowOp, const Tiling&);
template Kernels<double> kernels_for(RowOp, const Tiling&);

}  // namespace sumexp::host::SUMEXP_TARGET
