#pragma once

#include "support/random_rows.hpp"

namespace sumexp::test {

// A random cut of the vocabulary into slices, or none, which acts out what the holders of the slices would do.
class RandomShards {
 public:
  using StateCall = std::function<Tensor(int slice, const Shard& shard, const Context& context)>;

  RandomShards(Scenario& scenario, const RandomRows& rows);

  // Has each slice's state taken by `own`, stacks them, and sometimes has `merge` join them.
  void exchange(const StateCall& own, const StateCall& merge);
  // The same for token_logprobs. It leaves `options` with the chosen slice's shard and mask.
  void exchange_logprobs(const View& target, LogprobOptions& options);

  // The slice that the test goes on with.
  [[nodiscard]] std::optional<Shard> shard() const;
  [[nodiscard]] View slice_of(const View& whole) const { return slice_of(whole, chosen_); }
  [[nodiscard]] View slice_of(const View& whole, int slice) const;
  [[nodiscard]] std::vector<Bounded> slice_of(const std::vector<Bounded>& whole) const;

  // The part of the rows' mask that goes with a slice.
  [[nodiscard]] std::optional<View> mask() const { return mask(chosen_); }
  [[nodiscard]] std::optional<View> mask(int slice) const;

 private:
  Scenario& scenario_;
  const RandomRows& rows_;
  std::vector<std::int64_t> cuts_;  // with both ends
  int chosen_ = 0;
  std::optional<View> states_;
};

}  // namespace sumexp::test
