// Attention and its gradient, for one head of one group. Scores exist one tile at a time, with a
// key in each row and a query in each lane. So the softmax needs no sum across lanes, and a head
// may have any width.
#pragma once

#include "kernels/simd/vector.h"

namespace lattice::LATTICE_ISA::attention {

constexpr float kLog2E = 1.44269504f;

// 2^x for x up to a little above 0. A weight too small to matter is 0, and never subnormal, since
// those are slow.
LATTICE_INLINE Vec power_of_two(Vec x) {
  constexpr float kLeast = -80;
#if defined(LATTICE_AVX512)
  const Vec rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  constexpr float kTerms[] = {0.00186713958f, 0.00901701018f, 0.0557999275f,
                              0.240164446f,   0.693151312f,   1};
#else
  // Adding 1.5 * 2^23 rounds to a whole number, which is then the bottom of the word.
  const Vec shifted = x + (0x1.8p23f + 127), rest = x - (shifted - (0x1.8p23f + 127));
  constexpr float kTerms[] = {0.0013264736f, 0.00967151585f, 0.0555073375f,
                              0.24022242f,   0.693146978f,   1};
#endif
  Vec series = splat(kTerms[0]);
  LATTICE_UNROLL
  for (int term = 1; term < 6; ++term) series = multiply_add(series, rest, splat(kTerms[term]));
#if defined(LATTICE_AVX512)
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(kLeast), _CMP_NLT_UQ), series, x);
#else
  return select(x < kLeast, Vec{}, series * (Vec)((Words)shifted << 23));
#endif
}

// out[m][n] = the sum over p of left(m, p) * right[p][n], added to `out` if `adds`.
struct Product {
  const float* left;
  int64_t left_row_step;
  int64_t left_step;
  const float* right;
  float* out;
  int64_t pitch;  // Of `right` and `out`.
  int rows;
  int vectors;
  int depth;
  bool adds;
};

template <int Rows, int Vectors>
LATTICE_INLINE void multiply_tile(const Product& product, int first_row, int column) {
  const float* left = product.left + first_row * product.left_row_step;
  const float* right = product.right + column;
  float* const out = product.out + first_row * product.pitch + column;
  Vec sums[Rows * Vectors];
  LATTICE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    LATTICE_UNROLL
    for (int v = 0; v < Vectors; ++v)
      sums[row * Vectors + v] = product.adds ? load(out, row * product.pitch + v * kLanes) : Vec{};
  }
  int remaining = product.depth;
  do {
    Vec line[Vectors];
    LATTICE_UNROLL
    for (int v = 0; v < Vectors; ++v) line[v] = load(right, v * kLanes);
    LATTICE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec factor = splat(left[row * product.left_row_step]);
      LATTICE_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[row * Vectors + v] = multiply_add(factor, line[v], sums[row * Vectors + v]);
    }
    left += product.left_step, right += product.pitch;
  } while (--remaining);
  LATTICE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    LATTICE_UNROLL
    for (int v = 0; v < Vectors; ++v)
      store(out, row * product.pitch + v * kLanes, sums[row * Vectors + v]);
  }
}

template <int Vectors>
__attribute__((noinline)) void multiply_columns(const Product& operands, int column) {
  const Product product = operands;
  constexpr int kRows = tile_rows(Vectors);
  int row = 0;
  for (; row + kRows <= product.rows; row += kRows)
    multiply_tile<kRows, Vectors>(product, row, column);
  for (; row + 4 <= product.rows; row += 4) multiply_tile<4, Vectors>(product, row, column);
  for (; row + 2 <= product.rows; row += 2) multiply_tile<2, Vectors>(product, row, column);
  if (row < product.rows) multiply_tile<1, Vectors>(product, row, column);
}

LATTICE_INLINE void multiply(const Product& product) {
  for (int first = 0; first < product.vectors; first += kTileVectors) {
    with_constant<kTileVectors>(product.vectors - first, [&](auto vectors) LATTICE_LAMBDA {
      multiply_columns<vectors.value>(product, first * kLanes);
    });
  }
}

