// Giving an array its memory, which MLX has changed since the oldest release that we accept.
#pragma once

#include <algorithm>
#include <utility>

#include "mlx/array.h"
#include "mlx/version.h"

namespace lattice::binding {

// A buffer and the way to free it.
using Data = mlx::core::array::Data;

inline void* address_of(const Data& data) {
#if MLX_VERSION_NUMERIC >= 32004
  return data.buffer().raw_ptr();
#else
  return mlx::core::allocator::Buffer(data.buffer).raw_ptr();
#endif
}

// The array's values lie row by row, from `offset` bytes into the buffer.
inline void set_dense_data(mlx::core::array& array, Data data, int64_t offset = 0) {
  // An array without data claims every layout, and a transpose would inherit the false claim.
  const auto long_axes =
      std::count_if(array.shape().begin(), array.shape().end(), [](int n) { return n > 1; });
  const mlx::core::array::Flags flags{/*contiguous=*/true, /*row_contiguous=*/true, long_axes <= 1};
#if MLX_VERSION_NUMERIC >= 32004
  array.set_data(std::move(data), array.size(), array.strides(), flags, offset);
#else
  array.set_data(data.buffer, array.size(), array.strides(), flags, offset,
                 std::exchange(data.d, [](mlx::core::allocator::Buffer) {}));
#endif
}

}  // namespace lattice::binding
