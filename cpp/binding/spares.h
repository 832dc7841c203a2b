// Large buffers that one result has freed and a coming one can use.
//
// Without a GPU, MLX keeps only 32 MiB of freed buffers, and the system must clear new pages for
// every other result. We keep a buffer only while a kernel that has yet to run wants one of its
// size, and let go of spares before we allocate. So they do not raise the peak of memory, and none
// is left when a graph has been evaluated.
#pragma once

#include <cstddef>

#include "binding/buffers.h"

namespace lattice::binding {

// While it lives, one more buffer of this size is worth keeping.
class Demand {
 public:
  explicit Demand(size_t bytes);
  Demand(const Demand&) = delete;
  ~Demand();

 private:
  size_t bytes_;
};

// A spare buffer of this size, or else a new one.
Data take_buffer(size_t bytes);

// Make the buffer that `array` has just taken a spare when its last user lets go of it.
void keep_when_freed(mlx::core::array& array, size_t bytes);

size_t spare_bytes();

}  // namespace lattice::binding
