#include "kernels/memory.h"
#include "kernels/reductions.h"

namespace lattice {
namespace {

// Each task writes a whole huge page, so that no thread waits while another faults it in.
constexpr int64_t kTaskBytes = 2 << 20;
constexpr int64_t kLeastTaskBytes = 128 << 10;
constexpr int64_t kRowsSummedInFloat = 128;
constexpr int64_t kSampledRows = 64;

// This depends on the shape alone, as sums are grouped by it.
int64_t rows_per_task(const Matrix& shape) {
  const int64_t bytes = std::clamp(shape.rows * shape.row_bytes() / 16, kLeastTaskBytes, kTaskBytes);
  return ceil_div(bytes, shape.row_bytes());
}

// The two sums of ChannelTerms, one after the other.
std::vector<double> sum_terms(const Machine& machine, const ChannelTerms& terms, const Matrix& shape) {
  const int64_t columns = shape.columns, width = round_up(columns, kWidthStep);
  const int64_t grain = std::max(kRowsSummedInFloat, rows_per_task(shape));
  std::vector<double> totals(ceil_div(shape.rows, grain) * 2 * columns);
  machine.for_ranges(shape.rows, grain, [&](int64_t first, int64_t last) {
    std::vector<double> own(2 * columns);
    const Buffer<float> sums(2 * width);
    for (int64_t row = first; row < last; row += kRowsSummedInFloat) {
      std::fill_n(sums.data(), 2 * width, 0.0f);
      machine.simd->sum_channels(terms.row_range(row, std::min(kRowsSummedInFloat, last - row)),
                                 sums.data(), sums.data() + width);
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

// The sums of values - center and of its square.
std::vector<double> sum_deviations(const Machine& machine, const Matrix& values, const float* center) {
  return sum_terms(machine, {.cotangent = {}, .gate = {}, .values = values, .center = center}, values);
}

}  // namespace

void channel_affine(const Machine& machine, const Matrix& values, const float* center,
                    const Destination& to) {
  machine.for_ranges(values.rows, rows_per_task(values), [&](int64_t first, int64_t last) {
    Destination part{to.out.row_range(first, last - first), to.epilogue};
    part.epilogue.residual = to.epilogue.residual.row_range(first, last - first);
    machine.simd->affine(values.row_range(first, last - first), center, part);
  });
}

void channel_combine(const Machine& machine, const ChannelTerms& terms, const Matrix& out) {
  machine.for_ranges(out.rows, rows_per_task(out), [&](int64_t first, int64_t last) {
    machine.simd->combine(terms.row_range(first, last - first), out.row_range(first, last - first));
  });
}

void channel_sums(const Machine& machine, const ChannelTerms& terms, float* total,
                  float* weighted_total) {
  const int columns = terms.cotangent.columns;
  const std::vector<double> sums = sum_terms(machine, terms, terms.cotangent);
  std::copy_n(sums.begin(), columns, total);
  std::copy_n(sums.begin() + columns, columns, weighted_total);
}

void channel_moments(const Machine& machine, const Matrix& values, float* mean, float* variance) {
  // One pass is accurate if it measures from near the mean, which a sample of the rows gives.
  // Measuring that from the first row keeps a constant channel exact.
  const int columns = values.columns;
  const Buffer<float> center(round_up(columns, kWidthStep));
  const char* first_row = values.row(0);
  machine.simd->gather(&first_row, columns, values.dtype, dense_matrix(center.data(), 1, columns));
  Matrix sample = values;
  sample.rows = std::min(values.rows, kSampledRows);
  sample.stride *= values.rows / sample.rows;
  const std::vector<double> sampled = sum_deviations(machine, sample, center.data());
  for (int column = 0; column < columns; ++column) center[column] += sampled[column] / sample.rows;

  const std::vector<double> sums = sum_deviations(machine, values, center.data());
  for (int column = 0; column < columns; ++column) {
    const double drift = sums[column] / values.rows;
    const double spread = sums[columns + column] / values.rows - drift * drift;
    mean[column] = static_cast<float>(center[column] + drift);
    variance[column] = static_cast<float>(spread < 0 ? 0 : spread);
  }
}

}  // namespace lattice
