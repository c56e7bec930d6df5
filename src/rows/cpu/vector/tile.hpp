#pragma once

#include <cstdint>
#include <type_traits>

#include "rows/state.hpp"
#include "runtime/cpu/vector/lookahead.hpp"
#include "runtime/cpu/vector/math.hpp"
#include "runtime/cpu/vector/transpose.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// The structs of ops/ are sets of values. For a block of rows, each field is a line of a Plane, indexed by row.
template <class Fields, class V>
inline constexpr int kFieldsOf = sizeof(Fields) / sizeof(V);

// Fields are addressed one by one, since a bit_cast of the whole would go through memory.
template <class Fields, class V, class Read>
SUMEXP_INLINE Fields gather_fields(Read read) {
  Fields fields;
#pragma GCC unroll 16
  for (int i = 0; i < kFieldsOf<Fields, V>; ++i) reinterpret_cast<V*>(&fields)[i] = read(i);
  return fields;
}

template <class V, class Fields, class Write>
SUMEXP_INLINE void scatter_fields(const Fields& fields, Write write) {
#pragma GCC unroll 16
  for (int i = 0; i < kFieldsOf<Fields, V>; ++i) write(i, reinterpret_cast<const V*>(&fields)[i]);
}

// The same struct with each field in all lanes.
template <template <class> class Fields, class T>
SUMEXP_INLINE Fields<Vector<T>> in_all_lanes(const Fields<T>& fields) {
  return gather_fields<Fields<Vector<T>>, Vector<T>>(
      [&](int i) SUMEXP_INLINE_LAMBDA { return Vector<T>(reinterpret_cast<const T*>(&fields)[i]); });
}

// The fields of one row in all lanes, or of neighbouring rows, one a lane.
template <class Fields, bool kOneRow, class T>
SUMEXP_INLINE Fields load_fields(Plane<T> plane, int row) {
  using V = Vector<std::remove_const_t<T>>;
  return gather_fields<Fields, V>(
      [&](int i) SUMEXP_INLINE_LAMBDA { return kOneRow ? V(plane.line(i)[row]) : load(plane.line(i) + row); });
}

template <class T, class Fields>
SUMEXP_INLINE void store_fields(const Fields& fields, Plane<T> plane, int row) {
  scatter_fields<Vector<T>>(fields,
                            [&](int i, Vector<T> value) SUMEXP_INLINE_LAMBDA { store(value, plane.line(i) + row); });
}

// Some places of some rows, in the accumulator's type. A line of its planes is a row if vectors run along rows.
// Otherwise it is a place.
template <class T>
struct Tile {
  int rows = 0;
  int places = 0;
  Plane<const T> keys;
  Plane<const T> first;
  Plane<const T> second;
  Plane<const T> keep;   // zero at hidden places
  Plane<const T> slope;  // of the cap
  Plane<T> weights;      // if present, the fold leaves them here and emitting takes them
  Plane<T> out;
  Lookaheads fold_ahead;
  Lookaheads emit_ahead;

  // One value a row.
  Plane<T> inputs;                 // ops::RowInputs
  const T* gains = {};             // that the keys still lack
  const ops::Range* visible = {};  // if vectors run along rows
  const T* target = {};            // a place of the tile, or -1

  const T* weight_peaks = {};  // under which the weights were taken, unless the row's own

  const ops::Constants<T>* constants = {};
};

}  // namespace sumexp::host::SUMEXP_TARGET
