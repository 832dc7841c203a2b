// Moves a tile of weights into threadgroup memory, from floats of any type or from packed codes.

// A weight as it acts: (out_channels, volume, in_channels).
template <typename W>
struct WeightSource {
  const device W* values;  // The scales, if the weight is packed.
  const device W* biases;
  const device uint* words;
  int out_channels, volume, in_channels;
  int flipped;  // The table's taps run backwards.
  int bits, group_size, n_groups, transposed;
};

// Rounds to the features' type T, and widens to the operands' type O.
template <typename O, typename T>
METAL_FUNC vec<O, 4> as_operand(float4 quad) {
  return vec<O, 4>(float4(vec<T, 4>(quad)));
}

// Four codes of one stored output channel, from an input channel that is a multiple of 4.
template <typename W>
METAL_FUNC float4 unpack_quad(WeightSource<W> weight, int row, int tap, int channel, int available) {
  const int n_rows = weight.transposed ? weight.in_channels : weight.out_channels;
  const int n_words = (weight.n_groups * weight.group_size * weight.bits) >> 5;
  const int word = (channel * weight.bits) >> 5, group = channel / weight.group_size;
  const bool pointwise = weight.volume == 1;
  const size_t word_at =
      pointwise ? offset_of(row, n_words, word) : offset_of(tap * n_words + word, n_rows, row);
  const size_t group_at = pointwise ? offset_of(row, weight.n_groups, group)
                                    : offset_of(tap * weight.n_groups + group, n_rows, row);
  const uint codes = weight.words[word_at] >> ((channel * weight.bits) & 31);
  const float scale = float(weight.values[group_at]), bias = float(weight.biases[group_at]);
  float4 quad;
  UNROLL for (int i = 0; i < 4; ++i) {
    const uint code = (codes >> (i * weight.bits)) & ((1u << weight.bits) - 1u);
    quad[i] = i < available ? float(W(float(code) * scale + bias)) : 0.0f;
  }
  return quad;
}

// A quad along the axis that is contiguous in storage.
template <typename O, typename T, bool PACKED, typename W>
METAL_FUNC vec<O, 4> stored_quad(
    WeightSource<W> weight, int row, int tap, int channel, int available) {
  if (PACKED) return as_operand<O, T>(unpack_quad(weight, row, tap, channel, available));
  const device W* from = weight.values + offset_of(row * weight.volume + tap, weight.in_channels, channel);
  if (is_same_v<T, W>) return load_quad<O>(from, available);
  return as_operand<O, T>(load_quad<float>(from, available));
}

// Fills DEPTH lines of COLUMNS output channels, a 4 x 4 block per thread. The lines are the input
// channels of one tap from `first_channel`, or, if FEW, four channels of each tap from `first_tap`.
// One spare quad per line spreads both the writes and the reads evenly over the memory banks.
template <typename O, typename T, bool PACKED, bool FEW, int THREADS, int COLUMNS, int DEPTH, typename W>
METAL_FUNC void stage_weights(
    threadgroup vec<O, 4>* tile, WeightSource<W> weight, int thread_number,
    int first_column, int first_tap, int first_channel, int end_channel) {
  constexpr int kPitch = COLUMNS / 4 + 1, kSlots = DEPTH / 4;
  for (int block = thread_number; block < kSlots * (COLUMNS / 4); block += THREADS) {
    const int slot = uint(block) % uint(kSlots), quad = uint(block) / uint(kSlots);
    const int listed_tap = FEW ? first_tap + slot : first_tap;
    const int tap = weight.flipped ? weight.volume - 1 - listed_tap : listed_tap;
    const int channel = FEW ? 0 : first_channel + 4 * slot, column = first_column + 4 * quad;
    const int n_channels = listed_tap < weight.volume ? end_channel - channel : 0;
    const int n_columns = weight.out_channels - column;
    const bool transposed = PACKED && weight.transposed;
    const int row = transposed ? channel : column, n_rows = transposed ? n_channels : n_columns;
    const int start = transposed ? column : channel, available = transposed ? n_columns : n_channels;
    vec<O, 4> lines[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      lines[i] = vec<O, 4>(O(0));
      if (i < n_rows && available > 0) {
        lines[i] = stored_quad<O, T, PACKED>(weight, row + i, tap, start, available);
      }
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      const vec<O, 4> across = vec<O, 4>(lines[0][i], lines[1][i], lines[2][i], lines[3][i]);
      tile[(4 * slot + i) * kPitch + quad] = transposed ? lines[i] : across;
    }
  }
}
