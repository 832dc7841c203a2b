// Convolution as an implicit matrix product. A SIMD group makes ROWS rows by COLUMNS channels. It
// reads features and arranged weights straight into registers, up to DEPTH channels at a time, and
// waits for no other SIMD group.
#include "simdgroup.h"
#include "epilogue.h"
#include "schedule.h"

// Up to four arrays, whose concatenation is the features. Those that are absent have no width.
template <typename T>
struct Parts {
  const device T* values[4];
  int widths[4];
};

// The row that a lane brings to each group for one tap, and whether each of two slabs has the tap.
template <int GROUPS>
struct Sources {
  int rows[GROUPS];
  bool is_active[2];
};

// A lane's share of a block of 16 x 16 weights. See weights.metal.
template <typename T>
struct alignas(16) LaneWeights {
  vec<T, 4> quads[2];
};

// A lane's first weights, for the tile that starts at `column`.
template <typename T>
METAL_FUNC const device LaneWeights<T>* lane_weights(
    const device T* arranged, int column, int n_lines, int lane) {
  return (const device LaneWeights<T>*)(arranged + offset_of(column, n_lines, 0)) + lane;
}

template <int BLOCKS, typename T>
METAL_FUNC void load_weights(thread vec<T, 4>* quads, const device LaneWeights<T>* weights) {
  UNROLL for (int i = 0; i < 2 * BLOCKS; ++i) quads[i] = weights[32 * (i / 2)].quads[i % 2];
}

// Adds STEPS times 16 channels. The rows lie at `offsets` bytes from `values`, and this lane has
// `available` channels from there on. All the loads come first, so that they wait side by side.
template <int GROUPS, int BLOCKS, int STEPS, bool GAPS, typename T, typename Offset>
METAL_FUNC void add_channels(
    thread float4* sums, Sources<GROUPS> sources, const device T* values,
    const thread Offset* offsets, const device LaneWeights<T>* weights, bool is_whole,
    int available) {
  vec<T, 4> feats[STEPS * GROUPS], lines[STEPS * 2 * BLOCKS];
  load_weights<STEPS * BLOCKS, T>(lines, weights);
  if (is_whole) {
    UNROLL for (int i = 0; i < STEPS * GROUPS; ++i) {
      feats[i] = load_quad<T>(past(values, offsets[i % GROUPS]) + 16 * (i / GROUPS), 4);
    }
  } else {
    UNROLL for (int i = 0; i < GROUPS; ++i) {
      feats[i] = load_quad<T>(past(values, offsets[i]), available);
    }
  }
  UNROLL for (int i = 0; GAPS && i < STEPS * GROUPS; ++i) {
    if (sources.rows[i % GROUPS] < 0) feats[i] = vec<T, 4>(T(0));
  }
  constexpr int kTogether = GAPS ? kSlab / 8 : GROUPS;
  UNROLL for (int group = 0; group < GROUPS; group += kTogether) {
    if (GROUPS > kTogether && !sources.is_active[group / kTogether]) continue;
    UNROLL for (int step = 0; step < STEPS; ++step) {
      multiply_rows<kTogether, BLOCKS, T>(
          sums + group * BLOCKS, feats + step * GROUPS + group, lines + step * 2 * BLOCKS);
    }
  }
}

// Adds one tap. If GAPS, the groups make up slabs, and a source may be -1. Otherwise the links are
// packed, and the host has seen to it that offsets fit 32 bits.
template <int GROUPS, int BLOCKS, int DEPTH, bool GAPS, typename T>
METAL_FUNC void add_tap(
    thread float4* sums, Sources<GROUPS> sources, Parts<T> parts,
    const device LaneWeights<T>* weights, int pair) {
  typedef conditional_t<GAPS, size_t, uint> Offset;
  // Beside many sums, a deep step would not fit into 128 registers.
  constexpr int kSteps = GROUPS * BLOCKS > 8 ? 1 : DEPTH / 16, kDepth = 16 * kSteps;
  const device T* values = parts.values[0];
  int left = parts.widths[0];
  NO_UNROLL for (int part = 1; left > 0; ++part) {
    Offset offsets[GROUPS];
    UNROLL for (int i = 0; i < GROUPS; ++i) {
      const int row = GAPS ? max(sources.rows[i], 0) : sources.rows[i];
      offsets[i] = bytes_to<Offset, T>(row, left, 4 * pair);
    }
    NO_UNROLL for (; left >= kDepth; left -= kDepth, values += kDepth) {
      add_channels<GROUPS, BLOCKS, kSteps, GAPS>(sums, sources, values, offsets, weights, true, 0);
      weights += 32 * kSteps * BLOCKS;
    }
    NO_UNROLL for (; left > 0; left -= 16, values += 16) {
      add_channels<GROUPS, BLOCKS, 1, GAPS>(
          sums, sources, values, offsets, weights, kSteps > 1 && left >= 16, left - 4 * pair);
      weights += 32 * BLOCKS;
    }
    left = 0;
    if (parts.widths[1] == 0) break;
    UNROLL for (int i = 1; i < 4; ++i) {
      values = part == i ? parts.values[i] : values;
      left = part == i ? parts.widths[i] : left;
    }
  }
}

