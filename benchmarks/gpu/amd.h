// The emulator's shim, retargeted at AMD's gfx1100 so that a shader's instructions can be counted.
// A matrix or SIMD-group operation is one opaque instruction. The result cannot be run.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable

#include "runtime/abi.h"
#include "shim/types.h"
#include "shim/math.h"

#define emu_threadgroup_variable(...) 0

namespace metal {

template <typename T, int N>
struct unaligned_vec {
  T elements[N];
  EMU_INLINE unaligned_vec(vec<T, N> value) {
    _Pragma("unroll") for (int i = 0; i < N; ++i) elements[i] = value[i];
  }
  EMU_INLINE operator vec<T, N>() const { return {elements[0], elements[1], elements[2], elements[3]}; }
  EMU_INLINE T operator[](int i) const { return elements[i]; }
};

enum class mem_flags { mem_none, mem_threadgroup };
EMU_INLINE void threadgroup_barrier(mem_flags) { asm volatile("s_barrier" ::: "memory"); }
EMU_INLINE void simdgroup_barrier(mem_flags) { asm volatile("" ::: "memory"); }

template <typename T>
EMU_INLINE T across_lanes(T value, int other = 0) {
  asm volatile("across_lanes %0, %1" : "+v"(value) : "v"(other));
  return value;
}
#define simd_sum across_lanes
#define simd_prefix_exclusive_sum across_lanes
#define simd_shuffle across_lanes
#define simd_any(vote) (__builtin_amdgcn_ballot_w32(vote) != 0)

template <typename T, int, int>
struct simdgroup_matrix {
  T pair[2];
  EMU_INLINE T* thread_elements() { return pair; }
  EMU_INLINE vec<T, 2> both() const { return {pair[0], pair[1]}; }
};
typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;

template <typename T, int N>
EMU_INLINE simdgroup_matrix<T, N, N> make_filled_simdgroup_matrix(T value) { return {{value, value}}; }

template <typename T>
EMU_INLINE void simdgroup_multiply_accumulate(
    simdgroup_float8x8& d, simdgroup_matrix<T, 8, 8>& a, simdgroup_matrix<T, 8, 8>& b, simdgroup_float8x8& c) {
  float2 sum = c.both();
  asm volatile("multiply %0, %1, %2" : "+v"(sum) : "v"(a.both()), "v"(b.both()));
  d = {{sum.x, sum.y}};
}

}  // namespace metal

template <typename T, int N>
struct emu::Traits<metal::unaligned_vec<T, N>> : emu::Traits<metal::vec<T, N>> {};

namespace emu::metal4 {
struct execution_simdgroup {};
template <typename T> using remove_addrspace_t = T;
}  // namespace emu::metal4

namespace emu::mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply_accumulate };
  constexpr matmul2d_descriptor(int, int, int, bool, bool, bool, mode) {}
  constexpr operator int() const { return 0; }
};

template <typename T, int N>
struct Tensor {
  T elements[N];
  EMU_INLINE T& operator[](int i) { return elements[i]; }
  EMU_INLINE auto quad(int i) const {
    return metal::vec<T, 4>{elements[4 * i], elements[4 * i + 1], elements[4 * i + 2], elements[4 * i + 3]};
  }
};

template <int, typename>
struct matmul2d {
  template <typename T, typename...> EMU_INLINE Tensor<T, 8> get_left_input_cooperative_tensor() { return {}; }
  template <typename T, typename...> EMU_INLINE Tensor<T, 16> get_right_input_cooperative_tensor() { return {}; }
  template <typename...> EMU_INLINE Tensor<float, 16> get_destination_cooperative_tensor() { return {}; }

  template <typename T>
  EMU_INLINE void run(Tensor<T, 8>& a, Tensor<T, 16>& b, Tensor<float, 16>& c) {
    float4 sums[4] = {c.quad(0), c.quad(1), c.quad(2), c.quad(3)};
    asm volatile("multiply"
                 : "+v"(sums[0]), "+v"(sums[1]), "+v"(sums[2]), "+v"(sums[3])
                 : "v"(a.quad(0)), "v"(a.quad(1)), "v"(b.quad(0)), "v"(b.quad(1)), "v"(b.quad(2)), "v"(b.quad(3)));
    _Pragma("unroll") for (int i = 0; i < 16; ++i) c[i] = sums[i / 4][i % 4];
  }
};

}  // namespace emu::mpp::tensor_ops

// Takes the place of the emulator's entry point.
extern "C" void emu_entry(const __private ulong* buffers, const __private emu::Position* position);

__kernel __attribute__((reqd_work_group_size(128, 1, 1))) void counted(const __constant ulong* bound) {
  ulong buffers[31];
  _Pragma("unroll") for (int i = 0; i < 31; ++i) buffers[i] = bound[i];
  const uint x = __builtin_amdgcn_workitem_id_x(), simd = __builtin_amdgcn_readfirstlane(x / 32);
  const uint across = __builtin_amdgcn_workgroup_id_x(), down = __builtin_amdgcn_workgroup_id_y();
  const emu::Position position = {
      .thread_position_in_grid = {128 * across + x, down, 0},
      .threadgroup_position_in_grid = {across, down, 0},
      .thread_index_in_simdgroup = x % 32,
      .simdgroup_index_in_threadgroup = simd};
  emu_entry(buffers, &position);
}

using namespace metal;
typedef half float16_t;
typedef bfloat bfloat16_t;
#define packed_vec unaligned_vec
#define METAL_FUNC inline __attribute__((always_inline))
#define device __global
#define threadgroup __local
#define thread __private
