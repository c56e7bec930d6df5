#include "support/shards.hpp"

namespace sumexp::test {

RandomShards::RandomShards(Scenario& scenario, const RandomRows& rows)
    : scenario_(scenario), rows_(rows), cuts_{0, rows.width()} {
  if (scenario.chance(0.7)) return;
  for (std::int64_t left = scenario.integer(1, 4); left > 0; --left) {
    cuts_.push_back(scenario.note("cut", scenario.integer(0, rows.width())));
  }
  std::sort(cuts_.begin(), cuts_.end());
  chosen_ = scenario.note("slice", static_cast<int>(scenario.integer(0, std::ssize(cuts_) - 2)));
}

void RandomShards::exchange(const StateCall& own, const StateCall& merge) {
  if (cuts_.size() == 2) return;
  const auto stack = [&](int count, const StateCall& call) {
    Values stacked;
    Dims shape;
    for (int slice = 0; slice < count; ++slice) {
      const Values state = scenario_.run([&](const Context& context) {
        const Tensor result = call(slice, {cuts_[slice], rows_.width(), states_}, context);
        shape = result.shape();
        return std::vector{result};
      })[0];
      stacked.insert(stacked.end(), state.begin(), state.end());
    }
    shape.insert(0, count);
    states_ = scenario_.keep(Array(scenario_.device(), rows_.rule.accumulator, shape, stacked));
  };
  stack(static_cast<int>(cuts_.size()) - 1, own);
  if (scenario_.note("merged beforehand", scenario_.chance(0.3))) stack(1, merge);
}

void RandomShards::exchange_logprobs(const View& target, LogprobOptions& options) {
  const auto through = [&](auto function) {
    return [&, function](int slice, const Shard& own, const Context& context) {
      options.shard = own;
      options.mask = mask(slice);
      return function(slice_of(*rows_.x, slice), target, options, context);
    };
  };
  exchange(through(token_logprobs_state), through(merge_token_logprobs_states));
  options.shard = shard();
  options.mask = mask();
}

std::optional<Shard> RandomShards::shard() const {
  if (cuts_.size() == 2) return {};
  return Shard{cuts_[chosen_], rows_.width(), states_};
}

View RandomShards::slice_of(const View& whole, int slice) const {
  Dims shape = whole.shape();
  shape[rows_.axis] = cuts_[slice + 1] - cuts_[slice];
  return whole.restrided(shape, whole.strides(), cuts_[slice] * whole.strides()[rows_.axis]);
}

std::optional<View> RandomShards::mask(int slice) const {
  if (!rows_.options.mask) return {};
  return slice_of(rows_.options.mask->broadcast_to(rows_.shape), slice);
}

std::vector<Bounded> RandomShards::slice_of(const std::vector<Bounded>& whole) const {
  const Dims strides = View::c_strides(rows_.shape);
  std::vector<Bounded> slice;
  for (const std::int64_t offset : offsets_of(slice_of(*rows_.x).shape(), strides)) {
    slice.push_back(whole[offset + cuts_[chosen_] * strides[rows_.axis]]);
  }
  return slice;
}

}  // namespace sumexp::test
