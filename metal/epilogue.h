// activation((value + bias - center) / sqrt(variance + eps) * scale + shift + residual). The steps
// are switched at run time: they happen once per output, and a template would multiply the variants
// to compile.

// The same bits as in mlx_lattice/backend/metal/channels.py.
enum EpilogueStep {
  kResidual = 1,
  kBias = 2,
  kCenter = 4,
  kVariance = 8,
  kScale = 16,
  kShift = 32,
  kRelu = 64,
  kSilu = 128
};

template <typename T, typename V>
struct EpilogueOperands {
  const device T* residual;
  const device V* bias;
  const device V* center;
  const device V* variance;
  const device V* scale;
  const device V* shift;
  int steps, eps_bits;
};

// What the vectors do to four channels: (value - center) * gain + shift.
struct Line {
  float4 center, gain, shift;
};

template <typename T, typename V>
METAL_FUNC Line line_of(EpilogueOperands<T, V> epilogue, int channels, int channel) {
  const int steps = epilogue.steps;
  Line line = {float4(0.0f), float4(1.0f), float4(-0.0f)};
  if (steps & kCenter) line.center = channel_quad(epilogue.center, channels, channel);
  if (steps & kBias) line.center -= channel_quad(epilogue.bias, channels, channel);
  if (steps & kVariance) {
    const float4 variance = channel_quad(epilogue.variance, channels, channel);
    line.gain = precise::rsqrt(variance + as_type<float>(epilogue.eps_bits));
  }
  if (steps & kScale) line.gain *= channel_quad(epilogue.scale, channels, channel);
  if (steps & kShift) line.shift = channel_quad(epilogue.shift, channels, channel);
  return line;
}

METAL_FUNC float silu_of(float value) {
  const float lower = 1.0f / (1.0f + precise::exp(fabs(value)));
  return value * (value < 0.0f ? lower : 1.0f - lower);
}

template <typename T, typename V>
METAL_FUNC float4 apply_epilogue(
    float4 quad, Line line, EpilogueOperands<T, V> epilogue, int row, int channels, int channel) {
  quad = (quad - line.center) * line.gain + line.shift;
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
