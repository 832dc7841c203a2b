// Attention within groups of rows, and its gradient, with scores that live only in registers.
//
// A SIMD group owns one head of STRIPS * 8 consecutive entries: of the queries, or of the keys for
// their gradient. It takes the groups that those belong to one after another, and walks through
// each group's other side, 8 entries at a time. It shares nothing, so there are no barriers, and
// its order of sums is fixed. Results are written by entry, counted from `first_entry`.
//
// A head has at most 16 * BLOCKS channels. If WHOLE, its widths are multiples of 4. If EXTRAS,
// there may be a table of biases or dropout. Scores are in base 2.
#include "common.h"
#include "fragments.h"

constant constexpr float kLog2E = 1.44269504f;
constant constexpr float kLowest = -3.4e38f;

// One head's channels of an array.
template <typename T>
struct Head {
  const device T* data;
  int channels;
  int width;
};

template <typename T>
METAL_FUNC Head<T> head_of(const device T* values, int heads, int head, int width) {
  const Head<T> result = {values + head * width, heads * width, width};
  return result;
}

template <typename Result, bool WHOLE, typename T>
METAL_FUNC vec<Result, 4> head_quad(Head<T> head, int row, int channel) {
  const int available = row < 0 ? 0 : head.width - channel;
  return select_quad<Result, WHOLE>(head.data, offset_of(row, head.channels, channel), available);
}

template <typename Result, bool WHOLE, typename T>
METAL_FUNC vec<Result, 2> head_pair(Head<T> head, int row, int channel) {
  const bool first = row >= 0 && channel < head.width;
  const size_t at = first ? offset_of(row, head.channels, channel) : 0;
  const bool second = first && (WHOLE || channel + 1 < head.width);
  const float x = float(head.data[at]), y = float(head.data[WHOLE || second ? at + 1 : at]);
  return vec<Result, 2>(float2(first ? x : 0.0f, second ? y : 0.0f));
}

METAL_FUNC int row_at(const device int* rows, int entry, int end) {
  const int row = rows[entry < end ? entry : 0];
  return entry < end ? row : -1;
}

// The entries that a SIMD group owns in one group, and that group's entries on the other side.
struct Span {
  int own_end;
  int first;
  int end;
};

// Spare entries come after the last group, and meet nothing.
METAL_FUNC Span span_of(
    const device int* own_offsets, const device int* other_offsets, int group, int n_groups,
    int last) {
  const bool is_group = group < n_groups;
  const int next = is_group ? group + 1 : n_groups;
  const Span span = {
      is_group ? min(own_offsets[next], last) : last, other_offsets[group], other_offsets[next]};
  return span;
}

// Eight rows of the other side, as a lane needs them: for its two columns of scores, and for its
// line of a weighted sum. Those past the end are -1.
struct Others {
  int columns[2];
  int line;
};

METAL_FUNC Others others_at(const device int* rows, int entry, int end, LanePlace place) {
  const int even = entry + 2 * place.pair;
  const Others others = {
      {row_at(rows, even, end), row_at(rows, even + 1, end)}, row_at(rows, entry + place.row, end)};
  return others;
}

// A lane's row in each strip.
template <int STRIPS>
METAL_FUNC void find_own(thread int* found, const device int* rows, int entry, int end) {
  UNROLL for (int i = 0; i < STRIPS; ++i) found[i] = row_at(rows, entry + 8 * i, end);
}

template <int STRIPS, int BLOCKS, bool WHOLE, typename O, typename T>
METAL_FUNC void load_own(
    thread vec<O, 4>* own, Head<T> head, const thread int* rows, LanePlace place) {
  UNROLL for (int i = 0; i < STRIPS * BLOCKS; ++i) {
    own[i] = head_quad<O, WHOLE>(head, rows[i / BLOCKS], 16 * (i % BLOCKS) + 4 * place.pair);
  }
}