// Adds one tap's packed links to their rows' sums, in threadgroup memory. A row of sums is a slot.
// The links that fill up the last groups have no slot, and their products are dropped.
template <int GROUPS, int ROWS, int BLOCKS, int DEPTH, typename T>
METAL_FUNC void add_links(
    threadgroup float4* totals, const thread uint* links, Parts<T> parts,
    const device LaneWeights<T>* weights, int pair) {
  float4 sums[GROUPS * BLOCKS];
  Sources<GROUPS> sources = {};
  UNROLL for (int group = 0; group < GROUPS; ++group) {
    const int listed = slot_of(links[group]);
    const int slot = group < GROUPS - kGroupsAtOnce ? listed : min(listed, ROWS - 1);
    sources.rows[group] = int(links[group] >> kSlotBits);
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      sums[group * BLOCKS + block] = totals[slot * 4 * BLOCKS + 4 * block + pair];
    }
  }
  add_tap<GROUPS, BLOCKS, DEPTH, false, T>(sums, sources, parts, weights, pair);
  simdgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (int group = 0; group < GROUPS; ++group) {
    const int slot = slot_of(links[group]);
    if (group < GROUPS - kGroupsAtOnce || slot < ROWS) {
      UNROLL for (int block = 0; block < BLOCKS; ++block) {
        totals[slot * 4 * BLOCKS + 4 * block + pair] = sums[group * BLOCKS + block];
      }
    }
  }
}

// Each number of groups has code of its own, so that the inner loop has no branches.
template <int GROUPS, int ROWS, int BLOCKS, int DEPTH, typename T>
struct LinksUpTo {
  METAL_FUNC static void add(
      int n_links, threadgroup float4* totals, const thread uint* links, Parts<T> parts,
      const device LaneWeights<T>* weights, int pair) {
    typedef LinksUpTo<GROUPS - kGroupsAtOnce, ROWS, BLOCKS, DEPTH, T> Fewer;
    if (n_links > 8 * (GROUPS - kGroupsAtOnce)) {
      add_links<GROUPS, ROWS, BLOCKS, DEPTH, T>(totals, links, parts, weights, pair);
    } else {
      Fewer::add(n_links, totals, links, parts, weights, pair);
    }
  }
};

template <int ROWS, int BLOCKS, int DEPTH, typename T>
struct LinksUpTo<0, ROWS, BLOCKS, DEPTH, T> {
  METAL_FUNC static void add(
      int, threadgroup float4*, const thread uint*, Parts<T>, const device LaneWeights<T>*, int) {}
};

