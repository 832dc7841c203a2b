// Scalars, vectors, packed vectors and the conversions between them.
#define EMU_INLINE inline __attribute__((always_inline, nodebug))

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t, uintptr_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t, intptr_t;
typedef __bf16 bfloat;

namespace metal {

template <typename T, int N>
using vec = T __attribute__((ext_vector_type(N)));

template <bool Condition, typename T = void> struct enable_if {};
template <typename T> struct enable_if<true, T> { using type = T; };
template <bool Condition, typename T = void> using enable_if_t = typename enable_if<Condition, T>::type;
template <bool Condition, typename T, typename F> struct conditional { using type = T; };
template <typename T, typename F> struct conditional<false, T, F> { using type = F; };
template <bool Condition, typename T, typename F>
using conditional_t = typename conditional<Condition, T, F>::type;
template <typename T, typename U> struct is_same { enum : bool { value = __is_same(T, U) }; };
template <typename T, typename U> constexpr constant bool is_same_v = __is_same(T, U);
template <typename T> constexpr constant bool is_integral_v = __is_integral(T);
template <typename T> constexpr constant bool is_floating_point_v = __is_floating_point(T);
template <typename T> constexpr constant bool is_signed_v = __is_signed(T);

}  // namespace metal

namespace emu {

template <typename T>
struct Traits {
  using Element = T;
  enum { width = 1 };
};

template <typename T, int N>
struct Traits<metal::vec<T, N>> {
  using Element = T;
  enum { width = N };
};

template <typename T> using Element = typename Traits<T>::Element;

template <typename T, int N> struct Components;
template <typename T> struct Components<T, 2> { T x, y; };
template <typename T> struct Components<T, 3> { T x, y, z; };
template <typename T> struct Components<T, 4> { T x, y, z, w; };

template <typename T, int N>
EMU_INLINE metal::vec<T, N> load_unaligned(ulong address) {
  metal::vec<T, N> result = {};
  __builtin_memcpy(&result, (const __private char*)address, N * sizeof(T));
  return result;
}

}  // namespace emu

namespace metal {

template <typename T, int N>
struct packed_vec : emu::Components<T, N> {
  packed_vec() = default;
  EMU_INLINE packed_vec(vec<T, N> value) { __builtin_memcpy((__private char*)ulong(this), &value, N * sizeof(T)); }
  EMU_INLINE packed_vec(const constant packed_vec& other) : packed_vec(emu::load_unaligned<T, N>(ulong(&other))) {}
  EMU_INLINE operator vec<T, N>() const { return emu::load_unaligned<T, N>(ulong(this)); }
  EMU_INLINE operator vec<T, N>() const constant { return emu::load_unaligned<T, N>(ulong(this)); }
  EMU_INLINE T& operator[](int i) { return (&this->x)[i]; }
  EMU_INLINE T operator[](int i) const { return (&this->x)[i]; }
  EMU_INLINE T operator[](int i) const constant { return (&this->x)[i]; }
};

// Comparing vectors gives integers of -1 here, so a boolN is a class that converts from them.
template <int N>
struct bool_vec : emu::Components<bool, N> {
  bool_vec() = default;
  template <typename T>
  EMU_INLINE bool_vec(vec<T, N> mask) { for (int i = 0; i < N; ++i) (*this)[i] = mask[i]; }
  template <typename... Rest>
  EMU_INLINE bool_vec(bool x, bool y, Rest... rest) : emu::Components<bool, N>{x, y, bool(rest)...} {}
  EMU_INLINE bool& operator[](int i) { return (&this->x)[i]; }
};

}  // namespace metal

