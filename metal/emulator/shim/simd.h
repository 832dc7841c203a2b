// Barriers, SIMD-group collectives and matrices. The line of the call identifies its site.
#define EMU_LINE int line = __builtin_LINE()

namespace emu {

template <typename T>
constexpr constant Number number_of = __is_floating_point(T) ? kFloat : __is_signed(T) ? kInt : kUint;

template <typename T>
EMU_INLINE uint widen(T value) {
  if constexpr (__is_floating_point(T)) return bits_as<uint>(float(value));
  else return uint(value);
}

template <typename T>
EMU_INLINE T narrow(uint bits) {
  if constexpr (__is_floating_point(T)) return T(bits_as<float>(bits));
  else return T(bits);
}

template <typename T>
EMU_INLINE T collective(Op op, T value, uint lane, int line) {
  using E = Element<T>;
  static_assert(sizeof(E) <= 4 && !__is_same(E, bool) && !__is_same(E, bfloat),
                "SIMD-group functions do not take bool, bfloat or 64-bit integers");
  EMU_MAP(T, narrow<E>(emu_collective(op, number_of<E>, widen(EMU_AT(value)), lane, line)))
}

template <typename T> using Bits = metal::conditional_t<sizeof(T) == 2, ushort, uint>;

}  // namespace emu

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };

EMU_INLINE constexpr mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }
EMU_INLINE void threadgroup_barrier(mem_flags flags, EMU_LINE) { emu_barrier(emu::kThreadgroupBarrier, uint(flags), line); }
EMU_INLINE void simdgroup_barrier(mem_flags flags, EMU_LINE) { emu_barrier(emu::kSimdBarrier, uint(flags), line); }

#define EMU_REDUCTION(name, op) \
  template <typename T> EMU_INLINE T name(T value, EMU_LINE) { return emu::collective(emu::op, value, 0, line); }
#define EMU_SHUFFLE(name, source)                                      \
  template <typename T> EMU_INLINE T name(T value, ushort n, EMU_LINE) { \
    const uint lane = emu_lane();                                      \
    return emu::collective(emu::kShuffle, value, source, line);        \
  }

EMU_REDUCTION(simd_sum, kSum)
EMU_REDUCTION(simd_product, kProduct)
EMU_REDUCTION(simd_min, kMin)
EMU_REDUCTION(simd_max, kMax)
EMU_REDUCTION(simd_and, kAnd)
EMU_REDUCTION(simd_or, kOr)
EMU_REDUCTION(simd_xor, kXor)
EMU_REDUCTION(simd_prefix_inclusive_sum, kPrefixInclusiveSum)
EMU_REDUCTION(simd_prefix_exclusive_sum, kPrefixExclusiveSum)
EMU_REDUCTION(simd_broadcast_first, kBroadcastFirst)
EMU_SHUFFLE(simd_shuffle, n)
EMU_SHUFFLE(simd_broadcast, n)
EMU_SHUFFLE(simd_shuffle_xor, lane ^ n)
EMU_SHUFFLE(simd_shuffle_up, lane >= n ? lane - n : lane)
EMU_SHUFFLE(simd_shuffle_down, lane + n < 32 ? lane + n : lane)

struct simd_vote {
  typedef ulong vote_t;
  EMU_INLINE explicit constexpr simd_vote(vote_t bits = 0) : bits_(bits) {}
  EMU_INLINE explicit constexpr operator vote_t() const { return bits_; }
  EMU_INLINE bool all() const { return uint(bits_) == ~0u; }
  EMU_INLINE bool any() const { return bits_; }

 private:
  vote_t bits_;
};

EMU_INLINE simd_vote simd_ballot(bool vote, EMU_LINE) { return simd_vote(emu_collective(emu::kBallot, emu::kUint, vote, 0, line)); }
EMU_INLINE simd_vote simd_active_threads_mask(EMU_LINE) { return simd_ballot(true, line); }
EMU_INLINE bool simd_any(bool vote, EMU_LINE) { return simd_ballot(vote, line).any(); }
EMU_INLINE bool simd_all(bool vote, EMU_LINE) { return !simd_any(!vote, line); }
EMU_INLINE bool simd_is_first(EMU_LINE) { return simd_broadcast_first(emu_lane(), line) == emu_lane(); }

