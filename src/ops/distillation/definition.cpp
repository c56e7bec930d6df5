#include "ops/distillation/definition.hpp"

#include "core/checks.hpp"
#include "rows/row_ops.hpp"
#include "rows/whole_states.hpp"
#include "scores/options.hpp"
#include "scores/reduction.hpp"

namespace sumexp {
namespace {

using namespace table;

// The kernels take it as a target among two classes, of which the first is ignored.
void read_keep(RowCall& call, const View& keep) {
  if (is_floating(keep.dtype())) fail(ErrorKind::type, "keep must be bool or integers, not ", keep.dtype());
  check_same_shape(keep, call.row_shape(), "keep");
  check_device(keep, call.device(), "keep");
  call.read_rows(kTarget, keep.dtype() == DType::boolean ? keep : call.converted(keep, DType::boolean), "keep");
  call.settings().ignore_index = 0;
  call.settings().classes = 2;
}

// Jensen-Shannon starts from the rows' states under KL. The call reads the returned ones when it runs.
[[nodiscard]] std::optional<Tensor> take_prior(RowCall& call, const GatherStates& gather = {}) {
  const RowProblem& problem = call.task().problem;
  if (problem.op != RowOp::jensen_shannon || problem.states_in > 0) return std::nullopt;
  Tensor prior = whole_states(call.as(RowOp::kl_divergence), {}, gather);
  call.bind(kPrior, buffer_of(prior), call.spread(prior.strides()));
  return prior;
}

struct Backward : Distillation {
  static constexpr Traits kTraits{"distillation_loss_backward"};
  View grad = unset();

  void list(const Visitor& each) {
    each({"grad", &grad, Role::upstream});
    Distillation::list(each);
  }
  [[nodiscard]] RowCall check(const Context& context) const {
    RowCall call = Distillation::check(context);
    read_grad(call, grad);
    return call;
  }
  void infer(Results& results) const { results.declare(like(logits, logits.dtype())); }
  void run(RowCall& call, Results& results) const { run_into(call, std::nullopt, results[0]); }
};

// The loss and the gradient. It saves the divisor, if the kept rows gave one.
struct WithGradient : Distillation {
  static constexpr Traits kTraits{.name = "distillation_loss_with_gradient",
                                  .has_several_results = true,
                                  .is_internal = true,
                                  .name_in_errors = "distillation_loss"};
  std::optional<View> grad = {};

  void list(const Visitor& each) {
    Distillation::list(each);
    each({"grad", &grad, Role::upstream, kInternal});
  }
  [[nodiscard]] RowCall check(const Context& context) const {
    RowCall call = Distillation::check(context);
    if (grad) read_grad(call, *grad);
    return call;
  }
  void infer(Results& results) const {
    Distillation::infer(results);
    results.declare(like(logits, logits.dtype()));
  }
  void run(RowCall& call, Results& results) const {
    results.saved = {{"divisor", run_into(call, results[0], results[1])}};
  }
};

struct State : Distillation {
  static constexpr Traits kTraits{
      .name = "distillation_loss_state", .is_internal = true, .name_in_errors = "distillation_loss"};
  std::optional<HeadShard> shard = {};  // for its `gather`

