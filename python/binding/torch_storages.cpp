#include "binding/torch_storages.hpp"

#include <deque>
#include <utility>

#include "cpu/memory.hpp"

namespace sumexp::python {
namespace {

struct Remembered {
  nb::object storage;
  std::uintptr_t address;
  std::size_t bytes;
};

// The oldest first. Never destroyed, since the interpreter ends before static objects do.
// Any call into PyTorch may let another thread in, so an entry is taken out before it is looked at or dropped.
std::deque<Remembered>& remembered() {
  static auto* const all = new std::deque<Remembered>;
  return *all;
}

std::uintptr_t address_of(nb::handle storage) { return nb::cast<std::uintptr_t>(storage.attr("data_ptr")()); }

// Tensors count in PyTorch, and holders of the storage object itself in Python.
bool is_unused(const Remembered& entry) {
  return Py_REFCNT(entry.storage.ptr()) == 1 &&
         nb::cast<int>(imported<"torch._C", "_storage_Use_Count">()(entry.storage.attr("_cdata"))) == 1;
}

// Its last user may have resized it, frozen it for NumPy, or moved it to shared memory.
bool is_as_allocated(const Remembered& entry) {
  const nb::handle storage = entry.storage;
  return nb::cast<bool>(storage.attr("resizable")()) && !nb::cast<bool>(storage.attr("is_shared")()) &&
         nb::cast<std::size_t>(storage.attr("nbytes")()) == entry.bytes && address_of(storage) == entry.address;
}

Remembered take(std::size_t index) {
  Remembered entry = std::move(remembered()[index]);
  remembered().erase(remembered().begin() + static_cast<std::ptrdiff_t>(index));
  return entry;
}

void keep(Remembered entry) {
  remembered().push_back(std::move(entry));
  const auto is_over_bound = [] {
    std::size_t bytes = 0;
    for (const Remembered& kept : remembered()) bytes += kept.bytes;
    return bytes > host::kMostCachedBytes || remembered().size() > host::kMostCachedBlocks;
  };
  while (is_over_bound()) take(0);
}

}  // namespace

void remember_storage(nb::handle tensor, std::size_t bytes) {
  nb::object storage = tensor.attr("untyped_storage")();
  const std::uintptr_t address = address_of(storage);
  host::prefer_huge_pages(reinterpret_cast<void*>(address), bytes);  // NOLINT(performance-no-int-to-ptr)
  if (bytes <= host::kMostCachedBytes) keep({std::move(storage), address, bytes});
}

nb::object unused_storage(std::size_t bytes) {
  for (std::size_t index = remembered().size(); index-- > 0;) {
    if (index >= remembered().size() || remembered()[index].bytes != bytes) continue;
    Remembered entry = take(index);
    if (!is_unused(entry)) {
      keep(std::move(entry));
    } else if (is_as_allocated(entry)) {
      nb::object storage = entry.storage;
      keep(std::move(entry));
      return storage;
    }
  }
  return {};
}

std::size_t forget_storages() {
  std::size_t freed = 0;
  for (const Remembered& entry : std::exchange(remembered(), {})) freed += is_unused(entry) ? entry.bytes : 0;
  return freed;
}

}  // namespace sumexp::python
