// The passes of a normalisation, over channels or over each row.
//
// Operands are copied on entry, so that the compiler knows that no store can change them.
#pragma once

#include "kernels/simd/epilogue.h"

namespace lattice::LATTICE_ISA {

inline void affine(RowSet rows, const Matrix& matrix, const float* center,
                   const Destination& destination) {
  const Destination to = destination;
  const Matrix values = matrix;
  with_type(values.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    const auto write = [&](int64_t row) LATTICE_LAMBDA {
      write_row<T>(to, row, [&](int column, auto lanes) LATTICE_LAMBDA {
        const Vec value = load<T>(values.row(row), column, lanes);
        return center ? value - load(center, column, lanes) : value;
      });
    };
    for_rows(rows, write, values, to.epilogue.residual, to.out);
  });
}

template <typename T>
LATTICE_INLINE Vec gated(const ChannelTerms& terms, int64_t row, int column, int lanes) {
  const Vec value = load<T>(terms.cotangent.row(row), column, lanes);
  return terms.gate ? select(load<T>(terms.gate.row(row), column, lanes) > 0, value, Vec{}) : value;
}

template <typename T>
LATTICE_INLINE Vec centered(const ChannelTerms& terms, int64_t row, int column, int lanes) {
  const Vec value = load<T>(terms.values.row(row), column, lanes);
  return terms.center ? value - load(terms.center, column, lanes) : value;
}

inline void combine(RowSet rows, const ChannelTerms& operands, const Matrix& result) {
  const ChannelTerms terms = operands;
  const Matrix out = result;
  with_type(out.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    const auto write = [&](int64_t row) LATTICE_LAMBDA {
      for_vectors(out.columns, [&](int column, auto lanes) LATTICE_LAMBDA {
        Vec value = gated<T>(terms, row, column, lanes);
        if (terms.scale) value *= load(terms.scale, column, lanes);
        if (terms.values) {
          value += centered<T>(terms, row, column, lanes) * load(terms.slope, column, lanes);
          value += load(terms.shift, column, lanes);
        }
        store<T>(out.row(row), column, value, lanes);
      });
    };
    for_rows(rows, write, terms.cotangent, terms.gate, terms.values, out);
  });
}

inline void sum_channels(RowSet rows, const ChannelTerms& operands, float* first, float* second) {
  const ChannelTerms terms = operands;
  const Matrix shape = terms.cotangent ? terms.cotangent : terms.values;
  with_type(shape.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    const auto add = [&](int64_t row) LATTICE_LAMBDA {
      for_vectors(shape.columns, [&](int column, auto lanes) LATTICE_LAMBDA {
        const Vec value = terms.values ? centered<T>(terms, row, column, lanes) : Vec{};
        const Vec factor = terms.cotangent ? gated<T>(terms, row, column, lanes) : value;
        store(first, column, load(first, column) + factor);
        if (terms.values) store(second, column, multiply_add(factor, value, load(second, column)));
      });
    };
    for_rows(rows, add, shape, terms.gate, terms.cotangent ? terms.values : Matrix{});
  });
}

// The mean over a row of term(column, lanes).
template <typename Term>
LATTICE_INLINE float row_mean(int columns, const Term& term) {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Vec sums{};
  for_vectors(columns, [&](int column, auto lanes) LATTICE_LAMBDA {
    const Vec value = term(column, lanes);
    sums += lanes == kLanes ? value
                            : select(read_lanes<Ints>(kNumbers, kLanes) < int{lanes}, value, Vec{});
  });
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &sums, sizeof sums);
  LATTICE_UNROLL
  for (int quad = 1; quad < kLanes / 4; ++quad) quads[0] += quads[quad];
  return ((quads[0][0] + quads[0][2]) + (quads[0][1] + quads[0][3])) / columns;
}

// A row with zero mean and unit variance. Its mean is measured from its first value, which keeps
// a constant row exact.
template <typename T>
struct UnitRow {
  const char* data;
  float origin = 0, mean = 0, inverse = 1;

  LATTICE_INLINE UnitRow(const RowNorm& norm, int64_t row) : data(norm.values.row(row)) {
    if (norm.centered) {
      origin = load<T>(data, 0, 1)[0];
      mean = row_mean(norm.values.columns, *this);
    }
    const float variance =
        row_mean(norm.values.columns, [&](int column, auto lanes) LATTICE_LAMBDA {
      const Vec value = (*this)(column, lanes);
      return value * value;
    });
    inverse = 1 / __builtin_sqrtf(variance + norm.eps);
  }

  LATTICE_INLINE Vec operator()(int column, int lanes) const {
    return (load<T>(data, column, lanes) - origin - mean) * inverse;
  }
};

inline void normalize_rows(RowSet rows, const RowNorm& operands, const Matrix& out) {
  const RowNorm norm = operands;
  const Destination to{out, {norm.scale, norm.shift, {}}};
  with_type(out.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    const auto write = [&](int64_t row)
                           LATTICE_LAMBDA { write_row<T>(to, row, UnitRow<T>(norm, row)); };
    for_rows(rows, write, norm.values, to.out);
  });
}

inline void normalize_rows_gradient(RowSet rows, const RowNorm& operands, const Matrix& given,
                                    const Matrix& result, float* of_shift, float* of_scale) {
  const RowNorm norm = operands;
  const Matrix cotangent = given, out = result;
  with_type(out.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    const auto write = [&](int64_t row) LATTICE_LAMBDA {
      const UnitRow<T> unit(norm, row);
      const auto scaled = [&](int column, auto lanes) LATTICE_LAMBDA {
        const Vec value = load<T>(cotangent.row(row), column, lanes);
        return norm.scale ? value * load(norm.scale, column, lanes) : value;
      };
      const float drift = norm.centered ? row_mean(out.columns, scaled) : 0;
      const float along = row_mean(out.columns, [&](int column, auto lanes) LATTICE_LAMBDA {
        return scaled(column, lanes) * unit(column, lanes);
      });
      for_vectors(out.columns, [&](int column, auto lanes) LATTICE_LAMBDA {
        const Vec value = load<T>(cotangent.row(row), column, lanes), normal = unit(column, lanes);
        store(of_shift, column, load(of_shift, column) + value);
        store(of_scale, column, multiply_add(value, normal, load(of_scale, column)));
        store<T>(out.row(row), column,
                 (scaled(column, lanes) - drift - normal * along) * unit.inverse, lanes);
      });
    };
    for_rows(rows, write, norm.values, cotangent, out);
  });
}

}  // namespace lattice::LATTICE_ISA
