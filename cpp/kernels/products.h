// Convolutions over a plan, and their weight gradients.
//
// Every sum is taken in an order that the operands' shapes and the plan fix, never the threads.
#pragma once

#include "kernels/plan.h"

namespace lattice {

// A plan, whose tap k may stand for the weight's tap volume - 1 - k: a symmetric kernel's plan then
// serves its transpose too.
struct KernelMap {
  const Plan& plan;
  bool reverse_taps = false;

  int weight_tap(int tap) const { return reverse_taps ? plan.volume - 1 - tap : tap; }
};

// out[o] = epilogue(sum over links (i, o, k) of weight[:, k] @ feats[i]), where feats is the parts
// side by side. The output may share its memory with the residual.
void gather_gemm(const Machine&, std::span<const Matrix> parts, const Weight&, const KernelMap&,
                 const Destination&);

// out[c_out][k][c_in] = sum over links (i, o, k) of cotangent[o][c_out] * feats[i][c_in].
void weight_gradient(const Machine&, const Matrix& feats, const Matrix& cotangent, const KernelMap&,
                     float* out);

// The same by another method, which weight_gradient takes for few channels.
void narrow_weight_gradient(const Machine&, const Matrix& feats, const Matrix& cotangent,
                            const KernelMap&, float* out);

// A gradient's vectors run along the input channels, unless those would leave more lanes idle.
inline bool runs_along_inputs(int64_t in_channels, int64_t out_channels) {
  return round_up(in_channels, kWidthStep) * out_channels <=
         round_up(out_channels, kWidthStep) * in_channels;
}

// out[o] = shift + the sum over links (i, o, k) of weight[k] * feats[i]. The shift may be null.
void depthwise(const Machine&, const Matrix& feats, const Matrix& weight, const KernelMap&,
               const float* shift, const Matrix& out);

// out[k][c] = sum over links (i, o, k) of cotangent[o][c] * feats[i][c].
void depthwise_weight_gradient(const Machine&, const Matrix& feats, const Matrix& cotangent,
                               const KernelMap&, float* out);

// out = the sum of `count` consecutive arrays of `size` floats.
void add_partial_sums(const Machine&, const float* partials, int64_t count, int64_t size,
                      float* out);

}  // namespace lattice
