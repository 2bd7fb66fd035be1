// The pointwise primitives and the kinds of reduction. Each takes scalars or `Values`.
#pragma once

#include <fusewright/values.cuh>

namespace fw {

template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T>
FW_DEVICE Bits<T> to_bits(T x) {
  if constexpr (std::is_class_v<T>) return x.bits;
  else if constexpr (kSame<T, f32>) return __float_as_uint(x);
  else if constexpr (kSame<T, bool>) return x;
  else return std::make_unsigned_t<T>(x);
}

// Makes a value from the lowest of `bits`.
template <class T>
FW_DEVICE T from_bits(Bits<T> bits) {
  if constexpr (std::is_class_v<T>) return T{decltype(T::bits)(bits)};
  else if constexpr (kSame<T, f32>) return __uint_as_float(bits);
  else if constexpr (kSame<T, bool>) return u8(bits) != 0;
  else return T(bits);
}

namespace scalar {

template <class T>
FW_DEVICE auto widened(T x) {
  if constexpr (kSame<T, bf16>) return from_bits<f32>(u32(x.bits) << 16);
  else if constexpr (kSame<T, e5m2>) return ptx::widen(f16{u16(x.bits << 8)});
  else if constexpr (std::is_class_v<T>) return ptx::widen(x);
  else return +x;
}

// Casts from a wide type. A float is rounded to a saturating integer type, and truncated to others.
template <class To, class From>
FW_DEVICE To converted(From x) {
  if constexpr (kSame<To, bool>) {
    return x != 0;
  } else if constexpr (std::is_class_v<To>) {
    return from_bits<To>(ptx::round_pair<To>(f32(x), 0));
  } else if constexpr (sizeof(To) < 4) {
    constexpr i32 kCount = 1 << 8 * sizeof(To), kLowest = std::is_signed_v<To> ? -kCount / 2 : 0;
    if constexpr (kSame<From, f32>) return converted<To>(__float2int_rn(x));
    else return To(least<From>(greatest<From>(x, kLowest), kLowest + kCount - 1));
  } else if constexpr (kSame<From, f32> && kSame<To, i32>) {
    return __float2int_rz(x);
  } else if constexpr (kSame<From, f32> && kSame<To, i64>) {
    return x == x ? __float2ll_rz(x) : 0;
  } else {
    return To(x);
  }
}

// Shifts in two steps: LLVM turns a select of 0 into a shift that ignores the count's high word.
template <class T>
FW_DEVICE T shl(T a, T b) {
  const auto count = least<Bits<T>>(b, 8 * sizeof(T));
  return T(Bits<T>(a) << count / 2 << (count - count / 2));
}

template <class T>
FW_DEVICE T maximum(T a, T b) {
  if constexpr (kSame<T, f32>) return ptx::max_nan(a, b);
  else if constexpr (kSame<T, i32>) return ptx::max_by_min(a, b);
  else return greatest(a, b);
}

template <class T>
FW_DEVICE T minimum(T a, T b) {
  if constexpr (kSame<T, f32>) return ptx::min_nan(a, b);
  else return least(a, b);
}

template <class T>
FW_DEVICE T absolute(T a) {
  if constexpr (kSame<T, f32>) return fabsf(a);
  else return a < 0 ? T(-Bits<T>(a)) : a;
}

template <class T>
FW_DEVICE T invert(T a) {
  if constexpr (kSame<T, bool>) return !a;
  else return ~a;
}

template <class T>
FW_DEVICE T floordiv(T a, T b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}

template <class T>
FW_DEVICE T mod(T a, T b) {
  const T rest = b == 0 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

// Counts the midpoints below the magnitude. A tie goes to the even code.
FW_DEVICE u32 e2m1_code(f32 x) {
  const f32 size = fabsf(x);
  const u32 code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                   (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
  return code | to_bits(x) >> 31 << 3;
}

// FP4 has no NaN: the block's scale carries it, and the element is 0.
FW_DEVICE e2m1x2 pack_e2m1(f32 low, f32 high) {
  low = low == low ? low : 0;
  high = high == high ? high : 0;
#if __CUDA_ARCH__ >= 1000
  return {u8(ptx::round_to_e2m1(low, high))};
#else
  return {u8(e2m1_code(low) | e2m1_code(high) << 4)};
#endif
}

}  // namespace scalar

namespace ops {

#define FW_UNARY(name, ...)                         \
  template <class X>                                \
  FW_DEVICE auto name(const X& x) {                 \
    using T = ElementOf<X>;                         \
    return map([](T a) { return __VA_ARGS__; }, x); \
  }
#define FW_BINARY(name, ...)                                \
  template <class X, class Y>                               \
  FW_DEVICE auto name(const X& x, const Y& y) {             \
    using T = ElementOf<X>;                                 \
    return map([](T a, T b) { return __VA_ARGS__; }, x, y); \
  }

FW_UNARY(exp, ptx::exp2(a * 1.4426950408889634f))
FW_UNARY(exp2, ptx::exp2(a))
FW_UNARY(log, logf(a))
FW_UNARY(sqrt, __fsqrt_rn(a))
FW_UNARY(rsqrt, rsqrtf(a))
FW_UNARY(rcp, ptx::rcp(a))
FW_UNARY(tanh, tanhf(a))
FW_UNARY(erf, erff(a))
FW_UNARY(sin, sinf(a))
FW_UNARY(cos, cosf(a))
FW_UNARY(log1p, log1pf(a))
FW_UNARY(expm1, expm1f(a))
FW_UNARY(floor, floorf(a))
FW_UNARY(ceil, ceilf(a))
FW_UNARY(roundeven, rintf(a))
FW_UNARY(absolute, scalar::absolute(a))
FW_UNARY(invert, scalar::invert(a))
FW_BINARY(maximum, scalar::maximum(a, b))
FW_BINARY(minimum, scalar::minimum(a, b))
FW_BINARY(div, __fdiv_rn(a, b))
FW_BINARY(power, powf(a, b))
FW_BINARY(floordiv, scalar::floordiv(a, b))
FW_BINARY(mod, scalar::mod(a, b))
FW_BINARY(shl, scalar::shl(a, b))
FW_BINARY(shr, T(a >> least<Bits<T>>(b, 8 * sizeof(T) - 1)))
FW_BINARY(differ, a != b)
FW_BINARY(pack_e2m1, scalar::pack_e2m1(a, b))

// C++'s own operators would leave an integer's overflow undefined, and turn a bool into an int.
FW_UNARY(neg, T(-Bits<T>(a)))
FW_BINARY(add, T(Bits<T>(a) + Bits<T>(b)))
FW_BINARY(sub, T(Bits<T>(a) - Bits<T>(b)))
FW_BINARY(mul, T(Bits<T>(a) * Bits<T>(b)))
FW_BINARY(both, a ? b : false)
FW_BINARY(either, a ? true : b)

#undef FW_UNARY
#undef FW_BINARY

template <class C, class X, class Y>
FW_DEVICE auto select(const C& condition, const X& x, const Y& y) {
  using T = ElementOf<X>;
  return map([](bool c, T a, T b) { return c ? a : b; }, condition, x, y);
}

template <class To, class X>
FW_DEVICE auto cast(const X& x) {
  using From = ElementOf<X>;
  constexpr int kCount = kLength<X>;
  if constexpr (std::is_class_v<To> && kSame<From, f32> && kCount > 0 && kCount % 2 == 0) {
    Values<To, kCount> rounded;
    FW_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const u32 pair = ptx::round_pair<To>(x.each[i], x.each[i + 1]);
      rounded.each[i] = from_bits<To>(pair);
      rounded.each[i + 1] = from_bits<To>(pair >> 8 * sizeof(To));
    }
    return rounded;
  } else {
    return map([](From a) { return scalar::converted<To>(scalar::widened(a)); }, x);
  }
}

template <class To, class X>
FW_DEVICE auto bitcast(const X& x) {
  return map([](ElementOf<X> a) { return from_bits<To>(to_bits(a)); }, x);
}

}  // namespace ops

FW_DEVICE f32 infinity() { return from_bits<f32>(0x7F800000); }

FW_DEVICE f32 not_a_number() { return from_bits<f32>(0x7FC00000); }

struct Sum {
  template <class T>
  static FW_DEVICE T identity() {
    return 0;
  }