// The dot product of each own row with each of the others. Step s of a block multiplies its
// channels s, s + 2 and so on, so that both operands load as vectors.
template <int STRIPS, int BLOCKS, bool WHOLE, typename O, typename T>
METAL_FUNC void compare(
    thread float2* scores, const thread vec<O, 4>* own, Head<T> head, Others others,
    LanePlace place) {
  simdgroup_float8x8 sums[STRIPS];
  clear_sums<STRIPS>(sums);
  UNROLL for (int block = 0; block < BLOCKS; ++block) {
    const int channel = 16 * block + 2 * place.row;
    const vec<O, 2> even = head_pair<O, WHOLE>(head, others.columns[0], channel);
    const vec<O, 2> odd = head_pair<O, WHOLE>(head, others.columns[1], channel);
    UNROLL for (int step = 0; step < 2; ++step) {
      simdgroup_matrix<O, 8, 8> right = fragment_of<O>(even[step], odd[step]);
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        const vec<O, 4> quad = own[strip * BLOCKS + block];
        simdgroup_matrix<O, 8, 8> left = fragment_of<O>(quad[step], quad[2 + step]);
        simdgroup_multiply_accumulate(sums[strip], left, right, sums[strip]);
      }
    }
  }
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
    const float x = sums[strip].thread_elements()[0], y = sums[strip].thread_elements()[1];
    scores[strip] = float2(x, y);
  }
}

// Adds the other rows, times their weights, to each own row's sums.
template <int STRIPS, int BLOCKS, bool WHOLE, typename T>
METAL_FUNC void add_weighted(
    thread simdgroup_float8x8* sums, const thread float2* weights, Head<T> head, Others others,
    LanePlace place) {
  UNROLL for (int block = 0; block < BLOCKS; ++block) {
    const float4 quad = head_quad<float, WHOLE>(head, others.line, 16 * block + 4 * place.pair);
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      const simdgroup_float8x8 left = fragment_of<float>(weights[strip].x, weights[strip].y);
      accumulate_quad<float>(sums + 2 * (strip * BLOCKS + block), left, quad);
    }
  }
}

// Writes one strip's sums, times a factor, at the start of a head of a result.
template <int BLOCKS, typename T>
METAL_FUNC void store_head(
    device T* to, int width, thread simdgroup_float8x8* sums, float factor, LanePlace place) {
  UNROLL for (int block = 0; block < BLOCKS; ++block) {
    const int channel = 16 * block + 4 * place.pair;
    const float4 quad = quad_of_sums(sums + 2 * block) * factor;
    if (channel < width) store_quad(to + channel, quad, width - channel);
  }
}

// The four lanes of a row differ in bits 0 and 3 of their numbers.
METAL_FUNC float row_sum(float value) {
  value += simd_shuffle_xor(value, ushort(1));
  return value + simd_shuffle_xor(value, ushort(8));
}

METAL_FUNC float row_max(float value) {
  value = max(value, simd_shuffle_xor(value, ushort(1)));
  return max(value, simd_shuffle_xor(value, ushort(8)));
}

// See `Scoring` in backend/structures.py. Without a table there are no axes.
struct Scoring {
  const device float* table;
  const device int* cells;
  uint seed;
  int heads;
  int head;
  float scale;
  int axes;
  int reach;
  int threshold;
  float gain;
};

// From a kernel's arguments.
#define SCORING {table, cells, seed[0], heads, head, as_type<float>(scale_bits), axes, reach, \
                 threshold, as_type<float>(gain_bits)}

METAL_FUNC int table_row(Scoring scoring, int query, int key, int axis) {
  const long offset = long(scoring.cells[offset_of(query, scoring.axes, axis)]) -
                      long(scoring.cells[offset_of(key, scoring.axes, axis)]);
  const int reach = scoring.reach;
  const int clamped = offset < -reach ? -reach : offset > reach ? reach : int(offset);
  return axis * (2 * reach + 1) + reach + clamped;
}

template <bool EXTRAS>
METAL_FUNC float score_of(Scoring scoring, float product, int query, int key) {
  float score = product * (scoring.scale * kLog2E);
  for (int axis = 0; EXTRAS && axis < scoring.axes && query >= 0 && key >= 0; ++axis) {
    const int row = table_row(scoring, query, key, axis);
    score += scoring.table[offset_of(row, scoring.heads, scoring.head)] * kLog2E;
  }
  return score;
}

METAL_FUNC uint scramble(uint bits) {
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
  return bits ^ (bits >> 16);
}

// What dropout multiplies a weight by.
template <bool EXTRAS>
METAL_FUNC float kept_share(Scoring scoring, int query, int key) {
  if (!EXTRAS || scoring.threshold == 0) return 1.0f;
  const uint asking = uint(query) * uint(scoring.heads) + uint(scoring.head);
  const uint stream = scramble(asking ^ scoring.seed);
  return (scramble(stream + uint(key)) >> 8) >= uint(scoring.threshold) ? scoring.gain : 0.0f;
}

