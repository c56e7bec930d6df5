#include "core/checks.hpp"
#include "scores/scored.hpp"

namespace sumexp {
namespace {

using namespace table;

struct LogSumExp : Scored {
  static constexpr Traits kTraits{"logsumexp", "logsumexp_backward", {"x"}};

  void list(const Visitor& each) {
    Scored::list(each);
    each({"keepdims", &options.keepdims});
  }
  RowCall check(const Context& context) const { return read(RowOp::logsumexp, context); }
  void infer(Results& results) const { results.declare(rows_of(x, options.axis, dtype(), options.keepdims)); }
  void run(RowCall& call, Results& results) const {
    call.write_rows(kResult, results[0], options.keepdims);
    call.run();
  }
};

struct LogSumExpBackward : LogSumExp {
  static constexpr Traits kTraits{"logsumexp_backward"};
  View grad = unset();

  void list(const Visitor& each) {
    each({"grad", &grad, Role::upstream});
    LogSumExp::list(each);
  }
  RowCall check(const Context& context) const {
    check_floating(x, "x");
    check_floating(grad, "grad");
    RowCall call = LogSumExp::check(context);
    call.settings().empty_is_zero = true;
    call.read_rows(kUpstream, grad, "grad", options.keepdims);
    return call;
  }
  void infer(Results& results) const { results.declare(like(x, x.dtype())); }
  static void run(RowCall& call, Results& results) { call.run_into(results[0]); }
};

const Entries<LogSumExp, LogSumExpBackward> kEntries;

}  // namespace

Tensor logsumexp(const View& x, const SoftmaxOptions& options, const Context& context) {
  return call(LogSumExp{{x, options}}, context)[0];
}

Tensor logsumexp_backward(const View& grad, const View& x, const SoftmaxOptions& options, const Context& context) {
  return call(LogSumExpBackward{{{x, options}}, grad}, context)[0];
}

void logsumexp(const View& x, const View& out, const SoftmaxOptions& options, const Context& context) {
  call(LogSumExp{{x, options}}, context, out);
}

void logsumexp_backward(const View& grad, const View& x, const View& out, const SoftmaxOptions& options,
                        const Context& context) {
  call(LogSumExpBackward{{{x, options}}, grad}, context, out);
}

}  // namespace sumexp
