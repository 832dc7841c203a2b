// Mathematical, integer and relational functions. Arguments must share one type, since Metal finds
// most mixtures ambiguous; a scalar may follow a vector.
namespace emu {

template <typename T>
constexpr constant bool is_real = __is_same(Element<T>, float) || __is_same(Element<T>, half);

template <typename T, typename... Others>
EMU_INLINE constexpr void require_alike() {
  static_assert(!__is_same(Element<T>, bfloat), "Metal has no such function for bfloat; compute in float");
  static_assert(((__is_same(T, Others) || (Traits<T>::width > 1 && Traits<Others>::width == 1)) && ...),
                "the call is ambiguous in Metal; give its arguments one type");
}

template <typename T, typename... Others>
EMU_INLINE constexpr void require_real() {
  require_alike<T, Others...>();
  static_assert(is_real<T>, "this function takes float or half");
}

}  // namespace emu

// Returns `expression` for each component i.
#define EMU_MAP(Result, expression)                                             \
  if constexpr (emu::Traits<Result>::width == 1) {                              \
    constexpr int i = 0;                                                        \
    return Result(expression);                                                  \
  } else {                                                                      \
    Result result;                                                              \
    for (int i = 0; i < emu::Traits<Result>::width; ++i)                        \
      result[i] = emu::Element<Result>(expression);                             \
    return result;                                                              \
  }
#define EMU_AT(value) emu::component(value, i)
#define EMU_FLOAT(value) float(EMU_AT(value))

#define EMU_UNARY(name, expression) \
  template <typename T> EMU_INLINE T name(T x) { emu::require_real<T>(); EMU_MAP(T, expression) }
#define EMU_LIBM(name) EMU_UNARY(name, __builtin_##name##f(EMU_FLOAT(x)))
#define EMU_LIBM2(name)                                             \
  template <typename T, typename U> EMU_INLINE T name(T x, U y) {   \
    emu::require_real<T, U>();                                      \
    EMU_MAP(T, __builtin_##name##f(EMU_FLOAT(x), EMU_FLOAT(y)))     \
  }
#define EMU_CLASSIFY(name)                                          \
  template <typename T> EMU_INLINE auto name(T x) {                 \
    emu::require_real<T>();                                         \
    using Result = conditional_t<emu::Traits<T>::width == 1, bool, bool_vec<emu::Traits<T>::width>>; \
    EMU_MAP(Result, __builtin_##name(EMU_FLOAT(x)))                 \
  }
#define EMU_BITS(name, expression)                                  \
  template <typename T> EMU_INLINE T name(T x) {                    \
    using Unsigned = __make_unsigned(emu::Element<T>);              \
    constexpr int bits = 8 * sizeof(Unsigned);                      \
    EMU_MAP(T, expression)                                          \
  }
#define EMU_EXTREME(name, comparison)                               \
  template <typename T, typename U> EMU_INLINE constexpr T name(T x, U y) { \
    emu::require_alike<T, U>();                                     \
    if constexpr (emu::is_real<T>) return f##name(x, y);            \
    else return T(y) comparison x ? T(y) : x;                       \
  }

namespace metal {

EMU_LIBM(exp) EMU_LIBM(exp2) EMU_LIBM(log) EMU_LIBM(log2) EMU_LIBM(log10) EMU_LIBM(sqrt)
EMU_LIBM(sin) EMU_LIBM(cos) EMU_LIBM(tan) EMU_LIBM(tanh) EMU_LIBM(fabs)
EMU_LIBM(floor) EMU_LIBM(ceil) EMU_LIBM(trunc) EMU_LIBM(rint) EMU_LIBM(round)
EMU_LIBM2(pow) EMU_LIBM2(fmod) EMU_LIBM2(fmin) EMU_LIBM2(fmax) EMU_LIBM2(copysign) EMU_LIBM2(atan2)
EMU_UNARY(rsqrt, 1.0f / __builtin_sqrtf(EMU_FLOAT(x)))
EMU_UNARY(sign, (EMU_AT(x) > 0) - (EMU_AT(x) < 0))
EMU_CLASSIFY(isnan) EMU_CLASSIFY(isinf) EMU_CLASSIFY(isfinite) EMU_CLASSIFY(signbit)
EMU_BITS(popcount, __builtin_popcountg(Unsigned(EMU_AT(x))))
EMU_BITS(ctz, __builtin_ctzg(Unsigned(EMU_AT(x)), bits))
EMU_BITS(clz, __builtin_clzg(Unsigned(EMU_AT(x)), bits))
EMU_BITS(reverse_bits, __builtin_bitreverse64(Unsigned(EMU_AT(x))) >> (64 - bits))
EMU_EXTREME(min, <)
EMU_EXTREME(max, >)

template <typename T, typename U, typename V>
EMU_INLINE T clamp(T x, U low, V high) { return min(max(x, low), high); }

template <typename T>
EMU_INLINE T abs(T x) {
  emu::require_alike<T>();
  if constexpr (emu::is_real<T>) return fabs(x);
  else return x < T(0) ? T(-x) : x;
}

template <typename T, typename U, typename V>
EMU_INLINE T fma(T x, U y, V z) {
  emu::require_real<T, U, V>();
  EMU_MAP(T, __builtin_fmaf(EMU_FLOAT(x), EMU_FLOAT(y), EMU_FLOAT(z)))
}

template <typename T, typename U>
EMU_INLINE T divide(T x, U y) { emu::require_real<T, U>(); return x / y; }

template <typename T, int N>
EMU_INLINE T dot(vec<T, N> x, vec<T, N> y) {
  emu::require_real<T>();
  T sum = 0;
  for (int i = 0; i < N; ++i) sum += x[i] * y[i];
  return sum;
}

EMU_INLINE uint mulhi(uint x, uint y) { return ulong(x) * y >> 32; }
EMU_INLINE uint rotate(uint x, uint by) { return __builtin_rotateleft32(x, by); }
EMU_INLINE uint extract_bits(uint x, uint offset, uint bits) { return ulong(x) >> offset & ((1ul << bits) - 1); }

template <typename T, typename Condition>
EMU_INLINE T select(T if_false, T if_true, Condition condition) {
  EMU_MAP(T, EMU_AT(condition) ? EMU_AT(if_true) : EMU_AT(if_false))
}

template <typename T>
EMU_INLINE bool any(T x) {
  for (int i = 0; i < emu::Traits<T>::width; ++i) if (EMU_AT(x)) return true;
  return false;
}

template <typename T>
EMU_INLINE bool all(T x) {
  for (int i = 0; i < emu::Traits<T>::width; ++i) if (!EMU_AT(x)) return false;
  return true;
}

#define EMU_ACCURACY(name)                                                                       \
  namespace name {                                                                               \
  using metal::exp, metal::exp2, metal::log, metal::log2, metal::log10, metal::sqrt, metal::rsqrt; \
  using metal::sin, metal::cos, metal::tan, metal::tanh, metal::atan2, metal::pow, metal::fma;   \
  using metal::fabs, metal::fmin, metal::fmax, metal::fmod, metal::divide;                       \
  using metal::floor, metal::ceil, metal::trunc, metal::rint, metal::round;                      \
  }
EMU_ACCURACY(precise)
EMU_ACCURACY(fast)

}  // namespace metal
