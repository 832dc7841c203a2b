// Lays a weight out as the lanes of gemm.metal read it, so that their inner loop has no edges to
// mind and nothing to convert, turn or unpack.
//
// The result has the features' type. It is cut into tiles of `n_blocks` blocks of 16 output
// channels. A tile has `n_lines` lines: each tap's input channels in turn, `pitch` to a tap, with
// each part of the features starting at a multiple of 16. For each 16 lines and each block, a
// lane's two quads lie side by side. All padding is zero.
#include "common.h"
#include "fragments.h"

struct Arrangement {
  int out_channels, volume, flipped, pitch, n_lines, n_blocks, for_tensor_ops;
  int widths[4];
};

// Four output channels of one line, of which `available` exist.
struct WeightQuad {
  int column, tap, channel, available;
};

// Thread x is a lane of some 16 lines, and y is a block.
METAL_FUNC WeightQuad weight_quad(Arrangement to, int x, int y, int step) {
  const LanePlace place = place_of_lane(x & 31);
  const int within = to.for_tensor_ops ? place.row + 8 * step
                                       : 4 * (place.row >> 1) + 2 * step + (place.row & 1);
  const int line = 16 * (x >> 5) + within, tap = line / to.pitch, column = 16 * y + 4 * place.pair;
  int rest = line - tap * to.pitch, start = 0, channel = -1;
  UNROLL for (int part = 0; part < 4; ++part) {
    if (rest >= 0 && rest < to.widths[part]) channel = start + rest;
    start += to.widths[part];
    rest -= (to.widths[part] + 15) & ~15;
  }
  const WeightQuad quad = {
      column, to.flipped ? to.volume - 1 - tap : tap, channel,
      tap < to.volume && channel >= 0 ? to.out_channels - column : 0};
  return quad;
}

template <typename T>
METAL_FUNC void store_arranged(
    device T* arranged, Arrangement to, int x, int y, int step, float4 quad) {
  const int tile = y / to.n_blocks, block = y - tile * to.n_blocks;
  const size_t first = offset_of(tile * (to.n_lines / 16) + (x >> 5), to.n_blocks, block);
  store_quad(arranged + 256 * first + 8 * (x & 31) + 4 * step, quad, 4);
}

// `values` is (out_channels, volume, in_channels). It is read where it lies, since the input
// gradient passes a transposed view.
KERNEL(
    arrange_floats, inputs(values),
    sizes(
        out_channels, volume, flipped, pitch, n_lines, n_blocks, for_tensor_ops, width0, width1,
        width2, width3),
    outputs(arranged)) {
  const int x = thread_position_in_grid.x, y = thread_position_in_grid.y;
  const Arrangement to = {
      out_channels, volume, flipped, pitch, n_lines, n_blocks, for_tensor_ops,
      {width0, width1, width2, width3}};
  const constant int64_t* strides = values_strides + (values_ndim - 3);
  UNROLL for (int step = 0; step < 2; ++step) {
    const WeightQuad from = weight_quad(to, x, y, step);
    const long at = from.column * strides[0] + from.tap * strides[1] + from.channel * strides[2];
    float4 quad = float4(0.0f);
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i < from.available) quad[i] = float(values[at + i * strides[0]]);
    }
    store_arranged(arranged, to, x, y, step, quad);
  }
}

// The arrays are those of a PackedWeight, whose scales have the type W.
KERNEL(
    arrange_codes, inputs(words, scales, biases),
    sizes(
        out_channels, volume, flipped, pitch, n_lines, n_blocks, for_tensor_ops, width0, width1,
        width2, width3, bits, group_size, n_groups, transposed),
    outputs(arranged)) {
  const int x = thread_position_in_grid.x, y = thread_position_in_grid.y;
  const Arrangement to = {
      out_channels, volume, flipped, pitch, n_lines, n_blocks, for_tensor_ops,
      {width0, width1, width2, width3}};
  const int n_rows = transposed ? width0 + width1 + width2 + width3 : out_channels;
  const int n_words = n_groups * group_size * bits / 32;
  UNROLL for (int step = 0; step < 2; ++step) {
    const WeightQuad from = weight_quad(to, x, y, step);
    // The four codes are in one group, since group_size is a multiple of 4.
    const int first = transposed ? from.column : from.channel, group = first / group_size;
    float4 quad = float4(0.0f);
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i >= from.available) continue;
      const int row = transposed ? from.channel : from.column + i;
      const int bit = (transposed ? first + i : first) * bits, word = bit >> 5;
      const size_t word_at = volume == 1 ? offset_of(row, n_words, word)
                                         : offset_of(from.tap * n_words + word, n_rows, row);
      const size_t group_at = volume == 1 ? offset_of(row, n_groups, group)
                                          : offset_of(from.tap * n_groups + group, n_rows, row);
      const uint code = (words[word_at] >> (bit & 31)) & ((1u << bits) - 1u);
      quad[i] = float(W(float(code) * float(scales[group_at]) + float(biases[group_at])));
    }
    store_arranged(arranged, to, x, y, step, quad);
  }
}
