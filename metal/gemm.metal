// Convolution as an implicit matrix product, and its weight gradient.
#include "common.h"
#include "epilogue.h"
#include "fragments.h"
#include "weights.h"

// Adds a slab's 16 rows times 16 lines of weights. A lane brings the quad at 4 * pair of each of
// its two rows; the order of a sum's terms is free, so the lines are read in the order that
// matches.
template <typename O, int COLUMNS>
METAL_FUNC void multiply_slab(
    thread simdgroup_float8x8* sums, const thread vec<O, 4>* feats,
    const threadgroup vec<O, 4>* lines, LanePlace place) {
  constexpr int kPitch = COLUMNS / 4 + 1;
  lines += (4 * (place.row >> 1) + (place.row & 1)) * kPitch + place.pair;
  UNROLL for (int step = 0; step < 4; step += 2) {
    const simdgroup_matrix<O, 8, 8> upper = fragment_of<O>(feats[0][step], feats[0][step + 1]);
    const simdgroup_matrix<O, 8, 8> lower = fragment_of<O>(feats[1][step], feats[1][step + 1]);
    UNROLL for (int block = 0; block < COLUMNS / 16; ++block) {
      const vec<O, 4> weights = lines[step * kPitch + 4 * block];
      accumulate_quad<O>(sums + 2 * block, upper, weights);
      accumulate_quad<O>(sums + COLUMNS / 8 + 2 * block, lower, weights);
    }
  }
}

// The row that a tap brings to `row`, or -1. Unless `linked`, each row is linked to itself.
METAL_FUNC int source_of(const device int* table, int linked, int row, int volume, int tap) {
  const bool listed = linked && row >= 0 && tap < volume;
  const int source = table[listed ? offset_of(row, volume, tap) : 0];
  return listed ? source : linked ? -1 : row;
}

// A threadgroup makes ROWS rows by COLUMNS channels, and each of its SIMD groups one slab of those
// rows. They share the weights, DEPTH input channels at a time, but each gathers its own features
// straight into registers and skips the taps that its slab lacks.
//
// If FEW, there are at most four input channels, so four taps make one step, with no sort or masks.
// If WHOLE, every part's width is a multiple of 4.
KERNEL(
    gather_gemm,
    inputs(
        part0, part1, part2, part3, values, biases, words, table, order, masks, residual, bias,
        center, variance, scale, shift),
    sizes(
        first_row, n_rows, out_channels, volume, linked, flipped, steps, eps_bits, end0, end1, end2,
        in_channels, bits, group_size, n_groups, transposed),
    outputs(out)) {
  typedef typename OperandOf<T>::type O;
  constexpr int kSlabs = ROWS / kSlab, kBlocks = DEPTH / 16, kBlockQuads = 16 * (COLUMNS / 4 + 1);
  threadgroup vec<O, 4> tile[kBlocks * kBlockQuads];

  const int simd = simdgroup_index_in_threadgroup, lane = thread_index_in_simdgroup;
  const int first_column = threadgroup_position_in_grid.x * COLUMNS;
  const int first_slab = threadgroup_position_in_grid.y * kSlabs;
  const LanePlace place = place_of_lane(lane);
  const WeightSource<W> weight = {values,  biases, words,      out_channels, volume,    in_channels,
                                  flipped, bits,   group_size, n_groups,     transposed};
  int rows[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const int position = (first_slab + simd) * kSlab + 8 * i + place.row;
    rows[i] =
        position >= n_rows ? -1 : first_row + (linked && !FEW ? int(order[position]) : position);
  }
  simdgroup_float8x8 sums[COLUMNS / 4];
  clear_sums<COLUMNS / 4>(sums);
  vec<O, 4> feats[2 * kBlocks];

  for (int tap = 0; FEW && tap < volume; tap += DEPTH / 4) {
    int n_links[kBlocks];
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      n_links[block] = 0;
      UNROLL for (int i = 0; i < 2; ++i) {
        const int source = source_of(table, linked, rows[i], volume, tap + 4 * block + place.pair);
        feats[2 * block + i] = gather_quad<O, WHOLE>(part0, source, in_channels, 0);
        n_links[block] += source >= 0;
      }
    }
    const TileCorner corner = {first_column, tap, 0, in_channels};
    stage_weights<O, T, PACKED, WHOLE, true, 32 * kSlabs, COLUMNS, DEPTH>(
        tile, weight, corner, 32 * simd + lane);
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      if (simd_sum(n_links[block]) > 0) {
        multiply_slab<O, COLUMNS>(sums, feats + 2 * block, tile + block * kBlockQuads, place);
      }
    }
  }

  const int n_words = (volume + 31) >> 5;
  for (int word = 0; !FEW && word < n_words; ++word) {
    uint slab_taps = 0, pending = 0;
    for (int slab = first_slab; slab < first_slab + kSlabs && slab * kSlab < n_rows; ++slab) {
      const uint mask = linked ? masks[offset_of(slab, n_words, word)] : 1u;
      pending |= mask;
      if (slab == first_slab + simd) slab_taps = mask;
    }
    // Links are read one tap ahead, so that no load of features waits for the table.
    int next_tap = 32 * word + int(ctz(pending)), next_sources[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      next_sources[i] = source_of(table, linked, rows[i], volume, next_tap);
    }
    while (pending != 0) {
      const int tap = next_tap, sources[2] = {next_sources[0], next_sources[1]};
      const bool active = (slab_taps >> (tap & 31)) & 1u;
      pending &= pending - 1;
      next_tap = 32 * word + int(ctz(pending));
      UNROLL for (int i = 0; i < 2; ++i) {
        next_sources[i] = source_of(table, linked, rows[i], volume, next_tap);
      }
      for (int part = 0, start = 0; start < in_channels; ++part) {
        const device T* from = part == 0 ? part0 : part == 1 ? part1 : part == 2 ? part2 : part3;
        const int end = part == 0 ? end0 : part == 1 ? end1 : part == 2 ? end2 : in_channels;
        for (int channel = start; channel < end; channel += DEPTH) {
          UNROLL for (int i = 0; i < 2 * kBlocks; ++i) {
            const int within = channel - start + 16 * (i / 2) + 4 * place.pair;
            feats[i] = gather_quad<O, WHOLE>(from, sources[i % 2], end - start, within);
          }
          const TileCorner corner = {first_column, tap, channel, end};
          stage_weights<O, T, PACKED, WHOLE, false, 32 * kSlabs, COLUMNS, DEPTH>(
              tile, weight, corner, 32 * simd + lane);
          UNROLL for (int block = 0; block < kBlocks; ++block) {
            if (active && channel + 16 * block < end) {
              multiply_slab<O, COLUMNS>(sums, feats + 2 * block, tile + block * kBlockQuads, place);
            }
          }
        }
        start = end;
      }
    }
  }

  const EpilogueOperands<T, V> epilogue = {residual, bias,  center, variance,
                                           scale,    shift, steps,  eps_bits};
  UNROLL for (int i = 0; i < COLUMNS / 8; ++i) {
    const int row = rows[i / (COLUMNS / 16)];
    const int column = first_column + 16 * (i % (COLUMNS / 16)) + 4 * place.pair;
    const float4 total = quad_of_sums(sums + 2 * i);
    if (row >= 0 && column < out_channels) {
      const Line line = line_of(epilogue, out_channels, column);
      const float4 result = apply_epilogue(total, line, epilogue, row, out_channels, column);
      store_row_quad(out, row - first_row, out_channels, column, result);
    }
  }
}

