#pragma once

#include <cstdint>
#include <optional>

#include "rows/row_call.hpp"

// Checks the options that say what a row's scores are, and puts them into a call.
namespace sumexp {

void read_scaling(RowCall& call, const Numbers& temperature, const std::optional<double>& softcap);
void read_scores(RowCall& call, const SoftmaxOptions& options);

// Class indices, one a row. The call's settings already have the classes and the index to ignore.
void read_targets(RowCall& call, const View& target);

}  // namespace sumexp
