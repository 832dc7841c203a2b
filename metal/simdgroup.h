// The products' multiplications, on simdgroup_matrix. tensor_ops.h has the same names.
//
// A group is 8 rows and a block is 16 columns. A lane holds the quad at 4 * pair of one row of each
// group, and the sums of group g and block b are at sums[g * BLOCKS + b].
#include "common.h"
#include "fragments.h"

// The groups that are multiplied, or skipped, together.
constant constexpr int kGroupsAtOnce = 1;

// As in MLX's own matmul, sums stay in plain vectors between multiplications.
template <typename O, typename T>
METAL_FUNC float4 accumulated(float4 sum, simdgroup_matrix<O, 8, 8> left, vec<T, 4> right) {
  simdgroup_float8x8 halves[2] = {
      fragment_of<float>(sum.x, sum.y), fragment_of<float>(sum.z, sum.w)};
  accumulate_quad<O>(halves, left, vec<O, 4>(right));
  return quad_of_sums(halves);
}

// Adds 16 channels of each group, times 16 lines of weights. A lane has two quads of each block of
// weights. The order of a sum's terms is free, so weights.metal deals out the lines that match.
template <int GROUPS, int BLOCKS, typename T>
METAL_FUNC void multiply_rows(
    thread float4* sums, const thread vec<T, 4>* feats, const thread vec<T, 4>* weights) {
  typedef typename OperandOf<T>::type O;
  UNROLL for (int step = 0; step < 2; ++step) {
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      const simdgroup_matrix<O, 8, 8> left =
          fragment_of<O>(O(feats[group][2 * step]), O(feats[group][2 * step + 1]));
      UNROLL for (int block = 0; block < BLOCKS; ++block) {
        const int at = group * BLOCKS + block;
        sums[at] = accumulated<O, T>(sums[at], left, weights[2 * block + step]);
      }
    }
  }
}

// A step of the weight gradient takes 16 links and 32 channels of the cotangent. These give the
// link and the first channel of a lane's quad i of 4, and the channel of its sums' group i.
METAL_FUNC int cotangent_link(LanePlace place, int i) {
  return 8 * (i / 2) + 2 * place.pair + i % 2;
}

METAL_FUNC int cotangent_channel(LanePlace place, int i) {
  return 4 * place.row;
}

METAL_FUNC int gradient_channel(LanePlace place, int i) {
  return 4 * place.row + i;
}

// Adds the transposed cotangent times the features, whose quads are those of links row and row + 8.
template <int BLOCKS, typename T>
METAL_FUNC void multiply_links(
    thread float4* sums, const thread vec<T, 4>* cotangent, const thread vec<T, 4>* feats) {
  typedef typename OperandOf<T>::type O;
  UNROLL for (int step = 0; step < 2; ++step) {
    UNROLL for (int group = 0; group < 4; ++group) {
      const simdgroup_matrix<O, 8, 8> left =
          fragment_of<O>(O(cotangent[2 * step][group]), O(cotangent[2 * step + 1][group]));
      UNROLL for (int block = 0; block < BLOCKS; ++block) {
        const int at = group * BLOCKS + block;
        sums[at] = accumulated<O, T>(sums[at], left, feats[2 * block + step]);
      }
    }
  }
}
