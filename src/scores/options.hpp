#pragma once

#include <cstdint>
#include <optional>

#include "rows/row_call.hpp"
#include "table/parameter.hpp"

// The options that say what a row's scores are: their names, their checks, and their places in a call.
namespace sumexp {

template <class Options>
void list_scaling(const table::Visitor& each, Options& options) {
  each({"temperature", &options.temperature, table::Role::per_row});
  each({"softcap", &options.softcap});
}
void list_scores(const table::Visitor& each, SoftmaxOptions& options);

// The setting for a cap: 0 for none.
double checked_softcap(const std::optional<double>& softcap, const char* name);
void read_mask(RowCall& call, const std::optional<View>& mask);
void read_scaling(RowCall& call, const Numbers& temperature, const std::optional<double>& softcap);
void read_scores(RowCall& call, const SoftmaxOptions& options);

// Class indices of this shape. The call's settings already have the classes and the index to ignore.
void check_targets(RowCall& call, const View& target, const Dims& shape);

}  // namespace sumexp