// A weight after dropout, and the gradient of its score. `pull` is the cotangent times the value,
// and `drift` the cotangent times the result.
template <bool EXTRAS>
METAL_FUNC float2 weight_and_slope(
    Scoring scoring, float product, float pull, float log_total, float drift, int query, int key) {
  const float weight = fast::exp2(score_of<EXTRAS>(scoring, product, query, key) - log_total);
  const float share = kept_share<EXTRAS>(scoring, query, key);
  const float2 both = float2(weight * share, weight * (pull * share - drift));
  return query < 0 || key < 0 ? float2(0.0f) : both;
}

KERNEL(
    attention,
    inputs(
        queries, keys, values, table, cells, seed, own_offsets, own_rows, owners, other_offsets,
        other_rows),
    sizes(
        first_entry, end_entry, n_groups, heads, width, value_width, scale_bits, axes, reach,
        threshold, gain_bits),
    outputs(out, log_totals)) {
  typedef typename OperandOf<T>::type O;
  const LanePlace place = place_of_lane(thread_index_in_simdgroup);
  const int head = thread_position_in_grid.y;
  const int first = first_entry + int(thread_position_in_grid.x / 32) * 8 * STRIPS;
  const int last = first + min(8 * STRIPS, end_entry - first);
  const Scoring scoring = SCORING;
  const Head<T> known = head_of(keys, heads, head, width);
  const Head<T> carried = head_of(values, heads, head, value_width);
  int rows[STRIPS];
  find_own<STRIPS>(rows, own_rows, first + place.row, last);
  vec<O, 4> own[STRIPS * BLOCKS];
  load_own<STRIPS, BLOCKS, WHOLE, O>(own, head_of(queries, heads, head, width), rows, place);

  for (int start = first; start < last;) {
    const Span span = span_of(own_offsets, other_offsets, owners[start], n_groups, last);
    simdgroup_float8x8 sums[2 * STRIPS * BLOCKS];
    clear_sums<2 * STRIPS * BLOCKS>(sums);
    float peaks[STRIPS], totals[STRIPS];
    UNROLL for (int i = 0; i < STRIPS; ++i) peaks[i] = kLowest, totals[i] = 0.0f;

    // Two runs of keys share the cost of finding the peaks and of rescaling the sums.
    for (int entry = span.first; entry < span.end; entry += 16) {
      Others others[2];
      float2 scores[2 * STRIPS];
      UNROLL for (int run = 0; run < 2; ++run) {
        others[run] = others_at(other_rows, entry + 8 * run, span.end, place);
        compare<STRIPS, BLOCKS, WHOLE, O>(scores + run * STRIPS, own, known, others[run], place);
      }
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        float peak = peaks[strip];
        UNROLL for (int i = 0; i < 4; ++i) {
          const int at = i / 2 * STRIPS + strip, key = others[i / 2].columns[i % 2];
          const float score = score_of<EXTRAS>(scoring, scores[at][i % 2], rows[strip], key);
          scores[at][i % 2] = score;
          peak = key < 0 ? peak : max(peak, score);
        }
        peak = row_max(peak);
        const float decay = fast::exp2(peaks[strip] - peak);
        peaks[strip] = peak;
        totals[strip] *= decay;
        UNROLL for (int i = 0; i < 4; ++i) {
          const int at = i / 2 * STRIPS + strip, key = others[i / 2].columns[i % 2];
          const float weight = key < 0 ? 0.0f : fast::exp2(float(scores[at][i % 2]) - peak);
          totals[strip] += weight;
          scores[at][i % 2] = weight * kept_share<EXTRAS>(scoring, rows[strip], key);
        }
        UNROLL for (int i = 2 * strip * BLOCKS; i < 2 * (strip + 1) * BLOCKS; ++i) {
          sums[i].thread_elements()[0] *= decay;
          sums[i].thread_elements()[1] *= decay;
        }
      }
      UNROLL for (int run = 0; run < 2; ++run) {
        add_weighted<STRIPS, BLOCKS, WHOLE>(
            sums, scores + run * STRIPS, carried, others[run], place);
      }
    }

    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      const int entry = first + 8 * strip + place.row;
      const float total = row_sum(totals[strip]);
      const bool is_alone = span.first == span.end;
      if (entry >= start && entry < span.own_end) {
        const size_t at = offset_of(entry - first_entry, heads, head);
        store_head<BLOCKS>(
            out + at * value_width, value_width, sums + 2 * strip * BLOCKS,
            is_alone ? 0.0f : 1.0f / total, place);
        if (place.pair == 0) log_totals[at] = is_alone ? 0.0f : peaks[strip] + log2(total);
      }
    }
    start = span.own_end;
  }
}