template <typename T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
  static_assert(Columns == 8 && Rows == 8 && __is_floating_point(T), "a simdgroup_matrix is 8 x 8 floating point");
  typedef T Pair[2];

  simdgroup_matrix() = default;

  // As in Metal, this makes a diagonal matrix.
  EMU_INLINE explicit simdgroup_matrix(T value) {
    const uint lane = emu_lane(), row = emu::matrix_row(lane), column = emu::matrix_column(lane);
    pair_[0] = row == column ? value : T(0);
    pair_[1] = row == column + 1 ? value : T(0);
  }

  EMU_INLINE __private Pair& thread_elements() { return *(__private Pair*)&pair_; }
  EMU_INLINE const __private Pair& thread_elements() const { return *(const __private Pair*)&pair_; }

  alignas(2 * sizeof(T)) Pair pair_;
};

typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
typedef simdgroup_matrix<half, 8, 8> simdgroup_half8x8;
typedef simdgroup_matrix<bfloat, 8, 8> simdgroup_bfloat8x8;

template <typename T, int Columns, int Rows = Columns, typename U>
EMU_INLINE simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(U value) {
  simdgroup_matrix<T, Columns, Rows> result;
  result.pair_[0] = result.pair_[1] = T(value);
  return result;
}

}  // namespace metal

namespace emu {

template <typename T> using Matrix8x8 = metal::simdgroup_matrix<T, 8, 8>;

// Not instrumented or inlined: a GEMM has hundreds of these calls, and each would be compiled anew.
template <typename T>
__attribute__((noinline, no_sanitize("thread"))) ulong copy_matrix(
    Op op, ulong address, ulong stride, ulong column, ulong row, bool transpose, ulong pair, int line) {
  const Tile tile = {address + (row * stride + column) * sizeof(T), stride * sizeof(T), sizeof(T), transpose};
  return emu_matrix_copy(op, &tile, pair, line);
}

template <typename T>
EMU_INLINE ulong as_floats(const Matrix8x8<T>& m) { return widen(m.pair_[0]) | ulong(widen(m.pair_[1])) << 32; }

}  // namespace emu

namespace metal {

#define EMU_MATRIX_COPIES(space)                                                                    \
  template <typename T>                                                                             \
  EMU_INLINE void simdgroup_load(emu::Matrix8x8<T>& m, const space T* from, ulong stride = 8,       \
                                 ulong2 origin = 0, bool transpose = false, EMU_LINE) {             \
    const ulong pair = emu::copy_matrix<T>(emu::kMatrixLoad, ulong(from), stride, origin.x, origin.y, transpose, 0, line); \
    m.pair_[0] = emu::bits_as<T>(emu::Bits<T>(pair));                                               \
    m.pair_[1] = emu::bits_as<T>(emu::Bits<T>(pair >> 32));                                         \
  }                                                                                                 \
  template <typename T>                                                                             \
  EMU_INLINE void simdgroup_store(const emu::Matrix8x8<T>& m, space T* to, ulong stride = 8,        \
                                  ulong2 origin = 0, bool transpose = false, EMU_LINE) {            \
    const ulong pair = emu::bits_as<emu::Bits<T>>(m.pair_[0]) | ulong(emu::bits_as<emu::Bits<T>>(m.pair_[1])) << 32; \
    emu::copy_matrix<T>(emu::kMatrixStore, ulong(to), stride, origin.x, origin.y, transpose, pair, line); \
  }

EMU_MATRIX_COPIES(__global)
EMU_MATRIX_COPIES(__local)

// Metal's specification takes every operand by a reference that is not const.
template <typename D, typename A, typename B, typename C>
EMU_INLINE void simdgroup_multiply_accumulate(emu::Matrix8x8<D>& d, emu::Matrix8x8<A>& a,
                                              emu::Matrix8x8<B>& b, emu::Matrix8x8<C>& c, EMU_LINE) {
  const ulong pair = emu_matrix_multiply(emu::as_floats(a), emu::as_floats(b), emu::as_floats(c), line);
  d.pair_[0] = emu::narrow<D>(uint(pair));
  d.pair_[1] = emu::narrow<D>(uint(pair >> 32));
}

template <typename D, typename A, typename B>
EMU_INLINE void simdgroup_multiply(emu::Matrix8x8<D>& d, emu::Matrix8x8<A>& a, emu::Matrix8x8<B>& b, EMU_LINE) {
  simdgroup_float8x8 zeros = make_filled_simdgroup_matrix<float, 8>(0);
  simdgroup_multiply_accumulate(d, a, b, zeros, line);
}

}  // namespace metal
