#include "core/checks.hpp"
#include "ops/distillation/definition.hpp"
#include "ops/linear_head/head_call.hpp"
#include "rows/row_ops.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

using namespace table;

class HeadDistillation : public HeadLoss {
 public:
  HeadDistillation(const KeptTokens& tokens, const LinearHead& head, const LinearHead& teacher,
                   DistillationOptions options)
      : tokens_(tokens), context_(tokens.context()), head_(head), teacher_(teacher), options_(std::move(options)) {
    options_.reduction = Reduction::none;
    options_.normalizer.reset();
    if (const View* array = options_.temperature.array()) options_.temperature = View(tokens.take(*array));
    if (options_.keep) options_.keep = tokens.take_marks(*options_.keep);
  }

  [[nodiscard]] std::int64_t state_fields() const override { return ops::state_fields(row_ops().value().emit); }
  [[nodiscard]] std::optional<RowOps> row_ops() const override {
    return RowOps{RowOp::kl_divergence, divergence_for(options_.beta)};
  }
  [[nodiscard]] Tensor states(const HeadChunk& chunk) const override {
    return distillation_state(chunk.logits, chunk.teacher_logits.value(), over(chunk).options, shard_of(head_).gather,
                              context_);
  }
  [[nodiscard]] RowCall row_call(const HeadChunk& chunk) const override {
    const Distillation loss = over(chunk);
    RowCall call = loss.check(context_);
    call.fix_accumulator(loss.dtype());
    if (upstream) loss.read_grad(call, part(*upstream, chunk));
    return call;
  }
  void finish(const HeadChunk& chunk, bool with_values, const std::optional<View>& gradient) const override {
    RowCall call = row_call(chunk);
    over(chunk).run_into(call, with_values ? std::optional(part(values.value(), chunk)) : std::nullopt, gradient);
  }
  [[nodiscard]] Tensor temperature_gradient(const View& states) override;

 protected:
  [[nodiscard]] Distillation over(const HeadChunk& chunk) const {
    Distillation loss{chunk.logits, chunk.teacher_logits.value(), options_};
    if (const View* array = options_.temperature.array()) loss.options.temperature = part(*array, chunk);
    if (options_.keep) loss.options.keep = part(*options_.keep, chunk);
    if (chunk.shard && chunk.shard->states) loss.options.state = chunk.shard->states->select(0, 0);
    return loss;
  }

  const KeptTokens& tokens_;
  const Context& context_;

 private:
  const LinearHead& head_;
  const LinearHead& teacher_;
  DistillationOptions options_;
};

// Its values are the loss's derivatives in the temperature. Every score falls with that as -score / temperature, on
// both sides. A row's gradient adds up to 0, so log-probabilities can stand for the scores.
class TemperatureSlopes : public HeadDistillation {
 public:
  explicit TemperatureSlopes(const HeadDistillation& loss) : HeadDistillation(loss) {}

  [[nodiscard]] std::optional<RowOps> row_ops() const override { return std::nullopt; }
  void finish(const HeadChunk& chunk, bool /*with_values*/, const std::optional<View>& /*gradient*/) const override {
    const auto [student, teacher, options] = over(chunk);
    log_softmax(student, student, {.temperature = options.temperature, .softcap = options.softcap}, context_);
    log_softmax(teacher, teacher, {.temperature = options.temperature, .softcap = options.teacher_softcap}, context_);
    const Tensor minus_one = subtract(zeros({}, student.dtype(), student.device(), context_), 1, context_);
    // The teacher's side is the student's of the divergence with the other beta.
    const auto side = [&, keep = options.keep](const View& own, const View& other, double beta) {
      const Tensor gradient = distillation_loss_backward(
          minus_one, own, other, {.beta = beta, .keep = keep, .reduction = Reduction::none}, {}, context_);
      scale_elements(gradient, own, gradient, context_);
      return sum_to(gradient, {own.shape()[0], 1}, context_).select(1, 0);
    };
    const Tensor both = add(side(student, teacher, options.beta), side(teacher, student, 1 - options.beta), context_);
    copy_elements(divide_or_zero(both, operand_of(options.temperature), context_), part(values.value(), chunk),
                  context_);
  }
};

