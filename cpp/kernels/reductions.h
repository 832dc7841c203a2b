// Reductions over segments and over whole channels, and the row-wise passes that go with them.
#pragma once

#include "kernels/machine.h"

namespace lattice {

// Any segments: of any length, with skipped entries. An empty one gives 0.
void segment_reduce(const Machine&, const SegmentReduction&);

// out = epilogue(values - center). The output may share its memory with an operand.
void channel_affine(const Machine&, const Matrix& values, const float* center, const Destination&);

// See ChannelTerms. The output may share its memory with an operand.
void channel_combine(const Machine&, const ChannelTerms&, const Matrix& out);
void channel_sums(const Machine&, const ChannelTerms&, float* total, float* weighted_total);

// The mean and biased variance of each channel.
void channel_moments(const Machine&, const Matrix& values, float* mean, float* variance);

}  // namespace lattice
