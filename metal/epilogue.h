// activation(value * scale + shift + residual). The steps are switched at run time: they happen
// once per output, and a template would multiply the variants to compile.

// The same bits as in mlx_lattice/backend/metal/channels.py.
enum EpilogueStep { kScale = 1, kShift = 2, kResidual = 4, kRelu = 8, kSilu = 16 };

template <typename T>
struct EpilogueOperands {
  const device float* scale;
  const device float* shift;
  const device T* residual;
  int steps;
};

METAL_FUNC float silu_of(float value) {
  const float lower = 1.0f / (1.0f + precise::exp(fabs(value)));
  return value * (value < 0.0f ? lower : 1.0f - lower);
}

template <typename T>
METAL_FUNC float4
apply_epilogue(float4 quad, EpilogueOperands<T> epilogue, int row, int channels, int channel) {
  if (epilogue.steps & kScale) quad *= channel_quad(epilogue.scale, channels, channel);
  if (epilogue.steps & kShift) quad += channel_quad(epilogue.shift, channels, channel);
  if (epilogue.steps & kResidual)
    quad += row_quad<float>(epilogue.residual, row, channels, channel);
  if (epilogue.steps & kRelu) {
    // Unlike max, this keeps NaN.
    UNROLL for (int i = 0; i < 4; ++i) quad[i] = quad[i] <= 0.0f ? 0.0f : quad[i];
  }
  if (epilogue.steps & kSilu) {
    UNROLL for (int i = 0; i < 4; ++i) quad[i] = silu_of(quad[i]);
  }
  return quad;
}
