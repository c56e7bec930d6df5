#include "tensor/cpu/sheet.hpp"

#include <algorithm>
#include <array>

#include "core/convert.hpp"

namespace sumexp::host {
namespace {

void convert_line(Buffer from, Buffer to, int count) {
  if (SUMEXP_FOR_TARGET(convert_floats)(from, to, count)) return;
  visit(from.dtype, [&]<class From>(From) {
    visit(to.dtype, [&]<class To>(To) {
      const auto* source = static_cast<const From*>(from.data);
      std::transform(source, source + count, static_cast<To*>(to.data), [](From value) { return convert<To>(value); });
    });
  });
}

// Short lines are worth gathering, so that they convert as one.
bool is_in_lines(const Sheet& sheet, Extent extent) {
  return sheet.x_stride == 1 && (extent.x >= 32 || extent.y == 1 || sheet.y_stride == extent.x);
}

}  // namespace

void copy_sheet(const Sheet& from, const Sheet& to, Extent extent) {
  const auto move = SUMEXP_FOR_TARGET(move_sheet);
  if (from.dtype == to.dtype) return move(from, to, extent);

  if (is_in_lines(from, extent) && is_in_lines(to, extent)) {
    if (from.y_stride == extent.x && to.y_stride == extent.x) return convert_line(from, to, extent.x * extent.y);
    for (int y = 0; y < extent.y; ++y) convert_line(from.from(0, y), to.from(0, y), extent.x);
    return;
  }
  // The layout changes in a buffer, a piece at a time.
  constexpr int kPiece = 1024;
  alignas(64) std::array<std::int64_t, kPiece> buffer;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const bool gathers = !is_in_lines(from, extent);
  const int width = std::min(extent.x, kPiece / std::min(extent.y, 32));
  for (int y = 0; y < extent.y; y += kPiece / width) {
    for (int x = 0; x < extent.x; x += width) {
      const Extent piece{std::min(width, extent.x - x), std::min(kPiece / width, extent.y - y)};
      const Sheet middle = dense_sheet(buffer.data(), gathers || piece.x < width ? from.dtype : to.dtype, piece);
      copy_sheet(from.from(x, y), middle, piece);
      copy_sheet(middle, to.from(x, y), piece);
    }
  }
}

}  // namespace sumexp::host
