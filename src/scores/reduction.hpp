#pragma once

#include <optional>

#include "rows/row_call.hpp"
#include "sumexp/losses.hpp"

// How the losses of a call's rows become their sum or mean.
namespace sumexp {

void read_normalizer(RowCall& call, const Numbers& normalizer, Reduction reduction);

// Makes the call divide by the number of its rows, or by the weight of their targets. It returns that weight, which the
// call reads when it runs.
[[nodiscard]] std::optional<Tensor> divide_by_count(RowCall& call);

// Sums the dense `losses`, and divides as the call does.
void sum_losses(RowCall& call, const View& losses, const View& result, bool has_normalizer);

}  // namespace sumexp
