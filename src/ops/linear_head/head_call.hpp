#pragma once

#include <memory>

#include "head/sweep.hpp"
#include "table/operation.hpp"

// What all operations of a linear head share. Each loss is a subclass, from which the templates below make its three
// definitions.
namespace sumexp {

inline Operand operand_of(const Numbers& numbers) {
  return numbers.array() != nullptr ? Operand(*numbers.array()) : Operand(numbers.number());
}

class HeadCall {
 public:
  HeadCall() = default;
  HeadCall(LinearHead head, HeadWanted wanted) : head(std::move(head)), wanted(wanted) {}
  HeadCall(HeadCall&&) = delete;
  virtual ~HeadCall() = default;

  LinearHead head{table::unset(), table::unset()};
  HeadWanted wanted = {};
  // For the backward form.
  View grad = table::unset();
  std::optional<View> entropy_grad = {};
  HeadSaved saved = {};

 protected:
  // How the tokens' values become the loss.
  struct Reducing {
    Reduction reduction = Reduction::none;
    std::optional<Numbers> normalizer = {};
  };

  [[nodiscard]] virtual Reducing reducing() const { return {}; }
  [[nodiscard]] virtual const Numbers& temperature() const = 0;
  // Of the values, after the tokens' own.
  [[nodiscard]] virtual Dims further_sizes() const { return {}; }
  [[nodiscard]] virtual const LinearHead* teacher() const { return nullptr; }
  // Whether a logit's gradient is at most about the inverse of the temperature.
  [[nodiscard]] virtual bool has_bounded_gradient() const { return true; }
  // Drops the ignored tokens.
  virtual void choose(KeptTokens& tokens, std::int64_t work) const = 0;
  [[nodiscard]] virtual std::unique_ptr<HeadLoss> loss_of(const KeptTokens& tokens) const = 0;

  void list_operands(const table::Visitor& each);
  void list_wanted(const table::Visitor& each, int revision);
  void list_saved(const table::Visitor& each);
  // Without an array's values, since only those of the kept tokens count. Their chunks check them.
  [[nodiscard]] Numbers temperature_to_check() const;
  void check_wanted() const;
  // That the forward pass can give the wanted gradients, in their final form.
  void check_early() const;

  [[nodiscard]] DType accumulator() const { return accumulator_for(product_dtype(head)); }
  // One value a token, or a scalar if they are reduced.
  [[nodiscard]] table::ShapeRule rule_for_tokens(bool may_be_reduced) const;
  void declare_gradients(table::Results& results, bool is_early) const;

  // With `gives_gradients`, they follow the values among the results, for an upstream gradient of 1.
  void run_forward(const Context& context, table::Results& results, bool gives_gradients) const;
  void run_backward(const Context& context, table::Results& results) const;

 private:
  [[nodiscard]] bool is_reduced() const { return reducing().reduction != Reduction::none; }
  [[nodiscard]] bool commutes_with_upstream() const;
  [[nodiscard]] bool takes_early() const;
  [[nodiscard]] KeptTokens kept_tokens(const Context& context) const;
  [[nodiscard]] Numbers divisor(const KeptTokens& tokens) const;
  [[nodiscard]] Tensor temperature_gradient(const KeptTokens& tokens, HeadLoss& loss,
                                            const std::optional<Tensor>& states) const;
  void scale_early(const Context& context, table::Results& results) const;
};

HeadSaved saved_in(const table::Results& results);
HeadGradients gradients_in(table::Results results, const HeadWanted& wanted);

inline constexpr std::array kLearned = {"hidden", "weight", "bias", "temperature"};

// `Call` has `list_loss(each)`, `check_loss(context, with_grads)` and `infer_values(results)`.
template <class Call, const table::Traits& kOwnTraits>
struct HeadForward : Call {
  static constexpr table::Traits kTraits = kOwnTraits;
  using Call::Call;

  void list(const table::Visitor& each, int revision_of_wanted = table::kInternal) {
    this->list_operands(each);
    this->list_loss(each);
    this->list_wanted(each, revision_of_wanted);
  }
  Context check(const Context& context, bool with_grads = false) const {
    this->check_loss(context, with_grads);
    this->check_wanted();
    return context;
  }
  void infer(table::Results& results) const { this->infer_values(results); }
  void run(const Context& context, table::Results& results) const { this->run_forward(context, results, false); }
};

// For a traced graph, which cannot hide what it saves: the values, and then the wanted gradients for an upstream of 1.
template <class Call, const table::Traits& kOwnTraits>
struct HeadWithGradients : HeadForward<Call, kOwnTraits> {
  using Forward = HeadForward<Call, kOwnTraits>;

  void list(const table::Visitor& each) { Forward::list(each, 1); }
  Context check(const Context& context) const {
    this->check_early();
    return Forward::check(context);
  }
  void infer(table::Results& results) const {
    this->infer_values(results);
    this->declare_gradients(results, true);
  }
  void run(const Context& context, table::Results& results) const { this->run_forward(context, results, true); }
};

// Its results are the wanted gradients.
template <class Call, const table::Traits& kOwnTraits>
struct HeadBackward : HeadForward<Call, kOwnTraits> {
  using Forward = HeadForward<Call, kOwnTraits>;
  using Forward::Forward;

  void list(const table::Visitor& each) {
    each({"grad", &this->grad, table::Role::upstream});
    if constexpr (Call::kHasEntropy) each({"entropy_grad", &this->entropy_grad, table::Role::upstream});
    Forward::list(each, 1);
    this->list_saved(each);
  }
  Context check(const Context& context) const { return Forward::check(context, true); }
  void infer(table::Results& results) const { this->declare_gradients(results, false); }
  void run(const Context& context, table::Results& results) const { this->run_backward(context, results); }

  HeadGradients gradients(const View& grad, const HeadSaved& saved, const Context& context) {
    this->grad = grad;
    this->saved = saved;
    return gradients_in(table::call(*this, context), this->wanted);
  }
};

}  // namespace sumexp