// Multiplies only the links that there are, eight to a group, as pack_links has listed them. The
// SIMDS SIMD groups of a threadgroup take the same rows and adjacent columns.
KERNEL(
    packed_gemm,
    inputs(
        part0, part1, part2, part3, arranged, order, jobs, links, residual, bias, center, variance,
        scale, shift),
    sizes(
        first_row, n_rows, steps, eps_bits, out_channels, volume, pitch, width0, width1, width2,
        width3),
    outputs(out)) {
  constexpr int kGroups = ROWS / 8, kBlocks = COLUMNS / 16, kQuads = COLUMNS / 4;
  threadgroup float4 shared[SIMDS * ROWS * kQuads];
  threadgroup float4* totals = shared + simdgroup_index_in_threadgroup * ROWS * kQuads;
  const int lane = thread_index_in_simdgroup, pack = thread_position_in_grid.y;
  const int first_column = int(thread_position_in_grid.x >> 5) * COLUMNS;
  const LanePlace place = place_of_lane(lane);
  const Parts<T> parts = {{part0, part1, part2, part3}, {width0, width1, width2, width3}};
  const device LaneWeights<T>* weights = lane_weights(arranged, first_column, volume * pitch, lane);
  for (int i = lane; i < ROWS * kQuads; i += 32) totals[i] = float4(0.0f);

  // Jobs are read two taps ahead and links one, so that only features are ever waited for.
  const device int* listed = jobs + offset_of(pack, volume + 2, 0);
  const device uint* own_links = links + offset_of(pack, volume * ROWS, place.row * kGroups);
  int job = listed[0], next_job = listed[1];
  uint next_links[kGroups];
  UNROLL for (int i = 0; i < kGroups; ++i) next_links[i] = own_links[tap_of(job) * ROWS + i];
  for (int number = 2; job != 0; ++number) {
    const int later_job = listed[number];
    uint held[kGroups];
    UNROLL for (int i = 0; i < kGroups; ++i) {
      held[i] = next_links[i];
      next_links[i] = own_links[tap_of(next_job) * ROWS + i];
    }
    simdgroup_barrier(mem_flags::mem_threadgroup);
    LinksUpTo<kGroups, ROWS, kBlocks, DEPTH, T>::add(
        slot_of(uint(job)), totals, held, parts,
        weights + offset_of(tap_of(job), 2 * kBlocks * pitch, 0), place.pair);
    job = next_job;
    next_job = later_job;
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);

  // Adjacent lanes finish adjacent quads, so a row is written in one piece.
  constexpr int kRowsAtOnce = 32 / kQuads, kEach = 16 / kRowsAtOnce;
  const int quad = lane % kQuads, column = first_column + 4 * quad;
  if (column >= out_channels) return;
  const EpilogueOperands<T, V> epilogue = {residual, bias,  center, variance,
                                           scale,    shift, steps,  eps_bits};
  const Line line = line_of(epilogue, out_channels, column);
  NO_UNROLL for (int first_slot = lane / kQuads; first_slot < ROWS; first_slot += 16) {
    float4 sums[kEach];
    int rows[kEach];
    UNROLL for (int i = 0; i < kEach; ++i) {
      const int slot = first_slot + i * kRowsAtOnce;
      sums[i] = totals[slot * kQuads + quad];
      rows[i] = order[pack * ROWS + slot];
    }
    finish_quads<kEach>(out, sums, rows, first_row, line, epilogue, out_channels, column);
  }
}

// Writes sums that have stayed in registers.
template <int GROUPS, int BLOCKS, typename T, typename V>
METAL_FUNC void finish_slabs(
    device T* out, const thread float4* sums, const thread int* rows, int first_row,
    EpilogueOperands<T, V> epilogue, int out_channels, int first_column) {
  UNROLL for (int block = 0; block < BLOCKS; ++block) {
    const int column = first_column + 16 * block;
    if (column >= out_channels) continue;
    float4 quads[GROUPS];
    UNROLL for (int i = 0; i < GROUPS; ++i) quads[i] = sums[i * BLOCKS + block];
    const Line line = line_of(epilogue, out_channels, column);
    finish_quads<GROUPS>(out, quads, rows, first_row, line, epilogue, out_channels, column);
  }
}

// The row that a tap brings to `row`, or -1.
METAL_FUNC int source_of(const device int* table, int first_row, int row, int volume, int tap) {
  const bool listed = row >= 0 && tap < volume;
  const int source = table[listed ? offset_of(first_row + row, volume, tap) : 0];
  return listed ? source : -1;
}