// A SIMD group sums 32 output by COLUMNS input channels of one tap, over every n_splits-th slab
// that has the tap. It shares nothing, so there are no barriers, and its order of sums is fixed.
// If WHOLE, both widths are multiples of 4.
KERNEL(
    weight_gradient, inputs(feats, cotangent, table, order, masks),
    sizes(first_row, n_rows, out_channels, volume, linked, flipped, in_channels, n_splits),
    outputs(partials)) {
  typedef typename OperandOf<T>::type O;
  constexpr int kBlocks = COLUMNS / 16;
  const int lane = thread_index_in_simdgroup;
  const LanePlace place = place_of_lane(lane);
  const int out_tiles = (out_channels + 31) / 32, in_tiles = (in_channels + COLUMNS - 1) / COLUMNS;
  int item = threadgroup_position_in_grid.x * 4 + simdgroup_index_in_threadgroup;
  const int out_channel = item % out_tiles * 32 + 4 * place.row;
  item /= out_tiles;
  const int in_channel = item % in_tiles * COLUMNS + 4 * place.pair;
  item /= in_tiles;
  const int tap = item % volume, split = item / volume;
  const int n_slabs = (n_rows + kSlab - 1) / kSlab, n_words = (volume + 31) >> 5;

  simdgroup_float8x8 sums[8 * kBlocks];
  clear_sums<8 * kBlocks>(sums);
  for (int first_slab = split; first_slab < n_slabs; first_slab += 32 * n_splits) {
    const int slab = first_slab + lane * n_splits;
    const bool has_tap =
        slab < n_slabs &&
        (!linked || ((masks[offset_of(slab, n_words, tap >> 5)] >> (tap & 31)) & 1u));
    for (uint pending = simd_sum(has_tap ? 1u << lane : 0u); pending != 0; pending &= pending - 1) {
      const int position =
          (first_slab + int(ctz(pending)) * n_splits) * kSlab + (lane & (kSlab - 1));
      const int row =
          position >= n_rows ? -1 : first_row + (linked ? int(order[position]) : position);
      const int source = source_of(table, linked, row, volume, tap);
      const int target = source < 0 ? -1 : row;
      UNROLL for (int start = 0; start < kSlab; start += 8) {
        const int even_row = simd_shuffle(target, ushort(start + 2 * place.pair));
        const int odd_row = simd_shuffle(target, ushort(start + 2 * place.pair + 1));
        const int source_row = simd_shuffle(source, ushort(start + place.row));
        const vec<O, 4> even =
            gather_quad<O, WHOLE>(cotangent, even_row, out_channels, out_channel);
        const vec<O, 4> odd = gather_quad<O, WHOLE>(cotangent, odd_row, out_channels, out_channel);
        vec<O, 4> gathered[kBlocks];
        UNROLL for (int block = 0; block < kBlocks; ++block) {
          gathered[block] =
              gather_quad<O, WHOLE>(feats, source_row, in_channels, in_channel + 16 * block);
        }
        UNROLL for (int i = 0; i < 4; ++i) {
          const simdgroup_matrix<O, 8, 8> left = fragment_of<O>(even[i], odd[i]);
          UNROLL for (int block = 0; block < kBlocks; ++block) {
            accumulate_quad<O>(sums + 2 * (i * kBlocks + block), left, gathered[block]);
          }
        }
      }
    }
  }

  const int weight_tap = flipped ? volume - 1 - tap : tap;
  UNROLL for (int i = 0; i < 4 * kBlocks; ++i) {
    const int channel = out_channel + i / kBlocks, column = in_channel + 16 * (i % kBlocks);
    const float4 total = quad_of_sums(sums + 2 * i);
    if (channel < out_channels) {
      const int row = (split * out_channels + channel) * volume + weight_tap;
      store_row_quad(partials, row, in_channels, column, total);
    }
  }
}
