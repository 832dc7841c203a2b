// Sums over gathered rows, channel by channel: segments and depthwise convolution.
#pragma once

#include "kernels/simd/vector.h"

namespace lattice::LATTICE_ISA {

// Call body(column, Constant<vectors>, lanes) on strips of a row that fit the registers.
template <typename Body>
LATTICE_INLINE void for_strips(int columns, const Body& body) {
  int column = 0;
  for (; column + 4 * kLanes <= columns; column += 4 * kLanes) body(column, Constant<4>{}, Whole{});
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

// Mode is sum, which also serves mean, or max, or match.
template <typename T, Reduction Mode>
void reduce_segments(const SegmentReduction& operands) {
  const SegmentReduction job = operands;
  const Segments& segments = job.segments;
  const int64_t fetched = lesser<int64_t>(job.values.row_bytes(), 16 * kCacheLine);
  const int distance = fetched > 4 * kCacheLine ? kReduceLookahead / 2 : kReduceLookahead;
  for (int64_t segment = 0; segment < segments.count; ++segment) {
    const int first = segments.offsets[segment], last = segments.offsets[segment + 1];
    float divisor = 1;
    if (job.mode == Reduction::mean) {
      divisor = segments.weights ? 0 : last - first;
      for (int entry = first; segments.weights && entry < last; ++entry) {
        divisor += segments.weights[entry];
      }
    }
    char* out = job.out.row(segment);
    for_strips(job.values.columns, [&](int column, auto vectors, auto lanes) LATTICE_LAMBDA {
      Vec totals[vectors.value];
      const Vec start = Mode == Reduction::max && first < last ? splat(-__builtin_inff()) : Vec{};
      repeat(vectors, [&](int v) LATTICE_LAMBDA { totals[v] = start; });
      for (int entry = first; entry < last; ++entry) {
        if (column == 0) fetch_row(job.values.row(segments.sources[entry + distance]), fetched);
        const int source = segments.sources[entry];
        const Vec weight = splat(segments.weights ? segments.weights[entry] : 1);
        repeat(vectors, [&](int v) LATTICE_LAMBDA {
          const int at = column + v * kLanes;
          const Vec value = load<T>(job.values.row(source), at, lanes);
          if constexpr (Mode == Reduction::sum) {
            totals[v] = multiply_add(value, weight, totals[v]);
          } else if constexpr (Mode == Reduction::max) {
            totals[v] = select(value != value, value, select(value > totals[v], value, totals[v]));
          } else {
            const Vec carried = job.payload ? load(job.payload.row(source), at, lanes) : splat(1);
            totals[v] += select(value == load<T>(job.wanted.row(segment), at, lanes), carried, Vec{});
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
    if (job.mode == Reduction::max) reduce_segments<T, Reduction::max>(job);
    else if (job.mode == Reduction::match) reduce_segments<T, Reduction::match>(job);
    else reduce_segments<T, Reduction::sum>(job);
  });
}

constexpr int kLinksAhead = 6;

inline void multiply_depthwise(const Matrix& input, const Links& tap, const Matrix& weight,
                               const Sums& running) {
  const Matrix feats = input;
  const Links links = tap;
  const Sums sums = running;
  with_type(feats.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    for_strips(feats.columns, [&](int column, auto vectors, auto lanes) LATTICE_LAMBDA {
      Vec factors[vectors.value];
      repeat(vectors, [&](int v) LATTICE_LAMBDA {
        factors[v] = load<T>(weight.data, column + v * kLanes, lanes);
      });
      for (int link = 0; link < links.count; ++link) {
        const char* soon = feats.row(links.sources[lesser(link + kLinksAhead, links.count - 1)]);
        const char* from = feats.row(links.sources[link]);
        float* to = sums.at(links.slots[link]);
        repeat(vectors, [&](int v) LATTICE_LAMBDA {
          const int at = column + v * kLanes;
          if (v * kLanes * sizeof(T) % kCacheLine == 0) fetch(soon + at * sizeof(T));
          store(to, at, multiply_add(load<T>(from, at, lanes), factors[v], load(to, at)));
        });
      }
    });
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
