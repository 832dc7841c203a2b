// Metal 4's tensor operations, in the one form that MLX itself uses: a SIMD group multiplies
// 16 x 16 by 16 x 32, with all three tensors in registers. A text sees these names only if it
// includes <MetalPerformancePrimitives/MetalPerformancePrimitives.h>.
namespace emu::metal4 {

struct execution_simdgroup {};

template <typename T> struct remove_addrspace { using type = T; };
template <typename T> struct remove_addrspace<__private T> { using type = T; };
template <typename T> using remove_addrspace_t = typename remove_addrspace<T>::type;

}  // namespace emu::metal4

namespace emu::mpp::tensor_ops {

struct matmul2d_descriptor {
  enum class mode { multiply, multiply_accumulate };
  int flags;

  constexpr matmul2d_descriptor(int m, int n, int k, bool transpose_left, bool transpose_right, bool, mode how)
      : flags(m == 16 && n == 32 && k == 16 && how == mode::multiply_accumulate
                  ? transpose_left * kTransposeLeft + transpose_right * kTransposeRight
                  : -1) {}

  // Metal takes the descriptor itself as a template argument, which C++17 cannot.
  constexpr operator int() const { return flags; }
};

template <typename T, int Count>
struct cooperative_tensor {
  T elements[Count];
  EMU_INLINE __private T& operator[](int i) { return (*(__private T(*)[Count]) & elements)[i]; }
};

// Not instrumented or inlined, as copy_matrix is not.
template <typename T>
__attribute__((noinline, no_sanitize("thread"))) void multiply(
    const __private T* left, const __private T* right, __private float* sums, int flags, int line) {
  float operands[24];
  for (int i = 0; i < 24; ++i) operands[i] = float(i < 8 ? left[i] : right[i - 8]);
  emu_tensor_multiply(ulong(&operands[0]), ulong(sums), flags, line);
}

template <int Flags, typename Scope>
struct matmul2d {
  static_assert(Flags >= 0, "only a multiply_accumulate of 16 x 32 x 16 is known to work");
  static_assert(__is_same(Scope, metal4::execution_simdgroup), "operands in registers need execution_simdgroup");

  template <typename Left, typename Right, typename Sum>
  EMU_INLINE cooperative_tensor<Left, 8> get_left_input_cooperative_tensor() {
    static_assert(sizeof(Left) == 2 && __is_same(Left, Right) && __is_same(Sum, float),
                  "use half or bfloat operands and float sums; float operands would lose bits");
    cooperative_tensor<Left, 8> unwritten;
    return unwritten;
  }

  template <typename Left, typename Right, typename Sum>
  EMU_INLINE cooperative_tensor<Right, 16> get_right_input_cooperative_tensor() {
    cooperative_tensor<Right, 16> unwritten;
    return unwritten;
  }

  template <typename LeftTensor, typename RightTensor, typename Sum>
  EMU_INLINE cooperative_tensor<Sum, 16> get_destination_cooperative_tensor() {
    static_assert(__is_class(LeftTensor) && __is_class(RightTensor), "pass the operands' tensor types");
    static_assert(__is_same(LeftTensor, metal4::remove_addrspace_t<LeftTensor>) &&
                      __is_same(RightTensor, metal4::remove_addrspace_t<RightTensor>),
                  "macOS 27 wants these types wrapped in metal::remove_addrspace_t");
    cooperative_tensor<Sum, 16> unwritten;
    return unwritten;
  }

  template <typename T>
  EMU_INLINE void run(__private cooperative_tensor<T, 8>& left, __private cooperative_tensor<T, 16>& right,
                      __private cooperative_tensor<float, 16>& sums, EMU_LINE) {
    multiply<T>(left.elements, right.elements, sums.elements, Flags, line);
  }
};

}  // namespace emu::mpp::tensor_ops