// One head's channels of some rows, as float32 rows padded with zeros.
struct Rows {
  float* data;
  int width;

  LATTICE_INLINE int pitch() const { return round_up(width, kWidthStep); }
  LATTICE_INLINE float* at(int64_t row) const { return data + row * pitch(); }
  LATTICE_INLINE Rows from(int64_t row) const { return {at(row), width}; }
};

// The same with a query in each lane: kQueryTile floats for each channel.
struct Columns {
  float* data;
  int width;

  LATTICE_INLINE Columns from(int query) const { return {data + int64_t{query} * width, width}; }
  LATTICE_INLINE float& at(int query, int channel) const {
    return data[int64_t{channel} * kQueryTile + query];
  }
};

inline void read_rows(const Matrix& from, RowSet rows, float factor, Rows to) {
  with_type(from.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    for (int64_t at = 0; at < rows.count; ++at) {
      const char* row = from.row(rows[at]);
      for_vectors(to.width, [&](int column, auto lanes) LATTICE_LAMBDA {
        store(to.at(at), column, load<T>(row, column, lanes) * factor);
      });
    }
  });
}

inline void write_rows(Rows from, RowSet rows, const Matrix& to) {
  with_type(to.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    for (int64_t at = 0; at < rows.count; ++at) {
      for_vectors(from.width, [&](int column, auto lanes) LATTICE_LAMBDA {
        store<T>(to.row(rows[at]), column, load(from.at(at), column), lanes);
      });
    }
  });
}

inline void write_head(float* from, RowSet rows, const Matrix& to) {
  write_rows({from, to.columns}, rows, to);
}

LATTICE_INLINE void fetch_rows(const Matrix& from, RowSet rows) {
  for (int64_t at = 0; at < rows.count; ++at) fetch_row(from.row(rows[at]), from.row_bytes());
}

LATTICE_INLINE void fill(float* data, int64_t count, float value) {
  for (int64_t at = 0; at < count; at += kLanes) store(data, at, splat(value));
}

// Only the vectors that hold some of `count` queries.
LATTICE_INLINE void clear(Columns columns, int count) {
  for (int query = 0; query < count; query += kLanes) {
    const Columns tile = columns.from(query / kQueryTile * kQueryTile);
    for (int channel = 0; channel < columns.width; ++channel)
      store(&tile.at(query % kQueryTile, channel), 0, Vec{});
  }
}

// Lanes past the last query are zero.
inline void to_columns(Rows from, int count, float factor, Columns to) {
  for (int channel = 0; channel < to.width; ++channel) {
    store(&to.at(0, channel), (count - 1) / kLanes * kLanes, Vec{});
    for (int query = 0; query < count; ++query)
      to.at(query, channel) = from.at(query)[channel] * factor;
  }
}

inline void to_rows(Columns from, int count, const float* factors, Rows to) {
  for (int query = 0; query < count; ++query) {
    store(to.at(query), (to.width - 1) / kLanes * kLanes, Vec{});
    for (int channel = 0; channel < to.width; ++channel)
      to.at(query)[channel] = from.at(query, channel) * factors[query];
  }
}

// Up to kKeyTile keys and kQueryTile queries. Its scores are in base 2.
struct Tile {
  RowSet keys;
  RowSet queries;

  LATTICE_INLINE int n_keys() const { return keys.count; }
  LATTICE_INLINE int vectors() const { return ceil_div(queries.count, kLanes); }

