// Plain views of the arrays that kernels read and write.
#pragma once

#include <cstddef>
#include <cstdint>

// Code built for different instruction sets must never share an out-of-line copy of a function.
#define LATTICE_INLINE inline __attribute__((always_inline))

namespace lattice {

constexpr int kCacheLine = 64;

enum class Dtype : uint8_t { float32, float16, bfloat16 };

LATTICE_INLINE int size_of(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }
LATTICE_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LATTICE_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Rows of adjacent floating-point values. Null data means that the operand is absent.
struct Matrix {
  char* data = nullptr;
  int64_t rows = 0;
  int columns = 0;
  int64_t stride = 0;  // Bytes from row to row; zero or negative in some views.
  Dtype dtype = Dtype::float32;

  LATTICE_INLINE explicit operator bool() const { return data != nullptr; }
  LATTICE_INLINE char* row(int64_t index) const { return data + index * stride; }
  LATTICE_INLINE int64_t row_bytes() const { return int64_t{columns} * size_of(dtype); }

  LATTICE_INLINE Matrix row_range(int64_t first, int64_t count) const {
    return data ? Matrix{row(first), count, columns, stride, dtype} : *this;
  }
  LATTICE_INLINE Matrix column_range(int first, int count) const {
    return data ? Matrix{data + int64_t{first} * size_of(dtype), rows, count, stride, dtype}
                : *this;
  }
};

LATTICE_INLINE Matrix dense_matrix(const void* data, int64_t rows, int columns,
                                   Dtype dtype = Dtype::float32) {
  return {static_cast<char*>(const_cast<void*>(data)), rows, columns,
          int64_t{columns} * size_of(dtype), dtype};
}

enum class Activation : uint8_t { none, relu, silu };

// activation(value * scale + shift + residual); each part may be absent.
struct Epilogue {
  const float* scale = nullptr;
  const float* shift = nullptr;
  Matrix residual;
  Activation activation = Activation::none;

  LATTICE_INLINE Epilogue column_range(int first, int count) const {
    return {scale ? scale + first : nullptr, shift ? shift + first : nullptr,
            residual.column_range(first, count), activation};
  }
};

// A view by output channel, tap and input position. The steps count elements.
struct WeightView {
  const void* data = nullptr;
  int64_t out_step = 0;
  int64_t tap_step = 0;
  int64_t in_step = 0;
};

// A (out_channels, volume, in_channels) weight: floats, or codes of `bits` bits in 32-bit words
// that stand for scale * code + bias.
struct Weight {
  int out_channels = 0;
  int volume = 0;
  int in_channels = 0;
  Dtype dtype = Dtype::float32;  // Of the floats, or of the scales and biases.
  WeightView values;
  int bits = 0;
  int group_size = 0;
  WeightView scales = {};
  WeightView biases = {};
  bool transposed = false;  // The codes run along what is now the output channel.
};

// `match` sums a payload over the entries that equal a wanted value: the gradient of `max`.
enum class Reduction : uint8_t { sum, mean, max, match };

// Segment s owns entries offsets[s] to offsets[s + 1]. A source of -1 is skipped.
struct Segments {
  const int32_t* offsets = nullptr;
  const int32_t* sources = nullptr;
  const float* weights = nullptr;
  int64_t count = 0;
};

// Operands of the gradient of a normalisation. With g the cotangent, plus any addend, where
// gate > 0 and otherwise zero, the sums are those of g and g * (values - center), and the
// combination is g * scale + (values - center) * slope + shift.
struct ChannelTerms {
  Matrix cotangent;
  Matrix gate;
  Matrix values;
  const float* center = nullptr;
  const float* scale = nullptr;
  const float* slope = nullptr;
  const float* shift = nullptr;
  Matrix addend = {};
  // If given, the gate is not read but worked out, as (values - center) * scale + gate_shift.
  const float* gate_shift = nullptr;
};

// `count` rows from `first` on, or those that `numbers` lists from there on.
struct RowSet {
  int64_t count;
  int64_t first = 0;
  const int32_t* numbers = nullptr;

  LATTICE_INLINE int64_t operator[](int64_t at) const {
    return numbers ? numbers[first + at] : first + at;
  }
  LATTICE_INLINE RowSet range(int64_t from, int64_t to) const {
    return {to - from, first + from, numbers};
  }
};

// Each row becomes (row - its mean) / sqrt(its variance + eps) * scale + shift. If it is not
// `centered`, the mean is taken to be zero.
struct RowNorm {
  Matrix values;
  const float* scale;
  const float* shift;
  float eps;
  bool centered;
};

// Each row's loss is the sum over classes of -target * log(softmax(logits)). The targets are
// float32 shares of each class, or else labels, of which a negative one adds nothing.
struct LossTerms {
  Matrix logits;
  Matrix shares;
  const int32_t* labels;
  // Without a cotangent, which has a value for each row, the kernel writes the losses.
  float* losses;
  const float* cotangent;
  Matrix of_logits;
  Matrix of_shares;
};

// Functions of one value. `gated` is value * sigmoid(parameter * value), and `leaky_relu` has the
// parameter as its slope below zero.
enum class Curve : uint8_t { sigmoid, gated, gelu, gelu_tanh, leaky_relu };

// out = curve(values), or with a cotangent, that times the curve's slope.
struct CurveTerms {
  Curve curve;
  float parameter;
  Matrix values;
  Matrix cotangent;
  Matrix out;
};

// A score is scale * query . key. With a table, which has a column for each head, it gains
// table[axis * (2 * reach + 1) + reach + offset] for each axis. The offset is the query's cell less
// the key's, clamped to the reach. Dropout draws from a hash of the seed, the head and the rows.
struct Scoring {
  int heads;
  float scale;
  const float* table = nullptr;
  const int32_t* cells = nullptr;
  int axes = 0;
  int reach = 0;
  float dropout = 0;
  uint32_t seed = 0;
};

}  // namespace lattice
