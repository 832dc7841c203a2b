// Cumulative frequency tables: one row per coded symbol, on a scale of 2^16.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace lattice::entropy {

constexpr int kScaleBits = 16;
constexpr uint32_t kScale = 1u << kScaleBits;

// The part of the scale that a symbol owns: [start, end).
struct Interval {
  uint32_t start;
  uint32_t end;
};

// Rows are prepared this many at a time, one per SIMD lane, and stored interleaved.
constexpr size_t kLanes = 4;

// alphabet + 1 bounds, kLanes apart, strictly increasing from 0 to kScale.
struct CdfRow {
  const uint32_t* bounds;
  uint32_t alphabet;

  uint32_t bound(size_t index) const { return bounds[index * kLanes]; }

  Interval interval(size_t symbol) const { return {bound(symbol), bound(symbol + 1)}; }

  // The symbol whose interval holds `slot`. Coded data is unpredictable by design, so the search
  // counts instead of branching, and goes by quarters so that its loads overlap.
  uint32_t find(uint32_t slot) const {
    size_t first = 0;
    size_t count = alphabet;
    while (count > 4) {
      const size_t quarter = count / 4;
      first += quarter * ((bound(first + quarter) <= slot) + (bound(first + 2 * quarter) <= slot) +
                          (bound(first + 3 * quarter) <= slot));
      count -= 3 * quarter;
    }
    // Bounds past the last symbol hold kScale, which no slot reaches.
    return static_cast<uint32_t>(first + (bound(first + 1) <= slot) + (bound(first + 2) <= slot) +
                                 (bound(first + 3) <= slot));
  }
};

// Hands checked CDF rows to a coder, a few at a time, so that probabilities are
// read once and no table of the whole input is built. Bad rows throw std::invalid_argument.
class Tables {
 public:
  // `probabilities` is (rows, alphabet).
  static Tables from_probabilities(const float* probabilities, size_t rows, size_t alphabet);
  // `cdf` is (rows, alphabet + 1), modulo 2^16.
  static Tables from_cdf(const uint16_t* cdf, size_t rows, size_t alphabet);

  size_t rows() const { return rows_; }
  uint32_t alphabet() const { return alphabet_; }

  // Calls visit(index, CdfRow) for every row, first to last.
  template <typename Visit>
  void for_each(Visit visit) {
    const size_t rows = rows_;
    const uint32_t alphabet = alphabet_;
    const uint32_t* bounds = bounds_.data();
    for (size_t index = 0; index < rows; ++index) {
      if (index % kLanes == 0) cdf_ ? copy_checked(index) : quantize(index);
      visit(index, CdfRow{bounds + index % kLanes, alphabet});
    }
  }

 private:
  Tables(const float* probabilities, const uint16_t* cdf, size_t rows, size_t alphabet);
  // Both fill bounds_ from the kLanes rows that start at `first`.
  void quantize(size_t first);
  void copy_checked(size_t first);
  [[noreturn]] void throw_non_finite(size_t first) const;

  const float* probabilities_;
  const uint16_t* cdf_;
  size_t rows_;
  uint32_t alphabet_;
  std::vector<uint32_t> bounds_;
};

// Writes (rows, alphabet + 1) entries.
void write_cdf(Tables& tables, uint16_t* cdf);

}  // namespace lattice::entropy
