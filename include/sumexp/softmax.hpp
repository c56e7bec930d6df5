#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <variant>

#include "sumexp/context.hpp"
#include "sumexp/selection.hpp"

namespace sumexp {

// One axis, several, or all. Negative axes count from the end.
struct Axes {
  Axes(int axis) : list(Dims{axis}) {}
  Axes(std::initializer_list<std::int64_t> axes) : list(Dims(axes)) {}
  explicit Axes(const std::optional<Dims>& axes) : list(axes) {}
  static Axes all() { return Axes(std::optional<Dims>()); }

  std::optional<Dims> list;  // none means all
};

// A number, or an array of them.
struct Numbers : std::variant<double, View> {
  Numbers(double number) : variant(number) {}
  Numbers(const View& array) : variant(array) {}

  [[nodiscard]] const View* array() const& { return std::get_if<View>(this); }
  void array() const&& = delete;  // the pointer would dangle
  [[nodiscard]] double number() const { return std::get<double>(*this); }
};

// Keeps key j for query i where -left <= j - (i + keys - queries) <= right. An absent side is open.
struct Window {
  std::optional<std::int64_t> left = {};
  std::optional<std::int64_t> right = {};
};

// The score of an element is softcap * tanh(x / softcap) if capped, divided by temperature, plus bias.
// An array of temperatures, lengths or sinks is 0-d, or has x's shape without the axis, where sizes of 1 broadcast.
struct SoftmaxOptions {
  Axes axis = -1;
  Numbers temperature = 1.0;
  std::optional<double> softcap = {};
  std::optional<View> bias = {};        // broadcasts to x; -inf hides a place
  std::optional<View> mask = {};        // broadcasts to x; any dtype, and non-zero keeps
  std::optional<Numbers> lengths = {};  // keeps the first n places of a row
  bool causal = false;                  // keeps key j for query i where j <= i + keys - queries
  std::optional<DType> dtype = {};      // of the result; x's by default
  bool keepdims = false;                // for logsumexp and its backward form
  std::optional<Window> window = {};
  std::optional<Numbers> sink = {};  // one more score in each row's sum; neither capped nor divided
};

// A new result has the input's order of dimensions in memory. `out` may be the input itself.
Tensor softmax(const View& x, const SoftmaxOptions& options = {}, const Context& context = {});
Tensor log_softmax(const View& x, const SoftmaxOptions& options = {}, const Context& context = {});
Tensor softmin(const View& x, const SoftmaxOptions& options = {}, const Context& context = {});
void softmax(const View& x, const View& out, const SoftmaxOptions& options = {}, const Context& context = {});
void log_softmax(const View& x, const View& out, const SoftmaxOptions& options = {}, const Context& context = {});
void softmin(const View& x, const View& out, const SoftmaxOptions& options = {}, const Context& context = {});

// What a forward call left for its backward form.
struct Saved {
  Saved(const View& y, const std::optional<View>& x = {}) : y(y), x(x) {}

  View y;
  std::optional<View> x;  // needed only with softcap
};

// The gradient in x, from the gradient in y and the forward call's options. It has y's dtype by default.
Tensor softmax_backward(const View& grad, const Saved& saved, const SoftmaxOptions& options = {},
                        const Context& context = {});
Tensor log_softmax_backward(const View& grad, const Saved& saved, const SoftmaxOptions& options = {},
                            const Context& context = {});
Tensor softmin_backward(const View& grad, const Saved& saved, const SoftmaxOptions& options = {},
                        const Context& context = {});
void softmax_backward(const View& grad, const Saved& saved, const View& out, const SoftmaxOptions& options = {},
                      const Context& context = {});
void log_softmax_backward(const View& grad, const Saved& saved, const View& out, const SoftmaxOptions& options = {},
                          const Context& context = {});
void softmin_backward(const View& grad, const Saved& saved, const View& out, const SoftmaxOptions& options = {},
                      const Context& context = {});

Tensor logsumexp(const View& x, const SoftmaxOptions& options = {}, const Context& context = {});
void logsumexp(const View& x, const View& out, const SoftmaxOptions& options = {}, const Context& context = {});
// `grad` has the shape of logsumexp's result.
Tensor logsumexp_backward(const View& grad, const View& x, const SoftmaxOptions& options = {},
                          const Context& context = {});
void logsumexp_backward(const View& grad, const View& x, const View& out, const SoftmaxOptions& options = {},
                        const Context& context = {});

struct TopK {
  Tensor values;
  Tensor indices;  // int64
};

// The k most probable places of each row, by falling score and then rising index. Hidden places come last.
TopK topk_softmax(const View& x, const Selection& selection, const SoftmaxOptions& options = {},
                  const Context& context = {});

}  // namespace sumexp
