// Reductions over segments and over whole channels, and the row-wise passes that go with them.
#pragma once

#include <span>

#include "kernels/machine.h"
#include "kernels/memory.h"

namespace lattice {

// Any segments: of any length, with skipped entries. An empty one gives 0.
void segment_reduce(const Machine&, const SegmentReduction&);

// A copy of some segments in another order, without their skipped entries. Where neighbours in that
// order share their sources, each source comes from memory once, however the rows are shuffled.
class OrderedSegments {
 public:
  OrderedSegments(const Machine&, const Segments&, std::shared_ptr<Buffer<int32_t>> order);
  Segments view() const { return {offsets_.data(), sources_.data(), weights_.data(), count_}; }

  std::shared_ptr<Buffer<int32_t>> order;

 private:
  int64_t count_;
  Buffer<int32_t> offsets_, sources_;
  Buffer<float> weights_;
};

// In these, the output may share its memory with an operand of its shape.

// out = epilogue(values - center).
void channel_affine(const Machine&, RowSet, const Matrix& values, const float* center,
                    const Destination&);

// See ChannelTerms.
void channel_combine(const Machine&, RowSet, const ChannelTerms&, const Matrix& out);
void channel_sums(const Machine&, RowSet, const ChannelTerms&, float* total, float* weighted_total);

// The mean and biased variance of each channel.
void channel_moments(const Machine&, RowSet, const Matrix& values, float* mean, float* variance);

void apply_curve(const Machine&, const CurveTerms&);
void cross_entropy(const Machine&, const LossTerms&);
void concatenate(const Machine&, std::span<const Matrix> parts, const Matrix& out);
// out[i] = values[rows[i]], bit for bit.
void take_rows(const Machine&, const Matrix& values, const int32_t* rows, const Matrix& out);

struct NormGradients {
  Matrix values;
  float* scale;
  float* shift;
};

// Of (values - center) / sqrt(variance + eps) * scale + shift, where the center and the variance
// are the values' own. The terms' scale includes that divisor, and they have no slope or shift.
void batch_norm_gradient(const Machine&, ChannelTerms, const float* variance, float eps,
                         const NormGradients&);

void normalize_rows(const Machine&, const RowNorm&, const Matrix& out);
void normalize_rows_gradient(const Machine&, const RowNorm&, const Matrix& cotangent,
                             const NormGradients&);

// Normalise over the rows of each item, and each group of consecutive channels. Every row is in
// exactly one item, and no entry is skipped.
struct GroupNorm {
  Matrix values;
  const float* scale;
  const float* shift;
  float eps;
  int groups;
  Segments items;
};

void normalize_groups(const Machine&, const GroupNorm&, const Matrix& out);
void normalize_groups_gradient(const Machine&, const GroupNorm&, const Matrix& cotangent,
                               const NormGradients&);

}  // namespace lattice