// With a table, `of_table` starts as zeros and has a whole table for each entry and head. Each of a
// row's lanes sums the axes that fall to it, so no two write to one place.
KERNEL(
    attention_query_gradient,
    inputs(
        queries, keys, values, table, cells, seed, own_offsets, own_rows, owners, other_offsets,
        other_rows, cotangent, log_totals, attended),
    sizes(
        first_entry, end_entry, n_groups, heads, width, value_width, scale_bits, axes, reach,
        threshold, gain_bits),
    outputs(of_queries, drifts, of_table)) {
  typedef typename OperandOf<T>::type O;
  const LanePlace place = place_of_lane(thread_index_in_simdgroup);
  const int head = thread_position_in_grid.y;
  const int first = first_entry + int(thread_position_in_grid.x / 32) * 8 * STRIPS;
  const int last = first + min(8 * STRIPS, end_entry - first);
  const Scoring scoring = SCORING;
  const Head<T> known = head_of(keys, heads, head, width);
  const Head<T> carried = head_of(values, heads, head, value_width);
  const Head<T> results = head_of(attended, heads, head, value_width);
  int rows[STRIPS];
  find_own<STRIPS>(rows, own_rows, first + place.row, last);
  vec<O, 4> own[STRIPS * BLOCKS], pulling[STRIPS * BLOCKS];
  load_own<STRIPS, BLOCKS, WHOLE, O>(own, head_of(queries, heads, head, width), rows, place);
  load_own<STRIPS, BLOCKS, WHOLE, O>(
      pulling, head_of(cotangent, heads, head, value_width), rows, place);
  if (axes == 0 && head == 0 && thread_position_in_grid.x == 0) of_table[0] = 0.0f;

  float levels[STRIPS], own_drifts[STRIPS];
  UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
    float drift = 0.0f;
    UNROLL for (int block = 0; block < BLOCKS; ++block) {
      const float4 result =
          head_quad<float, WHOLE>(results, rows[strip], 16 * block + 4 * place.pair);
      drift += dot(result, float4(pulling[strip * BLOCKS + block]));
    }
    own_drifts[strip] = row_sum(drift);
    levels[strip] = log_totals[offset_of(max(rows[strip], 0), heads, head)];
  }

  for (int start = first; start < last;) {
    const Span span = span_of(own_offsets, other_offsets, owners[start], n_groups, last);
    simdgroup_float8x8 sums[2 * STRIPS * BLOCKS];
    clear_sums<2 * STRIPS * BLOCKS>(sums);
    for (int entry = span.first; entry < span.end; entry += 8) {
      const Others others = others_at(other_rows, entry, span.end, place);
      float2 scores[STRIPS], slopes[STRIPS];
      compare<STRIPS, BLOCKS, WHOLE, O>(scores, own, known, others, place);
      compare<STRIPS, BLOCKS, WHOLE, O>(slopes, pulling, carried, others, place);
      UNROLL for (int i = 0; i < 2 * STRIPS; ++i) {
        const int strip = i / 2;
        const float2 both = weight_and_slope<EXTRAS>(
            scoring, scores[strip][i % 2], slopes[strip][i % 2], levels[strip], own_drifts[strip],
            rows[strip], others.columns[i % 2]);
        slopes[strip][i % 2] = both.y;
      }
      add_weighted<STRIPS, BLOCKS, WHOLE>(sums, slopes, known, others, place);

      for (int i = 0; EXTRAS && axes > 0 && i < 8 * STRIPS; ++i) {
        const int strip = i / 8, pair = i % 8 / 2, own_entry = first + 8 * strip + place.row;
        const ushort lane = ushort((thread_index_in_simdgroup & 22) + (pair & 1) + 4 * (pair & 2));
        const float slope = simd_shuffle(float(slopes[strip][i % 2]), lane);
        const int key = row_at(other_rows, entry + i % 8, span.end);
        const bool counts = key >= 0 && own_entry >= start && own_entry < span.own_end;
        const size_t at =
            offset_of(own_entry - first_entry, heads, head) * uint(axes * (2 * reach + 1));
        for (int axis = place.pair; counts && axis < axes; axis += 4) {
          of_table[at + table_row(scoring, rows[strip], key, axis)] += slope;
        }
      }
    }

    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      const int entry = first + 8 * strip + place.row;
      if (entry >= start && entry < span.own_end) {
        const size_t at = offset_of(entry - first_entry, heads, head);
        store_head<BLOCKS>(
            of_queries + at * width, width, sums + 2 * strip * BLOCKS, scoring.scale, place);
        if (place.pair == 0) drifts[at] = own_drifts[strip];
      }
    }
    start = span.own_end;
  }
}

