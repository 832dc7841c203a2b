#include "kernels/memory.h"

#include <sys/mman.h>

namespace lattice {

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const intptr_t start = reinterpret_cast<intptr_t>(data);
  const intptr_t first = round_up(start, kHugePage);
  const intptr_t last = (start + static_cast<intptr_t>(bytes)) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

Buffer<char>& thread_workspace() {
  thread_local Buffer<char> workspace;
  return workspace;
}

}  // namespace lattice