  template <class T>
  static FW_DEVICE T of(T a, T b) {
    return a + b;
  }
};

struct Min {
  template <class T>
  static FW_DEVICE T identity() {
    if constexpr (kSame<T, f32>) return infinity();
    else return T(~Bits<T>(0) >> 1);
  }

  template <class T>
  static FW_DEVICE T of(T a, T b) {
    return scalar::minimum(a, b);
  }
};

struct Max {
  template <class T>
  static FW_DEVICE T identity() {
    return -Min::identity<T>() - 1;
  }

  template <class T>
  static FW_DEVICE T of(T a, T b) {
    return scalar::maximum(a, b);
  }
};

// Reduces term(0) to term(Count - 1).
template <class Kind, int Count, class F>
FW_DEVICE auto reduce_terms(F term) {
  auto total = term(0);
  FW_UNROLL
  for (int i = 1; i < Count; ++i) total = Kind::of(total, term(i));
  return total;
}

// The same for a count that is only known at run time. The terms may be `Values`.
template <class Kind, class F>
FW_DEVICE auto reduce_terms(i64 count, F term) {
  using T = ElementOf<decltype(term(0))>;
  auto total = map([](T) { return Kind::template identity<T>(); }, decltype(term(0)){});
#pragma unroll 8
  for (i64 at = 0; at < count; ++at) {
    total = map([](T a, T b) { return Kind::of(a, b); }, total, term(at));
  }
  return total;
}

// Reduces over the lanes whose numbers differ only in the bits from `First` up to `Last`.
template <class Kind, int First, int Last, class T>
FW_DEVICE T reduce_lanes(T value) {
  FW_UNROLL
  for (int bit = First; bit < Last; bit *= 2) {
    value = Kind::of(value, T(__shfl_xor_sync(~0u, value, bit)));
  }
  return value;
}

}  // namespace fw