// The states do not give it, so it takes a sweep of its own, with room for a gradient beside both heads' logits.
Tensor HeadDistillation::temperature_gradient(const View& states) {
  TemperatureSlopes slopes(*this);
  Tensor found = slopes.values.emplace(empty({tokens_.count()}, states.dtype(), states.device(), context_));
  LinearHead head = head_;
  head.workspace_bytes -= head.workspace_bytes / 3;
  Sweep{true}.run(HeadOperands(head, tokens_, context_, &teacher_), slopes, context_);
  scale_elements(found, upstream.value(), found, context_);
  return found;
}

class DistillationCall : public HeadCall {
 public:
  DistillationCall() = default;
  DistillationCall(const LinearHead& head, const Teacher& teacher, DistillationOptions options,
                   const HeadWanted& wanted)
      : HeadCall(head, wanted), teacher_{teacher.hidden, teacher.weight, teacher.bias}, options_(std::move(options)) {}

 protected:
  static constexpr bool kHasEntropy = false;

  void list_loss(const Visitor& each) {
    each({"teacher_hidden", &teacher_.hidden});
    each({"teacher_weight", &teacher_.weight});
    each({"teacher_bias", &teacher_.bias});
    Distillation::list_options(each, options_);
  }
  void check_loss(const Context& context, bool with_grads) const {
    const View logits = check_head(head);
    const View teacher_logits = check_head(teacher_, "teacher_");
    check_device(teacher_.hidden, head.hidden.device(), "teacher_hidden");
    if (teacher_logits.shape() != logits.shape()) {
      fail(ErrorKind::value, "the teacher needs the student's tokens and classes, but its logits have shape ",
           teacher_logits.shape(), " and the student's ", logits.shape());
    }
    if (options_.axis != -1 || options_.state) fail(ErrorKind::value, "the options' axis and state must stay unset");
    if (wanted.temperature && head.shard)
      fail(ErrorKind::value, "over a sharded vocabulary, temperature cannot have a gradient");
    Distillation loss{logits, logits, options_};
    loss.options.temperature = temperature_to_check();
    RowCall call = loss.check(context);
    if (with_grads) loss.read_grad(call, grad);
  }
  void infer_values(Results& results) const { results.declare(rule_for_tokens(true)); }

  [[nodiscard]] Reducing reducing() const override { return {options_.reduction, options_.normalizer}; }
  [[nodiscard]] const Numbers& temperature() const override { return options_.temperature; }
  [[nodiscard]] const LinearHead* teacher() const override { return &teacher_; }
  [[nodiscard]] bool has_bounded_gradient() const override { return options_.beta < 1; }
  void choose(KeptTokens& tokens, std::int64_t work) const override {
    if (options_.keep) tokens.keep_marked(*options_.keep, 0, work);
  }
  [[nodiscard]] std::unique_ptr<HeadLoss> loss_of(const KeptTokens& tokens) const override {
    return std::make_unique<HeadDistillation>(tokens, head, teacher_, options_);
  }

 private:
  LinearHead teacher_{unset(), unset()};
  DistillationOptions options_ = {};
};

constexpr Traits kForward{"linear_distillation_loss", "linear_distillation_loss_backward", kLearned};
constexpr Traits kWithGradients{
    .name = "linear_distillation_loss_with_gradients", .has_several_results = true, .name_in_errors = kForward.name};
constexpr Traits kBackward{.name = kForward.backward, .has_several_results = true};

using Forward = HeadForward<DistillationCall, kForward>;
using Backward = HeadBackward<DistillationCall, kBackward>;

const Entries<Forward, HeadWithGradients<DistillationCall, kWithGradients>, Backward> kEntries;

}  // namespace

LinearLoss linear_distillation_loss(const LinearHead& head, const Teacher& teacher, const DistillationOptions& options,
                                    const HeadWanted& wanted, const Context& context) {
  Results results = call(Forward(head, teacher, options, wanted), context);
  return {results[0], saved_in(results)};
}

HeadGradients linear_distillation_loss_backward(const View& grad, const LinearHead& head, const Teacher& teacher,
                                                const DistillationOptions& options, const HeadWanted& wanted,
                                                const HeadSaved& saved, const Context& context) {
  return Backward(head, teacher, options, wanted).gradients(grad, saved, context);
}

}  // namespace sumexp
