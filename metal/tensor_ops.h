// The products' multiplications, on Metal 4's tensor operations. simdgroup.h explains the names.
//
// Only macOS 26.2 and later may compile this file, and only the M5 and later may run it. There, a
// lane holds the quad at 4 * pair of rows `row` and `row + 8` of each 16 x 16 block, as stored.
// Older GPUs deal the elements out differently, and give wrong numbers. Apple promises neither.
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

#include "common.h"
#include "fragments.h"

constant constexpr int kGroupsAtOnce = 2;

// Adds one block times two. The calls and their arguments are those of MLX's steel/gemm/nax.h.
template <bool TRANSPOSED, int BLOCKS, typename T>
METAL_FUNC void multiply_blocks(
    thread float4* sums, const thread vec<T, 4>* left, const thread vec<T, 4>* right) {
  constexpr auto descriptor = mpp::tensor_ops::matmul2d_descriptor(
      16, 32, 16, TRANSPOSED, false, true,
      mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
  mpp::tensor_ops::matmul2d<descriptor, metal::execution_simdgroup> product;
  auto a = product.template get_left_input_cooperative_tensor<T, T, float>();
  auto b = product.template get_right_input_cooperative_tensor<T, T, float>();
  auto c = product.template get_destination_cooperative_tensor<
      metal::remove_addrspace_t<decltype(a)>, metal::remove_addrspace_t<decltype(b)>, float>();
  UNROLL for (short i = 0; i < 8; ++i) a[i] = left[i / 4][i % 4];
  UNROLL for (short i = 0; i < 16; ++i) b[i] = right[i / 4][i % 4];
  UNROLL for (short i = 0; i < 16; ++i) c[i] = sums[i / 4 % 2 * BLOCKS + i / 8][i % 4];
  product.run(a, b, c);
  UNROLL for (short i = 0; i < 16; ++i) sums[i / 4 % 2 * BLOCKS + i / 8][i % 4] = c[i];
}

template <bool TRANSPOSED, int GROUPS, int BLOCKS, typename T>
METAL_FUNC void multiply_tile(
    thread float4* sums, const thread vec<T, 4>* left, const thread vec<T, 4>* right) {
  static_assert(GROUPS % 2 == 0 && BLOCKS % 2 == 0, "an operation makes 16 rows by 32 columns");
  UNROLL for (int group = 0; group < GROUPS; group += 2) {
    UNROLL for (int block = 0; block < BLOCKS; block += 2) {
      multiply_blocks<TRANSPOSED, BLOCKS, T>(
          sums + group * BLOCKS + block, left + group, right + 2 * block);
    }
  }
}

template <int GROUPS, int BLOCKS, typename T>
METAL_FUNC void multiply_rows(
    thread float4* sums, const thread vec<T, 4>* feats, const thread vec<T, 4>* weights) {
  multiply_tile<false, GROUPS, BLOCKS, T>(sums, feats, weights);
}

METAL_FUNC int cotangent_link(LanePlace place, int i) {
  return place.row + 8 * (i % 2);
}

METAL_FUNC int cotangent_channel(LanePlace place, int i) {
  return 16 * (i / 2) + 4 * place.pair;
}

METAL_FUNC int gradient_channel(LanePlace place, int i) {
  return place.row + 8 * i;
}

template <int BLOCKS, typename T>
METAL_FUNC void multiply_links(
    thread float4* sums, const thread vec<T, 4>* cotangent, const thread vec<T, 4>* feats) {
  multiply_tile<true, 4, BLOCKS, T>(sums, cotangent, feats);
}
