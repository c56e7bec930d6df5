#include "ops/binary/math.hpp"

#include <cstring>
#include <limits>
#include <utility>

#include "core/broadcast.hpp"
#include "core/fail.hpp"
#include "core/layout.hpp"
#include "table/operation.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

using namespace table;

// Calls `visitor(number)` if the operand is one.
template <class Visitor>
void if_number(const Operand& operand, Visitor&& visitor) {
  if (const auto* number = std::get_if<double>(&operand)) visitor(*number);
  if (const auto* number = std::get_if<std::int64_t>(&operand)) visitor(*number);
  if (const auto* number = std::get_if<std::uint64_t>(&operand)) visitor(*number);
  if (const auto* number = std::get_if<bool>(&operand)) visitor(*number);
}

DType own_dtype(const Operand& operand) {
  DType dtype = operand.array() != nullptr ? operand.array()->dtype() : DType::boolean;
  if_number(operand, [&]<class T>(T) { dtype = dtype_of<T>; });
  return dtype;
}

int kind_of(DType dtype) { return is_floating(dtype) ? 2 : dtype == DType::boolean ? 0 : 1; }

// The dtype that both operands are brought to.
DType common_dtype(BinaryOp op, const Operand& a, const Operand& b) {
  const auto yields = [](const Operand& number, const Operand& other) {
    return number.array() == nullptr && other.array() != nullptr &&
           kind_of(own_dtype(number)) <= kind_of(own_dtype(other));
  };
  const DType dtype = yields(a, b) ? own_dtype(b) : yields(b, a) ? own_dtype(a) : promote(own_dtype(a), own_dtype(b));
  if (ops::is_division(op) && !is_floating(dtype)) return DType::float64;
  if (op == BinaryOp::power && dtype == DType::boolean) return DType::int8;
  if (op == BinaryOp::subtract && dtype == DType::boolean) fail(ErrorKind::type, "cannot subtract bool from bool");
  return dtype;
}

bool holds(DType dtype, const Operand& operand) {
  bool fits = true;
  if_number(operand, [&]<class Number>(Number number) {
    visit(dtype, [&]<class T>(T) {
      if constexpr (std::is_integral_v<T> && std::is_integral_v<Number>) {
        const auto wide = static_cast<Int128>(number);
        fits = wide >= std::numeric_limits<T>::min() && wide <= std::numeric_limits<T>::max();
      }
    });
  });
  return fits;
}

Arithmetic arithmetic_of(DType dtype) {
  if (is_floating(dtype)) return dtype == DType::float64 ? Arithmetic::float64 : Arithmetic::float32;
  return dtype == DType::uint64 ? Arithmetic::int128 : dtype >= DType::uint32 ? Arithmetic::int64 : Arithmetic::int32;
}

// A 0-d array in the host's memory serves as a number on any device.
Device device_of(const Operand& a, const Operand& b) {
  const Device first = a.array() != nullptr ? a.array()->device() : cpu();
  return first.is_cuda() || b.array() == nullptr ? first : b.array()->device();
}

// Checked operands, as a problem that lacks only its result.
class BinaryCall {
 public:
  BinaryCall(BinaryOp op, const Operand& a, const Operand& b, const Context& context)
      : context_(context), inputs_{&a, &b}, dtype_(common_dtype(op, a, b)), device_(device_of(a, b)) {
    const auto shape_of = [](const Operand& operand) { return operand.array() ? operand.array()->shape() : Dims(); };
    problem_.op = op;
    problem_.shape = broadcast_shapes(shape_of(a), shape_of(b));
    problem_.arithmetic = arithmetic_of(dtype_);
    // Integers compare exactly, even where they promote to float64 or a number is out of the array's range.
    const bool are_integers = !is_floating(own_dtype(a)) && !is_floating(own_dtype(b));
    compares_wide_ =
        ops::is_comparison(op) && are_integers && (is_floating(dtype_) || !holds(dtype_, a) || !holds(dtype_, b));
    if (compares_wide_) problem_.arithmetic = Arithmetic::int128;
    read(0, "a");
    read(1, "b");
    simplify();
  }

  BinaryCall(const BinaryCall&) = delete;  // the problem points at the numbers

  void run(const View& out) {
    problem_.operands[0] = map_operand(out, problem_.shape, "out");
    dispatch_map(problem_, device_, context_);
  }

