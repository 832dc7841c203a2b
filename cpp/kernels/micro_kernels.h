// The inner loops. simd/ builds this table once for each instruction set.
#pragma once

#include "kernels/types.h"

namespace lattice {

// A weight tile has at most kTileDepth input channels and kTileWidth output channels. Its width,
// and that of every float32 working row, is a multiple of kWidthStep.
constexpr int kTileDepth = 128;
constexpr int kTileWidth = 64;
constexpr int kWidthStep = 16;

// The links of one tap within a run of output rows. Slots number those rows, and ascend.
struct Links {
  const int32_t* sources = nullptr;
  const uint16_t* slots = nullptr;
  int count = 0;
};

// Float32 running sums: row `slot - first_slot` belongs to output row `rows[slot]`.
struct Sums {
  float* data;
  int width;
  int first_slot;
  const int32_t* rows;

  LATTICE_INLINE float* at(int slot) const { return data + int64_t{slot - first_slot} * width; }
};

struct Destination {
  Matrix out;
  Epilogue epilogue;
};

// sums[slot] += feats[source] @ tile, for every link.
struct TapProduct {
  Matrix feats;
  Links links;
  const float* tile;
  Sums sums;
  // What the next product will read, which is worth fetching meanwhile. The tile may be null.
  Matrix next_feats;
  Links next_links;
  const float* next_tile;
  const Destination* finish;  // If set, these are the rows' last terms: finish them too.
};

// sums[m][n] += the sum over p of left[p][m] * right[p][n], where both are float32.
struct OuterProduct {
  Matrix left;
  Matrix right;
  float* sums;  // Rows as wide as `right`.
  // The rows that will be gathered next: `rows` addresses for each side, and their lengths.
  const char* const* upcoming[2];
  int upcoming_bytes[2];
};

struct RowPair {
  const char* left;
  const char* right;
};

// The same sums, over rows that are read where they lie. The list goes on for kPairsAhead pairs
// more, which are only fetched.
constexpr int kPairsAhead = 8;
struct NarrowOuterProduct {
  const RowPair* pairs;
  int count;
  float* sums;
  int height;
  int width;  // A multiple of kWidthStep.
};

struct TileRange {
  int tap;
  int first_in;
  int depth;
  int first_out;
  int columns;
  int width;
};

// Segments with no skipped entry, whose sources are readable kReduceLookahead entries past the end.
constexpr int kReduceLookahead = 16;
struct SegmentReduction {
  Matrix values;
  Segments segments;
  Reduction mode;
  Matrix wanted;
  Matrix payload;
  Matrix out;  // In the dtype of the values, or float32.
  // The row of `out` and `wanted` for each segment; null if they are in order.
  const int32_t* rows = nullptr;
  // If given, a sum starts from `shift`, and entry e is multiplied by row taps[e] of the factors.
  Matrix factors = {};
  const int32_t* taps = nullptr;
  const float* shift = nullptr;
};

// Attention holds the scores of this many keys and queries at a time.
constexpr int kKeyTile = 48;
constexpr int kQueryTile = 64;

// One head's columns, and some queries that all meet the same keys.
struct HeadTask {
  Matrix queries;
  Matrix keys;
  Matrix values;
  RowSet query_rows;
  RowSet key_rows;
  int head;
  float* workspace;
};

// The floats that a task may need. `width` adds the padded widths of a key and a value.
constexpr int64_t attention_workspace(int64_t queries, int64_t width) {
  return (2 * kKeyTile + width) * kQueryTile + (queries + kQueryTile) * (2 + 3 * width);
}

struct HeadGradient {
  Matrix out;
  const float* log_totals;
  Matrix cotangent;
  Matrix of_queries;
  // These are added to: a padded row for each of the task's keys, and the head's column.
  float* of_keys;
  float* of_values;
  double* of_table;
};

struct MicroKernels {
  const char* name;

  // tile[in][out], rounded to `precision`. Columns past the range hold harmless filler.
  void (*load_tile)(const Weight&, const TileRange&, Dtype precision, float* tile);
  void (*multiply)(const TapProduct&);
  // The same for float32 rows without gaps, where the depth and the width are each 16 or 32.
  void (*multiply_narrow)(const TapProduct&);
  void (*multiply_outer)(const OuterProduct&);
  void (*multiply_narrow_outer)(const NarrowOuterProduct&);
  // totals += feats[source] * cotangent[rows[slot]].
  void (*correlate_depthwise)(const Matrix& feats, const Matrix& cotangent, const Links&,
                              const int32_t* rows, float* totals);
  // Write the first `count` rows of the sums through the epilogue, and clear them.
  void (*finish)(const Sums&, int count, const Destination&);
  // Widen the values at each address into a float32 row of `out`, padded with zeros.
  void (*gather)(const char* const* addresses, int columns, Dtype dtype, const Matrix& out);
  // Likewise for the listed rows of a matrix, which it fetches as it goes.
  void (*gather_listed)(const Matrix&, const int32_t* rows, const Matrix& out);

  void (*reduce)(const SegmentReduction&);
  void (*affine)(RowSet, const Matrix& values, const float* center, const Destination&);
  void (*combine)(RowSet, const ChannelTerms&, const Matrix& out);
  // Add the two sums to two padded rows. Without a cotangent, g is `values - center` too.
  void (*sum_channels)(RowSet, const ChannelTerms&, float* first, float* second);
  void (*normalize_rows)(RowSet, const RowNorm&, const Matrix& out);
  // Write the values' gradient, and add those of the shift and the scale to two padded rows.
  void (*normalize_rows_gradient)(RowSet, const RowNorm&, const Matrix& cotangent,
                                  const Matrix& out, float* of_shift, float* of_scale);
  void (*apply_curve)(RowSet, const CurveTerms&);
  void (*cross_entropy)(RowSet, const LossTerms&);

  // `log_totals` points at the head's column.
  void (*attend)(const Scoring&, const HeadTask&, const Matrix& out, float* log_totals);
  void (*attend_gradient)(const Scoring&, const HeadTask&, const HeadGradient&);
  // Round consecutive padded rows into some rows of `out`.
  void (*write_head)(float* sums, RowSet, const Matrix& out);
};

}  // namespace lattice
