// 8 x 8 matrices spread over the 32 lanes of a SIMD group.

// Sums are always float. bfloat is widened once, when it is loaded: M1 has no arithmetic for it.
template <typename T>
struct OperandOf {
  typedef float type;
};

template <>
struct OperandOf<half> {
  typedef half type;
};

// A lane holds columns 2 * pair and 2 * pair + 1 of one row. Apple does not promise this layout,
// but MLX's own matmul depends on it, and the first-use check would notice another.
struct LanePlace {
  int row;
  int pair;
};

METAL_FUNC LanePlace place_of_lane(int lane) {
  const LanePlace place = {((lane >> 2) & 4) + ((lane >> 1) & 3), ((lane >> 2) & 2) + (lane & 1)};
  return place;
}

template <typename O>
METAL_FUNC simdgroup_matrix<O, 8, 8> fragment_of(O left, O right) {
  simdgroup_matrix<O, 8, 8> result;
  result.thread_elements()[0] = left;
  result.thread_elements()[1] = right;
  return result;
}

// `load_quad` without a branch, so that the loads of a whole step are in flight at once: an absent
// value is read from the start of the array and dropped. If WHOLE, a quad is never partly there.
template <typename Result, bool WHOLE, typename T>
METAL_FUNC vec<Result, 4> select_quad(const device T* values, size_t at, int available) {
  if (WHOLE) {
    const vec<Result, 4> quad = load_quad<Result>(values + (available > 0 ? at : 0), 4);
    return available > 0 ? quad : vec<Result, 4>(Result(0));
  }
  float4 quad;
  UNROLL for (int i = 0; i < 4; ++i) {
    const float value = float(values[i < available ? at + i : 0]);
    quad[i] = i < available ? value : 0.0f;
  }
  return vec<Result, 4>(quad);
}

template <typename Result, bool WHOLE, typename T>
METAL_FUNC vec<Result, 4> gather_quad(const device T* values, int row, int channels, int channel) {
  const int available = row < 0 ? 0 : channels - channel;
  return select_quad<Result, WHOLE>(values, offset_of(row, channels, channel), available);
}

template <int COUNT>
METAL_FUNC void clear_sums(thread simdgroup_float8x8* sums) {
  UNROLL for (int i = 0; i < COUNT; ++i) sums[i] = make_filled_simdgroup_matrix<float, 8>(0.0f);
}

// Two adjacent sums cover 16 columns, dealt out so that a lane holds the quad at 4 * pair. Operands
// and results then move as vectors.
template <typename O>
METAL_FUNC void accumulate_quad(
    thread simdgroup_float8x8* sums, simdgroup_matrix<O, 8, 8> left, vec<O, 4> right) {
  simdgroup_matrix<O, 8, 8> low = fragment_of<O>(right.x, right.y);
  simdgroup_matrix<O, 8, 8> high = fragment_of<O>(right.z, right.w);
  simdgroup_multiply_accumulate(sums[0], left, low, sums[0]);
  simdgroup_multiply_accumulate(sums[1], left, high, sums[1]);
}

METAL_FUNC float4 quad_of_sums(thread simdgroup_float8x8* sums) {
  const float x = sums[0].thread_elements()[0], y = sums[0].thread_elements()[1];
  const float z = sums[1].thread_elements()[0], w = sums[1].thread_elements()[1];
  return float4(x, y, z, w);
}