// Keeps the sums of one or two slabs in registers, and multiplies a whole slab by each tap that one
// of its rows has. Unless `linked`, each row is linked to itself.
KERNEL(
    slab_gemm,
    inputs(
        part0, part1, part2, part3, arranged, order, masks, table, residual, bias, center, variance,
        scale, shift),
    sizes(
        first_row, n_rows, steps, eps_bits, out_channels, volume, pitch, width0, width1, width2,
        width3, linked),
    outputs(out)) {
  constexpr int kGroups = ROWS / 8, kBlocks = COLUMNS / 16;
  const int lane = thread_index_in_simdgroup, first = int(thread_position_in_grid.y) * ROWS;
  const int first_column = int(thread_position_in_grid.x >> 5) * COLUMNS;
  const LanePlace place = place_of_lane(lane);
  const Parts<T> parts = {{part0, part1, part2, part3}, {width0, width1, width2, width3}};
  const device LaneWeights<T>* weights = lane_weights(arranged, first_column, volume * pitch, lane);
  int rows[kGroups];
  UNROLL for (int i = 0; i < kGroups; ++i) {
    const int position = first + 8 * i + place.row;
    rows[i] = linked ? order[position] : position < n_rows ? position : -1;
  }
  float4 sums[kGroups * kBlocks];
  UNROLL for (int i = 0; i < kGroups * kBlocks; ++i) sums[i] = float4(0.0f);

  const int n_words = (volume + 31) >> 5;
  for (int word = 0; word < n_words; ++word) {
    const uint upper = linked ? masks[offset_of(first / kSlab, n_words, word)] : 1u;
    const uint lower = linked ? masks[offset_of((first + ROWS) / kSlab - 1, n_words, word)] : 1u;
    // Links are read one tap ahead, so that no load of features waits for the table.
    uint pending = upper | lower;
    int next_tap = 32 * word + int(ctz(pending)), next_sources[kGroups];
    UNROLL for (int i = 0; i < kGroups; ++i) {
      next_sources[i] = linked ? source_of(table, first_row, rows[i], volume, next_tap)
                               : first_row + max(rows[i], 0);
    }
    while (pending != 0) {
      const device LaneWeights<T>* lines = weights + offset_of(next_tap, 2 * kBlocks * pitch, 0);
      const uint bit = pending & ~(pending - 1);
      pending -= bit;
      next_tap = 32 * word + int(ctz(pending));
      Sources<kGroups> sources = {{}, {(bit & upper) != 0, (bit & lower) != 0}};
      UNROLL for (int i = 0; i < kGroups; ++i) {
        sources.rows[i] = next_sources[i];
        next_sources[i] = source_of(table, first_row, rows[i], volume, next_tap);
      }
      add_tap<kGroups, kBlocks, DEPTH, true, T>(sums, sources, parts, lines, place.pair);
    }
  }

  const EpilogueOperands<T, V> epilogue = {residual, bias,  center, variance,
                                           scale,    shift, steps,  eps_bits};
  finish_slabs<kGroups, kBlocks>(
      out, sums, rows, first_row, epilogue, out_channels, first_column + 4 * place.pair);
}

// For at most four input channels: four taps make one step of a slab, and the rows are not sorted.
KERNEL(
    few_channel_gemm,
    inputs(feats, arranged, table, residual, bias, center, variance, scale, shift),
    sizes(first_row, n_rows, steps, eps_bits, out_channels, volume, in_channels), outputs(out)) {
  constexpr int kBlocks = COLUMNS / 16;
  const int lane = thread_index_in_simdgroup, first = int(thread_position_in_grid.y) * kSlab;
  const int first_column = int(thread_position_in_grid.x >> 5) * COLUMNS;
  const LanePlace place = place_of_lane(lane);
  const device LaneWeights<T>* weights =
      lane_weights(arranged, first_column, 4 * ((volume + 3) & ~3), lane);
  int rows[2], next_sources[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const int position = first + 8 * i + place.row;
    rows[i] = position < n_rows ? position : -1;
    next_sources[i] = source_of(table, first_row, rows[i], volume, place.pair);
  }
  float4 sums[2 * kBlocks];
  UNROLL for (int i = 0; i < 2 * kBlocks; ++i) sums[i] = float4(0.0f);

  for (int tap = 0; tap < volume; tap += 4, weights += 32 * kBlocks) {
    int sources[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      sources[i] = next_sources[i];
      next_sources[i] = source_of(table, first_row, rows[i], volume, tap + 4 + place.pair);
    }
    if (!simd_any(sources[0] >= 0 || sources[1] >= 0)) continue;
    vec<T, 4> quads[2], lines[2 * kBlocks];
    load_weights<kBlocks, T>(lines, weights);
    UNROLL for (int i = 0; i < 2; ++i) quads[i] = row_quad<T>(feats, sources[i], in_channels, 0);
    multiply_rows<2, kBlocks, T>(sums, quads, lines);
  }

  const EpilogueOperands<T, V> epilogue = {residual, bias,  center, variance,
                                           scale,    shift, steps,  eps_bits};
  finish_slabs<2, kBlocks>(
      out, sums, rows, first_row, epilogue, out_channels, first_column + 4 * place.pair);
}
