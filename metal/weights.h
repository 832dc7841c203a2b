// Moves a tile of weights into threadgroup memory, from floats of any type or from packed codes.
//
// The tile has DEPTH lines of COLUMNS output channels, and moves in blocks of 4 x 4, one to a
// thread. The lines are input channels of one tap or, if FEW, four channels of each of several
// taps.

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

// Where a tile starts, and where its input channels end.
struct TileCorner {
  int column, tap, channel, end_channel;
};

// Four codes of one stored output channel, from an input channel that is a multiple of 4.
template <typename W>
METAL_FUNC float4
unpack_quad(WeightSource<W> weight, int row, int tap, int channel, int available) {
  const int n_rows = weight.transposed ? weight.in_channels : weight.out_channels;
  const int n_words = (weight.n_groups * weight.group_size * weight.bits) >> 5;
  const int word = (channel * weight.bits) >> 5, group = channel / weight.group_size;
  const bool pointwise = weight.volume == 1;
  const size_t word_at =
      pointwise ? offset_of(row, n_words, word) : offset_of(tap * n_words + word, n_rows, row);
  const size_t group_at = pointwise ? offset_of(row, weight.n_groups, group)
                                    : offset_of(tap * weight.n_groups + group, n_rows, row);
  const uint codes = weight.words[available > 0 ? word_at : 0] >> ((channel * weight.bits) & 31);
  const float scale = float(weight.values[available > 0 ? group_at : 0]);
  const float bias = float(weight.biases[available > 0 ? group_at : 0]);
  float4 quad;
  UNROLL for (int i = 0; i < 4; ++i) {
    const uint code = (codes >> (i * weight.bits)) & ((1u << weight.bits) - 1u);
    quad[i] = i < available ? float(W(float(code) * scale + bias)) : 0.0f;
  }
  return quad;
}

// A quad along the axis that is contiguous in storage, rounded to the features' type T.
template <typename O, typename T, bool PACKED, bool WHOLE, typename W>
METAL_FUNC vec<O, 4> stored_quad(
    WeightSource<W> weight, int row, int tap, int channel, int available) {
  const size_t at = offset_of(row * weight.volume + tap, weight.in_channels, channel);
  if (!PACKED && is_same_v<T, W>) return select_quad<O, WHOLE>(weight.values, at, available);
  const float4 quad = PACKED ? unpack_quad(weight, row, tap, channel, available)
                             : select_quad<float, WHOLE>(weight.values, at, available);
  return vec<O, 4>(float4(vec<T, 4>(quad)));
}

// Reads a block into four registers. One past the tile's last gives zeros.
template <
    typename O, typename T, bool PACKED, bool WHOLE, bool FEW, int COLUMNS, int DEPTH, typename W>
METAL_FUNC void fetch_block(
    thread vec<O, 4>* held, WeightSource<W> weight, TileCorner corner, uint block) {
  const int line = 4 * int(block % uint(DEPTH / 4)), across = 4 * int(block / uint(DEPTH / 4));
  const int listed_tap = FEW ? corner.tap + line / 4 : corner.tap;
  const int tap = weight.flipped ? weight.volume - 1 - listed_tap : listed_tap;
  const int channel = FEW ? 0 : corner.channel + line, column = corner.column + across;
  const int n_channels = listed_tap < weight.volume ? corner.end_channel - channel : 0;
  const int n_columns = across < COLUMNS ? weight.out_channels - column : 0;
  const bool transposed = PACKED && weight.transposed;
  const int row = transposed ? channel : column, n_rows = transposed ? n_channels : n_columns;
  const int start = transposed ? column : channel, length = transposed ? n_columns : n_channels;
  UNROLL for (int i = 0; i < 4; ++i) {
    held[i] =
        stored_quad<O, T, PACKED, WHOLE>(weight, row + i, tap, start, i < n_rows ? length : 0);
  }
}

// One spare quad per line spreads both the writes and the reads evenly over the memory banks.
template <typename O, int COLUMNS, int DEPTH>
METAL_FUNC void store_block(
    threadgroup vec<O, 4>* tile, const thread vec<O, 4>* held, bool transposed, uint block) {
  if (block >= uint(DEPTH * COLUMNS / 16)) return;
  constexpr uint kPitch = COLUMNS / 4 + 1, kSlots = DEPTH / 4;
  tile += 4 * (block % kSlots) * kPitch + block / kSlots;
  UNROLL for (uint i = 0; i < 4; ++i) {
    const vec<O, 4> turned = vec<O, 4>(held[0][i], held[1][i], held[2][i], held[3][i]);
    tile[i * kPitch] = transposed ? held[i] : turned;
  }
}

// Replaces the tile. The reads are issued ahead of the barriers, so that they wait side by side
// with those of the features.
template <
    typename O, typename T, bool PACKED, bool WHOLE, bool FEW, int THREADS, int COLUMNS, int DEPTH,
    typename W>
METAL_FUNC void stage_weights(
    threadgroup vec<O, 4>* tile, WeightSource<W> weight, TileCorner corner, uint thread_number) {
  constexpr int kRounds = (DEPTH * COLUMNS / 16 + THREADS - 1) / THREADS;
  vec<O, 4> held[4 * kRounds];
  UNROLL for (int i = 0; i < kRounds; ++i) {
    fetch_block<O, T, PACKED, WHOLE, FEW, COLUMNS, DEPTH>(
        held + 4 * i, weight, corner, thread_number + i * THREADS);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (int i = 0; i < kRounds; ++i) {
    store_block<O, COLUMNS, DEPTH>(
        tile, held + 4 * i, PACKED && weight.transposed, thread_number + i * THREADS);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
