// Passes over whole rows, and their sums by channel.
#include <cmath>
#include <cstring>

#include "kernels/memory.h"
#include "kernels/reductions.h"

namespace lattice {
namespace {

// Each task writes a whole huge page, so that no thread waits while another faults it in.
constexpr int64_t kTaskBytes = 2 << 20;
constexpr int64_t kLeastTaskBytes = 128 << 10;
constexpr int64_t kRowsSummedInFloat = 256;
constexpr int64_t kSampledRows = 64;

// This depends on the shape alone, as sums are grouped by it.
int64_t rows_per_task(RowSet rows, const Matrix& shape) {
  const int64_t bytes =
      std::clamp(rows.count * shape.row_bytes() / 16, kLeastTaskBytes, kTaskBytes);
  return ceil_div(bytes, shape.row_bytes());
}

template <typename Pass>
void share_rows(const Machine& machine, RowSet rows, const Matrix& shape, const Pass& pass) {
  machine.for_ranges(rows.count, rows_per_task(rows, shape),
                     [&](int64_t first, int64_t last) { pass(rows.range(first, last)); });
}

// Two sums for each channel, one row after the other, to which add(rows, first, second) adds.
template <typename Add>
std::vector<double> sum_rows(const Machine& machine, RowSet rows, const Matrix& shape,
                             const Add& add) {
  const int64_t columns = shape.columns, width = round_up(columns, kWidthStep);
  const int64_t grain = std::max(kRowsSummedInFloat, rows_per_task(rows, shape));
  std::vector<double> totals(ceil_div(rows.count, grain) * 2 * columns);
  machine.for_ranges(rows.count, grain, [&](int64_t first, int64_t last) {
    std::vector<double> own(2 * columns);
    const Buffer<float> sums(2 * width);
    for (int64_t at = first; at < last; at += kRowsSummedInFloat) {
      std::fill_n(sums.data(), 2 * width, 0.0f);
      add(rows.range(at, std::min(last, at + kRowsSummedInFloat)), sums.data(),
          sums.data() + width);
      for (int64_t column = 0; column < columns; ++column) {
        own[column] += sums[column];
        own[columns + column] += sums[width + column];
      }
    }
    std::copy(own.begin(), own.end(), &totals[first / grain * 2 * columns]);
  });
  for (size_t task = 2 * columns; task < totals.size(); task += 2 * columns) {
    for (int64_t at = 0; at < 2 * columns; ++at) totals[at] += totals[task + at];
  }
  totals.resize(2 * columns);
  return totals;
}

std::vector<double> sum_terms(const Machine& machine, RowSet rows, const ChannelTerms& terms) {
  return sum_rows(machine, rows, terms.cotangent ? terms.cotangent : terms.values,
                  [&](RowSet part, float* first, float* second) {
    machine.simd->sum_channels(part, terms, first, second);
  });
}

void split_sums(const std::vector<double>& sums, float* first, float* second) {
  const auto middle = sums.begin() + sums.size() / 2;
  std::copy(sums.begin(), middle, first);
  std::copy(middle, sums.end(), second);
}

}  // namespace

void channel_affine(const Machine& machine, RowSet rows, const Matrix& values, const float* center,
                    const Destination& to) {
  share_rows(machine, rows, values,
             [&](RowSet part) { machine.simd->affine(part, values, center, to); });
}

void channel_combine(const Machine& machine, RowSet rows, const ChannelTerms& terms,
                     const Matrix& out) {
  share_rows(machine, rows, out, [&](RowSet part) { machine.simd->combine(part, terms, out); });
}

void channel_sums(const Machine& machine, RowSet rows, const ChannelTerms& terms, float* total,
                  float* weighted_total) {
  split_sums(sum_terms(machine, rows, terms), total, weighted_total);
}

void channel_moments(const Machine& machine, RowSet rows, const Matrix& values, float* mean,
                     float* variance) {
  // One pass is accurate if it measures from near the mean, which a sample of the rows gives.
  // Measuring that from the first row keeps a constant channel exact.
  const int columns = values.columns;
  const Buffer<float> center(round_up(columns, kWidthStep));
  const ChannelTerms deviations{{}, {}, values, center.data()};
  const char* first_row = values.row(rows[0]);
  machine.simd->gather(&first_row, columns, values.dtype, dense_matrix(center.data(), 1, columns));
  int32_t picked[kSampledRows];
  const RowSet sample{std::min(rows.count, kSampledRows), 0, picked};
  for (int64_t at = 0; at < sample.count; ++at) picked[at] = rows[rows.count * at / sample.count];
  const std::vector<double> sampled = sum_terms(machine, sample, deviations);
  for (int column = 0; column < columns; ++column) center[column] += sampled[column] / sample.count;

  const std::vector<double> sums = sum_terms(machine, rows, deviations);
  for (int column = 0; column < columns; ++column) {
    const double drift = sums[column] / rows.count;
    const double spread = sums[columns + column] / rows.count - drift * drift;
    mean[column] = static_cast<float>(center[column] + drift);
    variance[column] = static_cast<float>(spread < 0 ? 0 : spread);
  }
}

void batch_norm_gradient(const Machine& machine, ChannelTerms terms, const float* variance,
                         float eps, const NormGradients& out) {
  const RowSet rows{out.values.rows};
  const int columns = out.values.columns;
  const std::vector<double> sums = sum_terms(machine, rows, terms);
  std::vector<float> slope(columns), shift(columns);
  for (int column = 0; column < columns; ++column) {
    const double inverse = 1 / std::sqrt(double{variance[column]} + eps);
    const double total = sums[column], along = sums[columns + column] * inverse;
    out.shift[column] = static_cast<float>(total);
    out.scale[column] = static_cast<float>(along);
    slope[column] = static_cast<float>(-terms.scale[column] * along * inverse / rows.count);
    shift[column] = static_cast<float>(-terms.scale[column] * total / rows.count);
  }
  terms.slope = slope.data(), terms.shift = shift.data();
  channel_combine(machine, rows, terms, out.values);
}

void cross_entropy(const Machine& machine, const LossTerms& terms) {
  share_rows(machine, {terms.logits.rows}, terms.logits,
             [&](RowSet part) { machine.simd->cross_entropy(part, terms); });
}

void apply_curve(const Machine& machine, const CurveTerms& terms) {
  share_rows(machine, {terms.out.rows}, terms.out,
             [&](RowSet part) { machine.simd->apply_curve(part, terms); });
}

void concatenate(const Machine& machine, std::span<const Matrix> parts, const Matrix& out) {
  share_rows(machine, {out.rows}, out, [&](RowSet rows) {
    char* to = out.row(rows.first);
    for (int64_t at = 0; at < rows.count; ++at) {
      for (const Matrix& part : parts) {
        std::memcpy(to, part.row(rows[at]), part.row_bytes());
        to += part.row_bytes();
      }
    }
  });
}

void take_rows(const Machine& machine, const Matrix& values, const int32_t* rows,
               const Matrix& out) {
  constexpr int64_t kAhead = 32;
  const int64_t bytes = out.row_bytes();
  share_rows(machine, {out.rows, 0, rows}, out, [&](RowSet part) {
    for (int64_t at = 0; at < part.count; ++at) {
      const char* soon = values.row(part[std::min(at + kAhead, part.count - 1)]);
      for (int64_t line = 0; line < bytes; line += kCacheLine) __builtin_prefetch(soon + line);
      __builtin_prefetch(soon + bytes - 1);
      std::memcpy(out.row(part.first + at), values.row(part[at]), bytes);
    }
  });
}

void normalize_rows(const Machine& machine, const RowNorm& norm, const Matrix& out) {
  share_rows(machine, {out.rows}, out,
             [&](RowSet part) { machine.simd->normalize_rows(part, norm, out); });
}

void normalize_rows_gradient(const Machine& machine, const RowNorm& norm, const Matrix& cotangent,
                             const NormGradients& out) {
  const auto add = [&](RowSet part, float* of_shift, float* of_scale) {
    machine.simd->normalize_rows_gradient(part, norm, cotangent, out.values, of_shift, of_scale);
  };
  split_sums(sum_rows(machine, {cotangent.rows}, cotangent, add), out.shift, out.scale);
}

}  // namespace lattice
