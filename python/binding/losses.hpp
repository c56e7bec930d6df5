#pragma once

#include "binding/call.hpp"
#include "sumexp/losses.hpp"

namespace sumexp::python {

// Each reads one argument for each field, in their order, up to `shard`.
LossOptions read_loss_options(Call& call);
LogprobOptions read_logprob_options(Call& call);

// The log-probabilities, or a pair of them and the entropies.
nb::object wrap_logprobs(Call& call, const TokenLogprobs& result);

}  // namespace sumexp::python
