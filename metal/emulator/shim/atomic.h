// Atomics: 32 bits wide, relaxed, and with a weak compare-and-exchange only.
namespace metal {

enum memory_order { memory_order_relaxed };

template <typename T>
struct atomic {
  static_assert(__is_same(T, int) || __is_same(T, uint) || __is_same(T, float),
                "Metal has these atomic operations for int, uint and float only");
  typedef T value_type;
  atomic() = default;
  atomic(const atomic&) = delete;
  atomic& operator=(const atomic&) = delete;

 private:
  T value_;
};

// OpenCL has built-in types of these names.
#define atomic_int atomic_int_
#define atomic_uint atomic_uint_
#define atomic_float atomic_float_
typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
typedef atomic<float> atomic_float;

#define EMU_VALUE typename atomic<T>::value_type
#define EMU_FETCH(space, name, op, operand, allowed)                                                \
  template <typename T>                                                                             \
  EMU_INLINE T atomic_##name##_explicit(volatile space atomic<T>* at, EMU_VALUE value, memory_order, EMU_LINE) { \
    static_assert(allowed, "Metal has this atomic operation for integers only");                    \
    return emu::narrow<T>(emu_atomic(emu::op, emu::number_of<T>, ulong(at), emu::widen<T>(operand), line)); \
  }

#define EMU_ATOMICS(space, floats_add)                                                              \
  EMU_FETCH(space, exchange, kExchange, value, true)                                                \
  EMU_FETCH(space, fetch_add, kSum, value, floats_add || __is_integral(T))                          \
  EMU_FETCH(space, fetch_sub, kSum, -value, floats_add || __is_integral(T))                         \
  EMU_FETCH(space, fetch_min, kMin, value, __is_integral(T))                                        \
  EMU_FETCH(space, fetch_max, kMax, value, __is_integral(T))                                        \
  EMU_FETCH(space, fetch_and, kAnd, value, __is_integral(T))                                        \
  EMU_FETCH(space, fetch_or, kOr, value, __is_integral(T))                                          \
  EMU_FETCH(space, fetch_xor, kXor, value, __is_integral(T))                                        \
  template <typename T>                                                                             \
  EMU_INLINE T atomic_load_explicit(const volatile space atomic<T>* at, memory_order, EMU_LINE) {   \
    return emu::narrow<T>(emu_atomic(emu::kLoad, emu::number_of<T>, ulong(at), 0, line));           \
  }                                                                                                 \
  template <typename T>                                                                             \
  EMU_INLINE void atomic_store_explicit(volatile space atomic<T>* at, EMU_VALUE value, memory_order, EMU_LINE) { \
    emu_atomic_store(ulong(at), emu::widen(value), line);                                           \
  }                                                                                                 \
  template <typename T>                                                                             \
  EMU_INLINE bool atomic_compare_exchange_weak_explicit(volatile space atomic<T>* at,               \
      __private EMU_VALUE* expected, EMU_VALUE desired, memory_order, memory_order, EMU_LINE) {     \
    const ulong result = emu_atomic_compare_exchange(ulong(at), emu::widen<T>(*expected), emu::widen(desired), line); \
    *expected = emu::narrow<T>(uint(result));                                                       \
    return result >> 32;                                                                            \
  }

EMU_ATOMICS(__global, true)
EMU_ATOMICS(__local, false)

}  // namespace metal