  // scores[key][query] = left[key] . right[query]
  LATTICE_INLINE void compare(Rows left, Columns right, float* scores) const {
    multiply({left.data, left.pitch(), 1, right.data, scores, kQueryTile, n_keys(), vectors(),
              left.width, false});
  }
  // sums[query] += the sum over keys of weights[key][query] * terms[key]
  LATTICE_INLINE void sum_keys(const float* weights, Rows terms, Columns sums) const {
    multiply({terms.data, 1, terms.pitch(), weights, sums.data, kQueryTile, terms.width, vectors(),
              n_keys(), true});
  }
  // sums[key] += the sum over queries of weights[key][query] * terms[query]
  LATTICE_INLINE void sum_queries(const float* weights, Rows terms, Rows sums) const {
    multiply({weights, kQueryTile, 1, terms.data, sums.data, terms.pitch(), n_keys(),
              int(ceil_div(terms.width, kLanes)), int(queries.count), true});
  }
};

// Call body(place in the tile, row of the table) for each score and each axis.
template <typename Body>
LATTICE_INLINE void for_offsets(const Scoring& scoring, const Tile& tile, const Body& body) {
  const int64_t reach = scoring.reach, axes = scoring.axes;
  for (int64_t axis = 0; axis < axes; ++axis) {
    int32_t asked[kQueryTile];
    for (int query = 0; query < tile.queries.count; ++query)
      asked[query] = scoring.cells[tile.queries[query] * axes + axis];
    for (int key = 0; key < tile.n_keys(); ++key) {
      const int64_t known = scoring.cells[tile.keys[key] * axes + axis];
      for (int query = 0; query < tile.queries.count; ++query) {
        const int64_t offset = -lesser(-lesser(asked[query] - known, reach), reach);
        body(key * kQueryTile + query, axis * (2 * reach + 1) + reach + offset);
      }
    }
  }
}

inline void add_bias(const Scoring& scoring, int head, const Tile& tile, float* scores) {
  const float* table = scoring.table + head;
  const int heads = scoring.heads;
  for_offsets(scoring, tile, [&](int place, int64_t row) LATTICE_LAMBDA {
    scores[place] += table[row * heads] * kLog2E;
  });
}

LATTICE_INLINE Words scramble(Words bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

// Zero the weights that dropout takes, and scale up the others.
inline void drop(const Scoring& scoring, int head, const Tile& tile, float* weights) {
  const uint32_t threshold = scoring.dropout * 0x1p24f;
  const float gain = 1 / (1 - scoring.dropout);
  for (int first = 0; first < tile.queries.count; first += kLanes) {
    Words streams{};
    for (int lane = 0; lane < lesser<int>(kLanes, tile.queries.count - first); ++lane)
      streams[lane] = uint32_t(tile.queries[first + lane]) * scoring.heads + head;
    streams = scramble(streams ^ scoring.seed);
    for (int key = 0; key < tile.n_keys(); ++key) {
      const Ints kept = scramble(streams + uint32_t(tile.keys[key])) >> 8 >= threshold;
      float* row = weights + key * kQueryTile;
      store(row, first, select(kept, load(row, first) * gain, Vec{}));
    }
  }
}

// Turn scores into weights below each query's largest score so far, and bring its total and its
// sums to that level.
template <int Vectors>
LATTICE_INLINE void soften(float* scores, int n_keys, float* peaks, float* totals, Columns sums) {
  Vec peak[Vectors], total[Vectors];
  LATTICE_UNROLL
  for (int v = 0; v < Vectors; ++v) peak[v] = load(peaks, v * kLanes), total[v] = Vec{};
  for (int key = 0; key < n_keys; ++key) {
    LATTICE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec score = load(scores, key * kQueryTile + v * kLanes);
      peak[v] = select(peak[v] > score, peak[v], score);
    }
  }
  for (int key = 0; key < n_keys; ++key) {
    LATTICE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec weight = power_of_two(load(scores, key * kQueryTile + v * kLanes) - peak[v]);
      store(scores, key * kQueryTile + v * kLanes, weight);
      total[v] += weight;
    }
  }
  LATTICE_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Vec decay = power_of_two(load(peaks, v * kLanes) - peak[v]);
    store(peaks, v * kLanes, peak[v]);
    store(totals, v * kLanes, multiply_add(load(totals, v * kLanes), decay, total[v]));
    for (int channel = 0; channel < sums.width; ++channel) {
      float* sum = &sums.at(v * kLanes, channel);
      store(sum, 0, load(sum, 0) * decay);
    }
  }
}

