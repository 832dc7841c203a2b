#include "selftest/check.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <set>

namespace lattice::selftest {
namespace {

int fraction_bits(Dtype dtype) {
  return dtype == Dtype::float32 ? 23 : dtype == Dtype::float16 ? 10 : 7;
}

void encode(float value, Dtype dtype, char* to) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  uint16_t half = bits >> 16;
  if (dtype == Dtype::float16) {
    const int exponent = std::max(std::ilogb(value), -14);
    half = (half & 0x8000) |
           (((exponent + 14) << 10) + int(std::ldexp(std::abs(value), 10 - exponent)));
  }
  std::memcpy(to, dtype == Dtype::float32 ? static_cast<void*>(&bits) : &half, size_of(dtype));
}

double decode(const char* from, Dtype dtype) {
  uint32_t bits = 0;
  std::memcpy(&bits, from, size_of(dtype));
  if (dtype == Dtype::float16) {
    const int exponent = bits >> 10 & 31, digits = (bits & 1023) + (exponent ? 1024 : 0);
    if (exponent == 31) return NAN;
    return std::ldexp(bits >> 15 ? -digits : digits, std::max(exponent, 1) - 25);
  }
  if (dtype == Dtype::bfloat16) bits <<= 16;
  float value;
  std::memcpy(&value, &bits, 4);
  return value;
}

}  // namespace

void expect(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "kernel self-test failed: %s\n", what);
  std::_Exit(1);
}

int random_below(int limit) {
  static std::mt19937 generator(0);
  return generator() % limit;
}

double nearest(double value, Dtype dtype) {
  const int exponent = std::max(std::ilogb(value), dtype == Dtype::float16 ? -14 : -126);
  const int shift = fraction_bits(dtype) - exponent;
  return std::ldexp(std::nearbyint(std::ldexp(value, shift)), -shift);
}

Array::Array(int64_t rows, int columns, Dtype dtype)
    : rows_(rows),
      columns_(columns),
      dtype_(dtype),
      bytes_(rows * columns * size_of(dtype)),
      values_(rows * columns) {
  for (size_t at = 0; at < values_.size(); ++at) {
    values_[at] = nearest(random_below(1 << 20) / 262144.0 - 2, dtype);
    encode(static_cast<float>(values_[at]), dtype, &bytes_[at * size_of(dtype)]);
  }
}

void Array::check(const char* what, const Machine& machine,
                  const std::function<void(const Machine&)>& kernel,
                  const std::function<double(int64_t, int)>& wanted) {
  std::fill(bytes_.begin(), bytes_.end(), -1);
  kernel({machine.simd, 1});
  const std::vector<char> alone = bytes_;
  std::fill(bytes_.begin(), bytes_.end(), -1);
  kernel(machine);
  expect(alone == bytes_, what);

  // A large result is sampled, to keep the plain loops quick under emulation.
  const size_t step = values_.size() > 8000 ? 37 : 1;
  double largest = 1;
  for (size_t at = 0; at < values_.size(); ++at) {
    values_[at] = decode(&bytes_[at * size_of(dtype_)], dtype_);
    expect(std::isfinite(values_[at]), what);
    largest = std::max(largest, std::abs(values_[at]));
  }
  for (size_t at = 0; at < values_.size(); at += step) {
    const double value = wanted(at / columns_, at % columns_);
    const double rounding = std::ldexp(std::abs(value), -fraction_bits(dtype_) - 1);
    expect(std::abs(values_[at] - value) <= rounding + 1e-5 * largest, what);
  }
}

Ints random_cloud(int count) {
  const int side = 2 + std::cbrt(2.5 * count);
  std::set<Ints> seen;
  Ints cloud;
  while (std::ssize(seen) < count) {
    Ints row{random_below(2)};
    for (int axis = 0; axis < 3; ++axis) row.push_back(random_below(side) - side / 2);
    if (seen.insert(row).second) cloud.insert(cloud.end(), row.begin(), row.end());
  }
  return cloud;
}

}  // namespace lattice::selftest
