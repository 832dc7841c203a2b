#include "cdf.h"

#include <cfloat>
#include <cmath>
#include <cstring>
#include <limits>
#include <stdexcept>
#include <string>

// A stream decodes only if both ends round alike.
static_assert(std::numeric_limits<float>::is_iec559 && FLT_EVAL_METHOD == 0);
#ifdef __FAST_MATH__
#error "The entropy coders need exact IEEE arithmetic; build them without -ffast-math."
#endif

namespace lattice::entropy {
namespace {

// GCC and Clang lower these to SSE2 or NEON.
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr size_t kPrefetchBytes = 2048;

Floats load(const float* values) {
  Floats vector;
  std::memcpy(&vector, values, sizeof vector);
  return vector;
}

// Turns probabilities into bounds, a column at a time. The order of the additions is part of the
// format, so the lanes are rows.
class Quantizer {
 public:
  Quantizer(size_t alphabet, uint32_t* bounds)
      : twice_spare_(Floats{} + 2.0f * static_cast<float>(kScale - alphabet)), bounds_(bounds) {}

  // Writes the lower bound of the column, then adds it to the sums.
  void push(Floats column) {
    // Doubling is exact, so halves round up without the second rounding of adding 0.5.
    const Floats scaled = sums_ * twice_spare_;
    const Floats capped = scaled < twice_spare_ ? scaled : twice_spare_;
    const Ints halves = __builtin_convertvector(capped, Ints);
    const Ints bounds = (halves + odd_ramp_) >> 1;
    std::memcpy(bounds_, &bounds, sizeof bounds);
    bounds_ += kLanes;
    odd_ramp_ += 2;

    // A probability above 1 needs no clamp: either way, every later bound saturates.
    sums_ += column > Floats{} ? column : Floats{};
    residue_ += column - column;
  }

  // Only an infinity or NaN, less itself, leaves anything.
  bool all_finite() const { return residue_[0] + residue_[1] + residue_[2] + residue_[3] == 0; }

 private:
  const Floats twice_spare_;
  uint32_t* bounds_;
  Floats sums_ = {};
  Floats residue_ = {};
  Ints odd_ramp_ = Ints{} + 1;  // 2j + 1: the rounding, and one sure slot for each earlier symbol.
};

template <int... Lane>
Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, Ints{Lane...});
#endif
}

void push_transposed(Quantizer& quantizer, Floats a, Floats b, Floats c, Floats d) {
  const Floats ab_low = shuffle<0, 4, 1, 5>(a, b), ab_high = shuffle<2, 6, 3, 7>(a, b);
  const Floats cd_low = shuffle<0, 4, 1, 5>(c, d), cd_high = shuffle<2, 6, 3, 7>(c, d);
  quantizer.push(shuffle<0, 1, 4, 5>(ab_low, cd_low));
  quantizer.push(shuffle<2, 3, 6, 7>(ab_low, cd_low));
  quantizer.push(shuffle<0, 1, 4, 5>(ab_high, cd_high));
  quantizer.push(shuffle<2, 3, 6, 7>(ab_high, cd_high));
}

}  // namespace

Tables::Tables(const float* probabilities, const uint16_t* cdf, size_t rows, size_t alphabet)
    : probabilities_(probabilities), cdf_(cdf), rows_(rows) {
  if (alphabet < 2 || alphabet >= kScale) {
    throw std::invalid_argument("the alphabet size is " + std::to_string(alphabet) +
                                "; it must be at least 2 and below 65536.");
  }
  if (rows > std::numeric_limits<uint32_t>::max()) {
    throw std::invalid_argument(std::to_string(rows) +
                                " symbols do not fit one stream; split them below 2^32.");
  }
  alphabet_ = static_cast<uint32_t>(alphabet);
  bounds_.assign((alphabet + 3) * kLanes, kScale);  // CdfRow::find reads three bounds ahead.
}

Tables Tables::from_probabilities(const float* probabilities, size_t rows, size_t alphabet) {
  return Tables(probabilities, nullptr, rows, alphabet);
}

Tables Tables::from_cdf(const uint16_t* cdf, size_t rows, size_t alphabet) {
  return Tables(nullptr, cdf, rows, alphabet);
}

void Tables::quantize(size_t first) {
  const size_t alphabet = alphabet_;
  // Spare lanes repeat the last row.
  const auto row = [&](size_t lane) {
    return probabilities_ + std::min(first + lane, rows_ - 1) * alphabet;
  };
  const float *a = row(0), *b = row(1), *c = row(2), *d = row(3);
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(a) + kPrefetchBytes;

  Quantizer quantizer(alphabet, bounds_.data());
  size_t j = 0;
  for (; j + 4 <= alphabet; j += 4) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + j * sizeof(Floats)));
    push_transposed(quantizer, load(a + j), load(b + j), load(c + j), load(d + j));
  }
  for (; j < alphabet; ++j) quantizer.push(Floats{a[j], b[j], c[j], d[j]});
  if (!quantizer.all_finite()) throw_non_finite(first);
}

void Tables::throw_non_finite(size_t first) const {
  const size_t at = std::find_if(probabilities_ + first * alphabet_,
                                 probabilities_ + rows_ * alphabet_,
                                 [](float p) { return !std::isfinite(p); }) -
                    probabilities_;
  throw std::invalid_argument("prob[" + std::to_string(at / alphabet_) + ", " +
                              std::to_string(at % alphabet_) +
                              "] is non-finite; probabilities must be finite.");
}

void Tables::copy_checked(size_t first) {
  const size_t alphabet = alphabet_;
  for (size_t row = first; row < std::min(first + kLanes, rows_); ++row) {
    const uint16_t* entries = cdf_ + row * (alphabet + 1);
    uint32_t* bounds = bounds_.data() + (row - first);
    int32_t previous = -1;
    bool increasing = true;
    for (size_t j = 0; j < alphabet; ++j) {
      const int32_t entry = entries[j];
      increasing &= entry > previous;
      bounds[j * kLanes] = static_cast<uint32_t>(previous = entry);
    }
    const char* fault = bounds[0] != 0           ? "must start at 0"
                        : !increasing            ? "must be strictly increasing"
                        : entries[alphabet] != 0 ? "must be strictly increasing up to 65536, "
                                                   "which is stored as a final 0"
                                                 : nullptr;
    if (fault) {
      throw std::invalid_argument("cdf row " + std::to_string(row) + " " + fault +
                                  "; normalized_cdf makes valid rows.");
    }
  }
}

void write_cdf(Tables& tables, uint16_t* cdf) {
  tables.for_each([&cdf](size_t, CdfRow row) {
    for (size_t j = 0; j <= row.alphabet; ++j) *cdf++ = static_cast<uint16_t>(row.bound(j));
  });
}

}  // namespace lattice::entropy
