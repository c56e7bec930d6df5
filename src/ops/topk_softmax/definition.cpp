#include "core/layout.hpp"
#include "scores/scored.hpp"

namespace sumexp {
namespace {

using namespace table;

struct TopKSoftmax : Scored {
  static constexpr Traits kTraits{.name = "topk_softmax", .has_several_results = true};
  Selection selection = {};

  void list(const Visitor& each) {
    Scored::list(each);
    each({"k", &selection.k});
    each({"renormalize", &selection.renormalize});
    each({"log", &selection.log});
  }
  RowCall check(const Context& context) const {
    RowCall call = read(RowOp::log_softmax, context);
    const std::int64_t width = x.shape()[call.single_axis("top-k")];
    if (selection.k < 0 || selection.k > width) {
      fail(ErrorKind::value, "k = ", selection.k, " is out of range for rows of ", width);
    }
    return call;
  }
  void infer(Results& results) const {
    const std::uint32_t axes = axis_bits(options.axis.list, x.rank());
    for (const DType result : {dtype(), DType::int64}) {
      ShapeRule rule = like(x, result);
      for (int d = 0; d < x.rank(); ++d) {
        if ((axes >> d & 1U) != 0) rule.dimensions[d].size = &selection.k;
      }
      results.declare(rule);
    }
  }
  void run(RowCall& call, Results& results) const {
    call.write_places(kResult, results[0]);
    call.write_places(kSecondResult, results[1]);
    select_top(call.task(), selection, call.context());
  }
};

const Entries<TopKSoftmax> kEntries;

}  // namespace

TopK topk_softmax(const View& x, const Selection& selection, const SoftmaxOptions& options, const Context& context) {
  Results results = call(TopKSoftmax{{x, options}, selection}, context);
  return {results[0], results[1]};
}

}  // namespace sumexp
