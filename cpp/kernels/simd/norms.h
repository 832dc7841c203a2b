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
LATTICE_INLINE Vec centered(const ChannelTerms& terms, int64_t row, int column, int lanes) {
  if (!terms.values) return Vec{};
  const Vec value = load<T>(terms.values.row(row), column, lanes);
  return terms.center ? value - load(terms.center, column, lanes) : value;
}

// `value` is what `centered` gives.
template <typename T>
LATTICE_INLINE Vec gated(const ChannelTerms& terms, int64_t row, int column, int lanes, Vec value) {
  Vec total = load<T>(terms.cotangent.row(row), column, lanes);
  if (terms.addend) total = rounded<T>(total + load<T>(terms.addend.row(row), column, lanes));
  if (terms.gate) return select(load<T>(terms.gate.row(row), column, lanes) > 0, total, Vec{});
  if (!terms.gate_shift) return total;
  // The very steps of write_row, so that this is the gate that it wrote.
  value = value * load(terms.scale, column, lanes) + load(terms.gate_shift, column, lanes);
  return select(rounded<T>(value) > 0, total, Vec{});
}

inline void combine(RowSet rows, const ChannelTerms& operands, const Matrix& result) {
  const ChannelTerms terms = operands;
  const Matrix out = result;
  with_type(out.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    const auto write = [&](int64_t row) LATTICE_LAMBDA {
      for_vectors(out.columns, [&](int column, auto lanes) LATTICE_LAMBDA {
        const Vec value = centered<T>(terms, row, column, lanes);
        Vec total = gated<T>(terms, row, column, lanes, value);
        if (terms.scale) total *= load(terms.scale, column, lanes);
        if (terms.values) {
          total += value * load(terms.slope, column, lanes);
          total += load(terms.shift, column, lanes);
        }
        store<T>(out.row(row), column, total, lanes);
      });
    };
    for_rows(rows, write, terms.cotangent, terms.gate, terms.values ? terms.values : terms.addend,
             out);
  });
}

inline void sum_channels(RowSet rows, const ChannelTerms& operands, float* first, float* second) {
  const ChannelTerms terms = operands;
  const Matrix shape = terms.cotangent ? terms.cotangent : terms.values;
  with_type(shape.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    const auto add = [&](int64_t row) LATTICE_LAMBDA {
      for_vectors(shape.columns, [&](int column, auto lanes) LATTICE_LAMBDA {
        const Vec value = centered<T>(terms, row, column, lanes);
        const Vec factor = terms.cotangent ? gated<T>(terms, row, column, lanes, value) : value;
        store(first, column, load(first, column) + factor);
        if (terms.values) store(second, column, multiply_add(factor, value, load(second, column)));
      });
    };
    if (!terms.cotangent) return for_rows(rows, add, terms.values);
    for_rows(rows, add, terms.cotangent, terms.gate, terms.values);
  });
}

// The mean over a row of term(column, lanes).
template <typename Term>
LATTICE_INLINE float row_mean(int columns, const Term& term) {
  return row_sum(columns, term) / columns;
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