namespace emu {

template <typename T, int N>
struct Traits<metal::packed_vec<T, N>> : Traits<metal::vec<T, N>> {};

template <int N>
struct Traits<metal::bool_vec<N>> {
  using Element = bool;
  enum { width = N };
};

template <typename T>
EMU_INLINE Element<T> component(T value, int i) {
  if constexpr (Traits<T>::width == 1) return value;
  else return value[i];
}

template <typename V, typename Part>
EMU_INLINE void append(__private V& result, int& filled, Part part) {
  if constexpr (Traits<Part>::width == 1) result[filled++] = Element<V>(part);
  else for (int i = 0; i < Traits<Part>::width; ++i) result[filled++] = Element<V>(part[i]);
}

// Stands for a vector's constructor, which OpenCL lacks.
template <typename V, typename... Parts>
EMU_INLINE V build(Parts... parts) {
  using T = Element<V>;
  constexpr int width = Traits<V>::width, given = (0 + ... + int(Traits<Parts>::width));
  using Plain = metal::vec<T, width>;
  static_assert(given <= 1 || given == width, "wrong number of components for this vector");
  if constexpr (given <= 1) {
    return (Plain)(T(parts...));
  } else if constexpr (sizeof...(Parts) == width) {
    return Plain{T(parts)...};
  } else if constexpr (sizeof...(Parts) == 1 && !(__is_same(Element<Parts>, bool) && ...)) {
    const metal::vec<Element<Parts...[0]>, width> source = parts...[0];
    return __builtin_convertvector(source, Plain);
  } else {
    Plain result;
    int filled = 0;
    (append<Plain>(result, filled, parts), ...);
    return result;
  }
}

template <typename To, typename From>
EMU_INLINE To bits_as(From value) { return __builtin_bit_cast(To, value); }

}  // namespace emu

template <typename To, typename From>
EMU_INLINE To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs two types of one size");
  return __builtin_bit_cast(To, value);
}

#define EMU_VECTORS(T)                       \
  typedef metal::vec<T, 2> T##2;             \
  typedef metal::vec<T, 3> T##3;             \
  typedef metal::vec<T, 4> T##4;             \
  typedef metal::packed_vec<T, 2> packed_##T##2; \
  typedef metal::packed_vec<T, 3> packed_##T##3; \
  typedef metal::packed_vec<T, 4> packed_##T##4;

EMU_VECTORS(char) EMU_VECTORS(uchar) EMU_VECTORS(short) EMU_VECTORS(ushort)
EMU_VECTORS(int) EMU_VECTORS(uint) EMU_VECTORS(long) EMU_VECTORS(ulong)
EMU_VECTORS(half) EMU_VECTORS(bfloat) EMU_VECTORS(float)
typedef metal::bool_vec<2> bool2;
typedef metal::bool_vec<3> bool3;
typedef metal::bool_vec<4> bool4;

#define INFINITY __builtin_inff()
#define HUGE_VALF __builtin_inff()
#define NAN __builtin_nanf("")
#define MAXFLOAT __FLT_MAX__
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define HALF_MAX 65504.0h
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807l
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615ul
#define M_PI_F 3.14159265358979323846f
#define M_LN2_F 0.693147180559945309417f
#define M_LOG2E_F 1.44269504088896340736f
#define M_SQRT2_F 1.41421356237309504880f
#define M_SQRT1_2_F 0.707106781186547524401f
#define M_2_SQRTPI_F 1.12837916709551257390f

namespace metal {

template <typename T> struct numeric_limits;

#define EMU_LIMITS(T, smallest, largest, most_negative, ...)  \
  template <> struct numeric_limits<T> {                      \
    static constexpr T min() { return smallest; }             \
    static constexpr T max() { return largest; }              \
    static constexpr T lowest() { return most_negative; }     \
    __VA_ARGS__                                               \
  };
#define EMU_FLOAT_LIMITS(T, smallest, largest, step)          \
  EMU_LIMITS(T, T(smallest), T(largest), T(-largest),         \
    static constexpr T epsilon() { return T(step); }          \
    static constexpr T infinity() { return T(INFINITY); }     \
    static constexpr T quiet_NaN() { return T(NAN); })

EMU_LIMITS(int, INT_MIN, INT_MAX, INT_MIN)
EMU_LIMITS(uint, 0, UINT_MAX, 0)
EMU_LIMITS(long, LONG_MIN, LONG_MAX, LONG_MIN)
EMU_LIMITS(ulong, 0, ULONG_MAX, 0)
EMU_FLOAT_LIMITS(float, FLT_MIN, FLT_MAX, FLT_EPSILON)
EMU_FLOAT_LIMITS(half, 0x1p-14f, 65504.0f, 0x1p-10f)
EMU_FLOAT_LIMITS(bfloat, FLT_MIN, 0x1.fep127f, 0x1p-7f)

}  // namespace metal
