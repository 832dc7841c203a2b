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

// Finishes and writes the same four channels of several rows, or of none where the row is -1. `out`
// starts at `first_row`.
template <int COUNT, typename T, typename V>
METAL_FUNC void finish_quads(
    device T* out, thread float4* quads, const thread int* rows, int first_row, Line line,
    EpilogueOperands<T, V> epilogue, int channels, int channel) {
  UNROLL for (int i = 0; i < COUNT; ++i) {
    quads[i] = (quads[i] - line.center) * line.gain + line.shift;
  }
  if (epilogue.steps & kResidual) {
    const device T* residual = epilogue.residual + offset_of(first_row, channels, 0);
    UNROLL for (int i = 0; i < COUNT; ++i) {
      quads[i] += row_quad<float>(residual, rows[i], channels, channel);
    }
  }
  if (epilogue.steps & kRelu) {
    // Unlike max, this keeps NaN.
    UNROLL for (int i = 0; i < 4 * COUNT; ++i) {
      const float value = quads[i / 4][i % 4];
      quads[i / 4][i % 4] = value <= 0.0f ? 0.0f : value;
    }
  }
  if (epilogue.steps & kSilu) {
    UNROLL for (int i = 0; i < 4 * COUNT; ++i) quads[i / 4][i % 4] = silu_of(quads[i / 4][i % 4]);
  }
  UNROLL for (int i = 0; i < COUNT; ++i) {
    if (rows[i] >= 0) store_row_quad(out, rows[i], channels, channel, quads[i]);
  }
}