 private:
  void read(int index, const char* name) {
    MapOperand& operand = problem_.operands[index + 1];
    const Operand& input = *inputs_[index];
    if (const View* array = input.array()) {
      operand = map_operand(*array, problem_.shape, name);
      operand.is_number = array->rank() == 0 && !array->device().is_cuda();
      if (!operand.is_number && array->device() != device_) {
        const View& a = *inputs_[0]->array();
        const View& b = *inputs_[1]->array();
        fail(ErrorKind::value, "a of shape ", a.shape(), " is on ", a.device(), ", but b of shape ", b.shape(),
             " is on ", b.device());
      }
      return;
    }
    operand = {
        {&numbers_[index], compares_wide_ ? own_dtype(input) : dtype_}, Dims::filled(problem_.shape.size(), 0), true};
    if_number(input, [&](auto number) {
      if (!holds(operand.dtype, input)) fail(ErrorKind::value, number, " is out of range for ", dtype_);
      visit(operand.dtype, [&]<class T>(T) {
        const T value = convert<T>(number);
        std::memcpy(operand.data, &value, sizeof(T));
      });
    });
  }

  void simplify() {
    auto& [out, a, b] = problem_.operands;
    if (problem_.op == BinaryOp::greater || problem_.op == BinaryOp::greater_equal) {
      problem_.op = problem_.op == BinaryOp::greater ? BinaryOp::less : BinaryOp::less_equal;
      std::swap(a, b);
    }
    if (problem_.op != BinaryOp::power) return;
    if_number(*inputs_[1], [&](auto number) {
      const auto exponent = static_cast<double>(number);
      if (exponent < 0 && !is_floating(dtype_)) fail(ErrorKind::value, "integers cannot take the power ", number);
      if (exponent != 2) return;
      problem_.op = BinaryOp::multiply;
      b = a;
    });
  }

  const Context& context_;
  std::array<const Operand*, 2> inputs_;
  std::array<std::uint64_t, 2> numbers_{};
  DType dtype_;
  Device device_;
  bool compares_wide_;
  MapProblem problem_;
};

struct BinaryArguments {
  BinaryOp op;
  Operand a = 0;
  Operand b = 0;

  void list(const Visitor& each) {
    each({"a", &a, Role::broadcast});
    each({"b", &b, Role::broadcast});
  }
  BinaryCall check(const Context& context) const { return {op, a, b, context}; }
  // The result has the order of dimensions of the operand that is broadcast least.
  void infer(Results& results) const {
    const auto spanned = [](const View* array) {
      int count = 0;
      for (int d = 0; array != nullptr && d < array->rank(); ++d)
        count += array->shape()[d] != 1 && array->strides()[d] != 0;
      return count;
    };
    ShapeRule rule(ops::is_comparison(op) ? DType::boolean : common_dtype(op, a, b), device_of(a, b));
    rule.in_place = true;
    rule.add_broadcast(a.array(), b.array());
    const View* model = spanned(b.array()) > spanned(a.array()) ? b.array() : a.array();
    for (int d = 0; model != nullptr && d < model->rank(); ++d) {
      if (model->shape()[d] != 1) rule.dimensions[rule.rank - model->rank() + d].stride = model->strides().begin() + d;
    }
    results.declare(rule);
  }
  static void run(BinaryCall& call, Results& results) { call.run(results[0]); }
};

constexpr std::array kNames = {
    "add",     "subtract", "multiply",   "multiply_or_zero", "divide_or_zero", "divide", "power",    "maximum",
    "minimum", "less",     "less_equal", "greater",          "greater_equal",  "equal",  "not_equal"};

template <std::size_t kOp>
struct BinaryOf : BinaryArguments {
  static constexpr Traits kTraits{kNames[kOp]};
  BinaryOf() : BinaryArguments{static_cast<BinaryOp>(kOp)} {}
};

const auto kEntries = []<std::size_t... kOps>(std::index_sequence<kOps...>) noexcept {
  return Entries<BinaryOf<kOps>...>();
}(std::make_index_sequence<kNames.size()>());

}  // namespace

const char* Binary::name() const { return kNames.at(static_cast<int>(op)); }

Tensor Binary::operator()(const Operand& a, const Operand& b, const Context& context) const {
  return call_as(name(), BinaryArguments{op, a, b}, context)[0];
}

void Binary::operator()(const Operand& a, const Operand& b, const View& out, const Context& context) const {
  call_as(name(), BinaryArguments{op, a, b}, context, out);
}

}  // namespace sumexp