  void list(const Visitor& each) {
    Distillation::list(each);
    each({"shard", &shard, Role::shared, kInternal});
  }
  [[nodiscard]] RowCall check(const Context& context) const {
    RowCall call = Distillation::check(context);
    call.fix_accumulator(dtype());
    return call;
  }
  void infer(Results& results) const {
    ShapeRule rule = rows_of(logits, options.axis, dtype());
    for (int d = 0; d < rule.rank; ++d) rule.dimensions[d].stride = nullptr;
    results.declare(rule.add({nullptr, nullptr, ops::state_fields(divergence_for(options.beta))}));
  }
  void run(RowCall& call, Results& results) const {
    const GatherStates gather = shard ? shard->gather : nullptr;
    const std::optional<Tensor> prior = take_prior(call, gather);
    results.deliver(0, whole_states(call, {}, gather));
  }
};

const Entries<Distillation, Backward, WithGradient, State> kEntries;

}  // namespace

void Distillation::list_options(const Visitor& each, DistillationOptions& options) {
  each({"axis", &options.axis});
  each({"beta", &options.beta});
  list_scaling(each, options);
  each({"teacher_softcap", &options.teacher_softcap});
  each({"keep", &options.keep});
  each({"reduction", &options.reduction});
  each({"normalizer", &options.normalizer, Role::per_row});
}

void Distillation::list(const Visitor& each) {
  each({"logits", &logits, Role::scores});
  each({"teacher_logits", &teacher_logits, Role::scores});
  list_options(each, options);
  each({"state", &options.state, Role::shared, kInternal});
}

RowCall Distillation::check(const Context& context) const {
  RowCall call(divergence_for(options.beta), logits, options.axis, dtype(), context);
  check_floating(logits, "logits");
  check_floating(teacher_logits, "teacher_logits");
  check_same_shape(teacher_logits, logits.shape(), "teacher_logits");
  static_cast<void>(call.single_axis("the class dimension"));
  if (!(options.beta >= 0 && options.beta <= 1)) fail(ErrorKind::value, "beta must be from 0 to 1, not ", options.beta);
  if (options.state) call.fix_accumulator(dtype());
  read_scaling(call, options.temperature, options.softcap);

  // The kernels' p is in kScores. It is the student only in KL(student || teacher).
  RowSettings& settings = call.settings();
  const bool is_reversed = options.beta == 1;
  call.read_places(is_reversed ? kScores : kFirst, logits, "logits");
  call.read_places(is_reversed ? kFirst : kScores, teacher_logits, "teacher_logits");
  settings.first_softcap = checked_softcap(options.teacher_softcap, "teacher_softcap");
  if (!is_reversed) std::swap(settings.softcap, settings.first_softcap);
  settings.gradient_of_first = !is_reversed;
  settings.beta = options.beta;

  if (options.keep) read_keep(call, *options.keep);
  if (options.normalizer) read_normalizer(call, *options.normalizer, options.reduction);
  if (options.state) call.read_states(options.state->unsqueeze(0));
  return call;
}

void Distillation::read_grad(RowCall& call, const View& grad) const {
  if (options.reduction != Reduction::none) check_same_shape(grad, {}, "grad");
  check_floating(grad, "grad");
  call.read_rows(kUpstream, grad, "grad");
}

void Distillation::infer(Results& results) const {
  results.declare(rows_of(logits, options.reduction == Reduction::none ? Axes(options.axis) : Axes::all(), dtype()));
}

void Distillation::run(RowCall& call, Results& results) const { run_into(call, results[0], std::nullopt); }

std::optional<Tensor> Distillation::run_into(RowCall& call, const std::optional<View>& loss,
                                             const std::optional<View>& gradient) const {
  const std::optional<Tensor> prior = take_prior(call);
  std::optional<Tensor> divisor;
  if (options.reduction == Reduction::mean && !options.normalizer) divisor = divide_by_count(call);
  std::optional<Tensor> losses;
  if (loss && options.reduction != Reduction::none)
    losses = rows_of(logits, options.axis, call.accumulator()).allocate(call.context());
  if (loss) call.write_rows(kResult, losses ? *losses : *loss);
  if (gradient) call.write_places(kOut, *gradient);
  call.run();
  if (loss && losses) sum_losses(call, *losses, *loss, options.normalizer.has_value());
  return divisor;
}

Tensor distillation_loss(const View& logits, const View& teacher_logits, const DistillationOptions& options,
                         const Context& context) {
  return call(Distillation{logits, teacher_logits, options}, context)[0];
}

void distillation_loss(const View& logits, const View& teacher_logits, const View& out,
                       const DistillationOptions& options, const Context& context) {
  call(Distillation{logits, teacher_logits, options}, context, out);
}

Tensor distillation_loss_backward(const View& grad, const View& logits, const View& teacher_logits,
                                  const DistillationOptions& options, const std::optional<View>& out,
                                  const Context& context) {
  return call(Backward{{logits, teacher_logits, options}, grad}, context, out)[0];
}

LossAndGradient distillation_loss_with_gradient(const std::optional<View>& grad, const View& logits,
                                                const View& teacher_logits, const DistillationOptions& options,
                                                const std::optional<View>& out, const Context& context) {
  Results results = call(WithGradient{{logits, teacher_logits, options}, grad}, context, out, 1);
  return {results[0], results[1], results.saved[0].tensor};
}

Tensor distillation_state(const View& logits, const View& teacher_logits, const DistillationOptions& options,
                          const GatherStates& gather, const Context& context) {
  HeadShard shard;
  shard.gather = gather;
  return call(State{{logits, teacher_logits, options}, shard}, context)[0];
}

}  // namespace sumexp