// A tile's keys and values are staged where the queries pass on their way in and out.
static_assert(kKeyTile <= kQueryTile);

// Hands out a task's workspace.
struct Arena {
  float* next;

  LATTICE_INLINE float* floats(int64_t count) { return (next += count) - count; }
  LATTICE_INLINE Rows rows(int count, int width) {
    return {floats(count * round_up(width, kWidthStep)), width};
  }
  LATTICE_INLINE Columns columns(int count, int width) {
    return {floats(round_up(count, kQueryTile) * width), width};
  }
};

// Call body(first, rows) for runs of at most `length` rows.
template <typename Body>
LATTICE_INLINE void for_runs(RowSet rows, int length, const Body& body) {
  for (int64_t first = 0; first < rows.count; first += length)
    body(first, rows.range(first, lesser(first + length, rows.count)));
}

// Call body(first key, first query, tile) with each tile's keys and values in `keys` and `values`.
template <typename Body>
LATTICE_INLINE void for_tiles(const HeadTask& task, Rows keys, Rows values, const Body& body) {
  for_runs(task.key_rows, kKeyTile, [&](int64_t first_key, RowSet known) LATTICE_LAMBDA {
    read_rows(task.keys, known, 1, keys);
    read_rows(task.values, known, 1, values);
    const int64_t next = first_key + known.count;
    const RowSet soon = task.key_rows.range(next, lesser(next + kKeyTile, task.key_rows.count));
    fetch_rows(task.keys, soon);
    fetch_rows(task.values, soon);
    for_runs(task.query_rows, kQueryTile, [&](int first, RowSet asked) LATTICE_LAMBDA {
      body(first_key, first, Tile{known, asked});
    });
  });
}

inline void attend(const Scoring& scoring, const HeadTask& task, const Matrix& out,
                   float* log_totals) {
  const int count = task.query_rows.count, width = task.keys.columns;
  const int value_width = task.values.columns, padded = round_up(count, kQueryTile);
  Arena arena{task.workspace};
  float* scores = arena.floats(kKeyTile * kQueryTile);
  float *peaks = arena.floats(padded), *totals = arena.floats(padded);
  const Rows keys = arena.rows(kQueryTile, width), values = arena.rows(kQueryTile, value_width);
  const Columns queries = arena.columns(count, width), sums = arena.columns(count, value_width);

  for_runs(task.query_rows, kQueryTile, [&](int first, RowSet asked) LATTICE_LAMBDA {
    read_rows(task.queries, asked, 1, keys);
    to_columns(keys, asked.count, scoring.scale * kLog2E, queries.from(first));
  });
  fill(peaks, count, -__FLT_MAX__);
  fill(totals, count, 0);
  clear(sums, count);

  for_tiles(task, keys, values, [&](int64_t, int first, const Tile& tile) LATTICE_LAMBDA {
    tile.compare(keys, queries.from(first), scores);
    if (scoring.table) add_bias(scoring, task.head, tile, scores);
    for (int v = 0; v < tile.vectors(); v += kTileVectors) {
      with_constant<kTileVectors>(tile.vectors() - v, [&](auto vectors) LATTICE_LAMBDA {
        const int lane = v * kLanes;
        soften<vectors.value>(scores + lane, tile.n_keys(), peaks + first + lane,
                              totals + first + lane, {&sums.from(first).at(lane, 0), value_width});
      });
    }
    if (scoring.dropout) drop(scoring, task.head, tile, scores);
    tile.sum_keys(scores, values, sums.from(first));
  });

  for (int query = 0; query < count; ++query) {
    log_totals[task.query_rows[query] * scoring.heads] =
        peaks[query] + __builtin_log2f(totals[query]);
    totals[query] = 1 / totals[query];
  }
  for_runs(task.query_rows, kQueryTile, [&](int first, RowSet asked) LATTICE_LAMBDA {
    to_rows(sums.from(first), asked.count, totals + first, values);
    write_rows(values, asked, out);
  });
}