// The own side is the keys. `drifts` is by the queries' entries, and `log_totals` by their rows.
KERNEL(
    attention_key_gradient,
    inputs(
        queries, keys, values, table, cells, seed, own_offsets, own_rows, owners, other_offsets,
        other_rows, cotangent, log_totals, drifts),
    sizes(
        first_entry, end_entry, n_groups, heads, width, value_width, scale_bits, axes, reach,
        threshold, gain_bits),
    outputs(of_keys, of_values)) {
  typedef typename OperandOf<T>::type O;
  const LanePlace place = place_of_lane(thread_index_in_simdgroup);
  const int head = thread_position_in_grid.y;
  const int first = first_entry + int(thread_position_in_grid.x / 32) * 8 * STRIPS;
  const int last = first + min(8 * STRIPS, end_entry - first);
  const Scoring scoring = SCORING;
  const Head<T> asking = head_of(queries, heads, head, width);
  const Head<T> pulling = head_of(cotangent, heads, head, value_width);
  int rows[STRIPS];
  find_own<STRIPS>(rows, own_rows, first + place.row, last);
  vec<O, 4> own[STRIPS * BLOCKS], carried[STRIPS * BLOCKS];
  load_own<STRIPS, BLOCKS, WHOLE, O>(own, head_of(keys, heads, head, width), rows, place);
  load_own<STRIPS, BLOCKS, WHOLE, O>(
      carried, head_of(values, heads, head, value_width), rows, place);

  for (int start = first; start < last;) {
    const Span span = span_of(own_offsets, other_offsets, owners[start], n_groups, last);
    simdgroup_float8x8 key_sums[2 * STRIPS * BLOCKS], value_sums[2 * STRIPS * BLOCKS];
    clear_sums<2 * STRIPS * BLOCKS>(key_sums);
    clear_sums<2 * STRIPS * BLOCKS>(value_sums);
    for (int entry = span.first; entry < span.end; entry += 8) {
      const Others others = others_at(other_rows, entry, span.end, place);
      float2 weights[STRIPS], slopes[STRIPS];
      compare<STRIPS, BLOCKS, WHOLE, O>(weights, own, asking, others, place);
      compare<STRIPS, BLOCKS, WHOLE, O>(slopes, carried, pulling, others, place);
      UNROLL for (int i = 0; i < 2; ++i) {
        const int query = others.columns[i], asked = query < 0 ? 0 : entry + 2 * place.pair + i;
        const float level = log_totals[offset_of(max(query, 0), heads, head)];
        const float drift = drifts[offset_of(asked, heads, head)];
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
          const float2 both = weight_and_slope<EXTRAS>(
              scoring, weights[strip][i], slopes[strip][i], level, drift, query, rows[strip]);
          weights[strip][i] = both.x;
          slopes[strip][i] = both.y;
        }
      }
      add_weighted<STRIPS, BLOCKS, WHOLE>(value_sums, weights, pulling, others, place);
      add_weighted<STRIPS, BLOCKS, WHOLE>(key_sums, slopes, asking, others, place);
    }

    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      const int entry = first + 8 * strip + place.row, sum = 2 * strip * BLOCKS;
      if (entry >= start && entry < span.own_end) {
        const size_t at = offset_of(entry - first_entry, heads, head);
        store_head<BLOCKS>(of_keys + at * width, width, key_sums + sum, scoring.scale, place);
        store_head<BLOCKS>(
            of_values + at * value_width, value_width, value_sums + sum, 1.0f, place);
      }
    }
    start = span.own_end;
  }
}
