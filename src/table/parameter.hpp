#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <variant>

#include "core/description.hpp"
#include "sumexp/elementwise.hpp"
#include "sumexp/linear_head.hpp"

namespace sumexp::table {

// How an argument relates to the rows of a call. Front ends batch, shard and differentiate by it.
enum class Role : std::uint8_t {
  plain,         // has the input's leading dimensions
  scores,        // holds rows of scores; the axis refers to the first such parameter
  upstream,      // is the gradient in a result of the forward call
  broadcast,     // broadcasts to the input
  mask,          // broadcasts to the input, and says which places are visible
  per_row,       // is a number, or has one for each row
  shared,        // serves all rows
  picks_second,  // a flag that makes a backward operation give the second of its two gradients
};

// Where a call keeps an argument. What lies there at first is the default.
using Field =
    std::variant<View*, std::optional<View>*, std::optional<Tensor>*, Numbers*, std::optional<Numbers>*, Operand*,
                 Axes*, int*, std::int64_t*, Dims*, double*, std::optional<double>*, bool*, Reduction*, DType*,
                 std::optional<DType>*, std::optional<Window>*, std::optional<Shard>*, std::optional<HeadShard>*>;

// Saved programs pass arguments by position, so a parameter goes after all those of earlier revisions, and the order
// within a released revision stays. No saved program has an internal one.
inline constexpr int kInternal = 0;

struct Parameter {
  const char* name;
  Field field;
  Role role = Role::plain;
  int revision = 1;
};

using Visitor = std::function<void(const Parameter&)>;

// The first value of a required array.
inline const View& unset() {
  static const View view = description(DType::float32, {}, {}, cpu());
  return view;
}

// Null for an argument that is no array.
const View* array_in(const Field& field);

}  // namespace sumexp::table