inline void attend_gradient(const Scoring& scoring, const HeadTask& task,
                            const HeadGradient& gradient) {
  const int count = task.query_rows.count, width = task.keys.columns;
  const int value_width = task.values.columns, padded = round_up(count, kQueryTile);
  Arena arena{task.workspace};
  float *weights = arena.floats(kKeyTile * kQueryTile),
        *slopes = arena.floats(kKeyTile * kQueryTile);
  float *log_totals = arena.floats(padded), *drifts = arena.floats(padded);
  const Rows keys = arena.rows(kQueryTile, width), values = arena.rows(kQueryTile, value_width);
  const Rows query_rows = arena.rows(count, width), pull_rows = arena.rows(count, value_width);
  const Columns queries = arena.columns(count, width), pulls = arena.columns(count, value_width);
  const Columns sums = arena.columns(count, width);
  const Rows of_keys{gradient.of_keys, width}, of_values{gradient.of_values, value_width};

  read_rows(task.queries, task.query_rows, 1, query_rows);
  read_rows(gradient.cotangent, task.query_rows, 1, pull_rows);
  fill(log_totals, count, 0);
  fill(drifts, count, 0);
  clear(sums, count);
  for_runs(task.query_rows, kQueryTile, [&](int first, RowSet asked) LATTICE_LAMBDA {
    to_columns(query_rows.from(first), asked.count, scoring.scale * kLog2E, queries.from(first));
    to_columns(pull_rows.from(first), asked.count, 1, pulls.from(first));
    read_rows(gradient.out, asked, 1, values);
    for (int at = 0; at < asked.count; ++at) {
      log_totals[first + at] = gradient.log_totals[asked[at] * scoring.heads];
      float drift = 0;
      for (int channel = 0; channel < value_width; ++channel)
        drift += values.at(at)[channel] * pull_rows.at(first + at)[channel];
      drifts[first + at] = drift;
    }
  });
  read_rows(task.queries, task.query_rows, scoring.scale, query_rows);

  for_tiles(task, keys, values, [&](int64_t first_key, int first, const Tile& tile) LATTICE_LAMBDA {
    tile.compare(keys, queries.from(first), weights);
    tile.compare(values, pulls.from(first), slopes);
    if (scoring.table) add_bias(scoring, task.head, tile, weights);
    if (scoring.dropout) drop(scoring, task.head, tile, slopes);
    for (int lane = 0; lane < tile.queries.count; lane += kLanes) {
      const Vec level = load(log_totals, first + lane), drift = load(drifts, first + lane);
      const int end = tile.n_keys() * kQueryTile;
      LATTICE_UNROLL_TWICE
      for (int at = lane; at < end; at += kQueryTile) {
        const Vec weight = power_of_two(load(weights, at) - level);
        store(weights, at, weight);
        store(slopes, at, weight * (load(slopes, at) - drift));
      }
    }
    if (scoring.dropout) drop(scoring, task.head, tile, weights);
    if (scoring.table) {
      for_offsets(scoring, tile, [&](int place, int64_t row) LATTICE_LAMBDA {
        gradient.of_table[row] += slopes[place];
      });
    }
    tile.sum_queries(weights, pull_rows.from(first), of_values.from(first_key));
    tile.sum_queries(slopes, query_rows.from(first), of_keys.from(first_key));
    tile.sum_keys(slopes, keys, sums.from(first));
  });

  fill(drifts, kQueryTile, scoring.scale);
  for_runs(task.query_rows, kQueryTile, [&](int first, RowSet asked) LATTICE_LAMBDA {
    to_rows(sums.from(first), asked.count, drifts, keys);
    write_rows(keys, asked, gradient.of_queries);
  });
}

}  // namespace lattice::LATTICE_ISA::attention
