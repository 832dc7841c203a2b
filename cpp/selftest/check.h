// What the self-tests share. Every array has exactly its size, so that a sanitizer sees any
// overrun.
#pragma once

#include <functional>
#include <vector>

#include "kernels/plan.h"

namespace lattice::selftest {

using Ints = std::vector<int32_t>;
constexpr Dtype kDtypes[] = {Dtype::float32, Dtype::float16, Dtype::bfloat16};

void expect(bool condition, const char* what);
int random_below(int limit);

// The nearest value of that dtype, worked out without the kernels' conversions.
double nearest(double value, Dtype dtype);

// A matrix that owns its memory.
class Array {
 public:
  // Random values, of about unit size.
  Array(int64_t rows, int columns, Dtype dtype = Dtype::float32);

  double operator()(int64_t row, int column) const { return values_[row * columns_ + column]; }
  operator Matrix() const { return dense_matrix(bytes_.data(), rows_, columns_, dtype_); }
  float* floats() const { return reinterpret_cast<float*>(Matrix(*this).data); }

  // Let `kernel` overwrite it, on one thread and then on several. The two must give the same bits,
  // and nearly wanted(row, column).
  void check(const char* what, const Machine&, const std::function<void(const Machine&)>& kernel,
             const std::function<double(int64_t, int)>& wanted);

 private:
  int64_t rows_;
  int columns_;
  Dtype dtype_;
  std::vector<char> bytes_;
  std::vector<double> values_;
};

// Distinct random rows of a batch index and three coordinates, about a fifth of a box around zero.
Ints random_cloud(int count);
inline Rows rows_of(const Ints& cloud) {
  const int64_t count = cloud.size() / 4;
  return {cloud.data(), count, 4, count};
}

void check_rows(const Machine&);
void check_plans(const Machine&);
void check_products(const Machine&);
void check_reductions(const Machine&);
void check_attention(const Machine&);

}  // namespace lattice::selftest
