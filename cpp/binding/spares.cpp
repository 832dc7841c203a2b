#include "binding/spares.h"

#include <map>
#include <mutex>
#include <vector>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace lattice::binding {
namespace {

[[maybe_unused]] constexpr size_t kHugeBytes = 64 << 20;

struct Shelf {
  size_t wanted = 0;
  std::vector<Data> spares;
};

struct Shelves {
  std::mutex mutex;
  std::map<size_t, Shelf> by_size;
};

// Never destroyed, as arrays may outlive main().
Shelves& shelves() {
  static Shelves* const all = new Shelves;
  return *all;
}

void offer(Data data, size_t bytes) {
  const std::lock_guard lock(shelves().mutex);
  const auto found = shelves().by_size.find(bytes);
  if (found == shelves().by_size.end()) return;
  Shelf& shelf = found->second;
  if (shelf.spares.size() < shelf.wanted) shelf.spares.push_back(std::move(data));
}

}  // namespace

Demand::Demand(size_t bytes) : bytes_(bytes) {
  const std::lock_guard lock(shelves().mutex);
  ++shelves().by_size[bytes].wanted;
}

Demand::~Demand() {
  const std::lock_guard lock(shelves().mutex);
  Shelf& shelf = shelves().by_size[bytes_];
  if (--shelf.wanted == 0) shelves().by_size.erase(bytes_);
  else if (shelf.spares.size() > shelf.wanted) shelf.spares.pop_back();
}

Data take_buffer(size_t bytes) {
  {
    const std::lock_guard lock(shelves().mutex);
    auto& by_size = shelves().by_size;
    if (const auto found = by_size.find(bytes); found != by_size.end()) {
      if (std::vector<Data>& spares = found->second.spares; !spares.empty()) {
        Data spare = std::move(spares.back());
        spares.pop_back();
        return spare;
      }
    }
    size_t freed = 0;
    for (auto& [size, shelf] : by_size) {
      for (; freed < bytes && !shelf.spares.empty(); freed += size) shelf.spares.pop_back();
    }
  }
#ifdef __GLIBC__
  // A buffer this large gets pages of its own, on top of those that smaller, freed ones still hold.
  if (bytes >= kHugeBytes) malloc_trim(0);
#endif
  return mlx::core::allocator::malloc(bytes);
}

void keep_when_freed(mlx::core::array& array, size_t bytes) {
  // MLX takes a deleter of its own, but never lets a result overwrite a buffer that has one.
  auto& shared = const_cast<std::shared_ptr<Data>&>(array.data_shared_ptr());
  shared = {shared.get(), [owner = shared, bytes](Data* data) { offer(std::move(*data), bytes); }};
}

size_t spare_bytes() {
  const std::lock_guard lock(shelves().mutex);
  size_t total = 0;
  for (const auto& [size, shelf] : shelves().by_size) total += size * shelf.spares.size();
  return total;
}

}  // namespace lattice::binding
