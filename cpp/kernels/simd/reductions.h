// Sums over gathered rows, channel by channel: segments and depthwise convolution.
#pragma once

#include "kernels/simd/vector.h"

namespace lattice::LATTICE_ISA {

// Call body(column, Constant<vectors>, lanes) on strips of a row that fit the registers.
template <typename Body>
LATTICE_INLINE void for_strips(int columns, const Body& body) {
  int column = 0;
  for (; column + 8 * kLanes <= columns; column += 8 * kLanes) body(column, Constant<8>{}, Whole{});
  if (column + 4 * kLanes <= columns) body(column, Constant<4>{}, Whole{}), column += 4 * kLanes;
  if (column + 2 * kLanes <= columns) body(column, Constant<2>{}, Whole{}), column += 2 * kLanes;
  for (; column < columns; column += kLanes) {
    body(column, Constant<1>{}, lesser(kLanes, columns - column));
  }
}

template <int Count, typename Body>
LATTICE_INLINE void repeat(Constant<Count>, const Body& body) {
  LATTICE_UNROLL
  for (int index = 0; index < Count; ++index) body(index);
}

enum class Fold { sum, max, match, product };

template <typename T, Fold Mode>
void reduce_segments(const SegmentReduction& operands) {
  constexpr int kSegmentsAhead = 4;
  const SegmentReduction job = operands;
  const Segments& segments = job.segments;
  const RowSet rows{segments.count, 0, job.rows};
  const int distance =
      job.values.row_bytes() > 4 * kCacheLine ? kReduceLookahead / 2 : kReduceLookahead;
  const bool is_ragged =
      (reinterpret_cast<uintptr_t>(job.values.data) | job.values.stride) % kCacheLine;
  for (int64_t segment = 0; segment < segments.count; ++segment) {
    const int first = segments.offsets[segment], last = segments.offsets[segment + 1];
    float divisor = 1;
    if (job.mode == Reduction::mean) {
      divisor = segments.weights ? 0 : last - first;
      for (int entry = first; segments.weights && entry < last; ++entry)
        divisor += segments.weights[entry];
    }
    char* out = job.out.row(rows[segment]);
    fetch_row(job.out.row(rows[lesser(segment + kSegmentsAhead, segments.count - 1)]),
              lesser<int64_t>(job.out.row_bytes(), 16 * kCacheLine));
    for_strips(job.values.columns, [&](int column, auto vectors, auto lanes) LATTICE_LAMBDA {
      Vec totals[vectors.value];
      repeat(vectors, [&](int v) LATTICE_LAMBDA {
        totals[v] = Mode == Fold::max && first < last ? splat(-__builtin_inff()) : Vec{};
        if (Mode == Fold::product && job.shift)
          totals[v] = load(job.shift, column + v * kLanes, lanes);
      });
      const Matrix values = job.values.column_range(column, 0);
      for (int entry = first; entry < last; ++entry) {
        const int source = segments.sources[entry];
        const char *row = values.row(source),
                   *soon = values.row(segments.sources[entry + distance]);
        const char* factors = Mode == Fold::product ? job.factors.row(job.taps[entry]) : nullptr;
        const Vec weight =
            splat(Mode == Fold::sum && segments.weights ? segments.weights[entry] : 1);
        if (is_ragged) fetch(beyond(soon, ((vectors.value - 1) * kLanes + lanes) * sizeof(T) - 1));
        repeat(vectors, [&](int v) LATTICE_LAMBDA {
          if (v * kLanes * sizeof(T) % kCacheLine == 0) fetch(soon + v * kLanes * sizeof(T));
          const int at = column + v * kLanes;
          const Vec value = load<T>(row, v * kLanes, lanes);
          if constexpr (Mode == Fold::sum) {
            totals[v] = multiply_add(value, weight, totals[v]);
          } else if constexpr (Mode == Fold::product) {
            totals[v] = multiply_add(value, load<T>(factors, at, lanes), totals[v]);
          } else if constexpr (Mode == Fold::max) {
            totals[v] = select(value != value, value, select(value > totals[v], value, totals[v]));
          } else {
            const Vec carried = job.payload ? load(job.payload.row(source), at, lanes) : splat(1);
            const Vec wanted = load<T>(job.wanted.row(rows[segment]), at, lanes);
            totals[v] += select(value == wanted, carried, Vec{});
          }
        });
      }
      repeat(vectors, [&](int v) LATTICE_LAMBDA {
        Vec total = totals[v];
        if (job.mode == Reduction::mean) total = divisor == 0 ? Vec{} : total / divisor;
        if (job.out.dtype == Dtype::float32) store(out, column + v * kLanes, total, lanes);
        else store<T>(out, column + v * kLanes, total, lanes);
      });
    });
  }
}

inline void reduce(const SegmentReduction& job) {
  with_type(job.values.dtype, [&]<typename T>(T) {
    if (job.factors) reduce_segments<T, Fold::product>(job);
    else if (job.mode == Reduction::max) reduce_segments<T, Fold::max>(job);
    else if (job.mode == Reduction::match) reduce_segments<T, Fold::match>(job);
    else reduce_segments<T, Fold::sum>(job);
  });
}

inline void correlate_depthwise(const Matrix& feats, const Matrix& cotangent, const Links& links,
                                const int32_t* rows, float* totals) {
  with_type(feats.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    for_strips(feats.columns, [&](int column, auto vectors, auto lanes) LATTICE_LAMBDA {
      Vec sums[vectors.value] = {};
      for (int link = 0; link < links.count; ++link) {
        const char* left = feats.row(links.sources[link]);
        const char* right = cotangent.row(rows[links.slots[link]]);
        repeat(vectors, [&](int v) LATTICE_LAMBDA {
          const int at = column + v * kLanes;
          sums[v] = multiply_add(load<T>(left, at, lanes), load<T>(right, at, lanes), sums[v]);
        });
      }
      repeat(vectors, [&](int v) LATTICE_LAMBDA {
        const int at = column + v * kLanes;
        store(totals, at, load(totals, at, lanes) + sums[v], lanes);
      });
    });
  });
}

}  // namespace lattice::LATTICE_ISA
