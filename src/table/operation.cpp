#include "table/operation.hpp"

#include <algorithm>

#include "core/explain.hpp"

namespace sumexp::table {
namespace {

// Hands out descriptions, and finds the most bytes that were in use at once.
struct Measure : Allocator {
  Tensor allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) override {
    const std::int64_t bytes = shape.product() * size_of(dtype);
    peak = std::max(peak, *used += bytes);
    return {description(dtype, shape, strides, device), {&no_memory, [used = used, bytes](void*) { *used -= bytes; }}};
  }

  std::shared_ptr<std::int64_t> used = std::make_shared<std::int64_t>();
  std::int64_t peak = 0;
};

}  // namespace

std::vector<Operation>& operations() {
  static std::vector<Operation> all;
  return all;
}

void explain_workspace(Results& results, const std::function<void(const Context&)>& body) {
  Measure measure;
  Context context = results.context();
  context.allocator = &measure;
  body(context);
  for (Results::Saved& saved : results.saved) saved.tensor.reset();
  if (measure.peak > 0) explains(context, "workspace: ", measure.peak, " bytes");
}

const View* array_in(const Field& field) {
  return std::visit(
      []<class T>(const T* value) -> const View* {
        if constexpr (std::is_same_v<T, View>) return value;
        if constexpr (requires { value->array(); }) return value->array();
        if constexpr (requires { (*value)->array(); }) return *value ? (*value)->array() : nullptr;
        if constexpr (requires { (*value)->states; }) return *value && (*value)->states ? &*(*value)->states : nullptr;
        if constexpr (std::is_same_v<T, std::optional<View>>) return *value ? &**value : nullptr;
        return nullptr;
      },
      field);
}

}  // namespace sumexp::table
