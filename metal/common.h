// Shared by every family. A shader file holds helpers and kernels, and a kernel is written as
//
//   KERNEL(name, inputs(a, b), sizes(n), outputs(out)) {
//   }
//
// with its last brace in the first column. mlx_lattice/backend/metal/shader.py makes the real
// signature: inputs are `const device` pointers and sizes are ints. `atomic_outputs` may stand for
// `outputs`. Inputs are row-major, except in a kernel that reads their strides, which gets them as
// they lie. Features move in quads, which are four adjacent channels of one row.

#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable)")

// Reads the first `available` values and gives 0 for the rest. The vector is packed because a
// sliced array, or a row of an odd width, is aligned only to its elements.
template <typename Result, typename T>
METAL_FUNC vec<Result, 4> load_quad(const device T* from, int available) {
  if (available >= 4) {
    return vec<Result, 4>(vec<T, 4>(*(const device packed_vec<T, 4>*)from));
  }
  return vec<Result, 4>(float4(
      available > 0 ? float(from[0]) : 0.0f, available > 1 ? float(from[1]) : 0.0f,
      available > 2 ? float(from[2]) : 0.0f, 0.0f));
}

template <typename T>
METAL_FUNC void store_quad(device T* to, float4 quad, int available) {
  if (available >= 4) {
    *(device packed_vec<T, 4>*)to = vec<T, 4>(quad);
    return;
  }
  if (available > 0) to[0] = T(quad.x);
  if (available > 1) to[1] = T(quad.y);
  if (available > 2) to[2] = T(quad.z);
}

// An array may hold more than 2^31 elements, so every offset into one is made here.
METAL_FUNC size_t offset_of(int row, int width, int column) {
  return size_t(uint(row)) * uint(width) + uint(column);
}

// For an inner loop: the same in bytes, as a uint where the array is known to be under 4 GB. A
// GPU's load adds such an offset for nothing.
template <typename Offset, typename T>
METAL_FUNC Offset bytes_to(int row, int width, int column) {
  return Offset(uint(row)) * (Offset(uint(width)) * Offset(sizeof(T))) +
         Offset(uint(column)) * Offset(sizeof(T));
}

template <typename T, typename Offset>
METAL_FUNC const device T* past(const device T* values, Offset bytes) {
  return (const device T*)((const device char*)values + bytes);
}

// A quad of a row-major array. Row -1 gives zeros by selection, as 0 * NaN would not.
template <typename Result, typename T>
METAL_FUNC vec<Result, 4> row_quad(const device T* values, int row, int channels, int channel) {
  if (row < 0) return vec<Result, 4>(Result(0));
  return load_quad<Result>(values + offset_of(row, channels, channel), channels - channel);
}

template <typename V>
METAL_FUNC float4 channel_quad(const device V* values, int channels, int channel) {
  return load_quad<float>(values + channel, channels - channel);
}

template <typename T>
METAL_FUNC void store_row_quad(device T* values, int row, int channels, int channel, float4 quad) {
  store_quad(values + offset_of(row, channels, channel), quad, channels - channel);
}
