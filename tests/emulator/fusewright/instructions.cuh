// The instructions, as the PTX ISA describes them.
#pragma once

#include <fusewright/base.cuh>

namespace fw::ptx {

struct Format {
  int fraction_bits, bias;
  u32 sign, largest, overflow, nan;
};

template <class T>
constexpr Format kFormat = kSame<T, bf16>   ? Format{7, 127, 0x8000, 0x7F7F, 0x7F80, 0x7FFF}
                           : kSame<T, f16>  ? Format{10, 15, 0x8000, 0x7BFF, 0x7C00, 0x7FFF}
                           : kSame<T, e4m3> ? Format{3, 7, 0x80, 0x7E, 0x7E, 0x7F}
                                            : Format{2, 15, 0x80, 0x7B, 0x7B, 0x7F};

inline u32 encode(f32 x, Format f) {
  if (x != x) return f.nan;
  const double size = fmin(fabs(x), 0x1p200);
  const int exponent = greatest(size ? ilogb(size) : -999, 1 - f.bias);
  const u32 steps = u32(nearbyint(ldexp(size, f.fraction_bits - exponent)));
  const u32 code = ((exponent + f.bias - 1) << f.fraction_bits) + steps;
  return (code > f.largest ? f.overflow : code) | (signbit(x) ? f.sign : 0);
}

template <class T>
f32 widen(T x) {
  constexpr Format f = kFormat<T>;
  const u32 code = x.bits & (f.sign - 1), exponent = greatest(code >> f.fraction_bits, 1u);
  f32 size =
      ldexpf(code - ((exponent - 1) << f.fraction_bits), exponent - f.bias - f.fraction_bits);
  if (code > f.largest) size = code == f.largest + 1 && !kSame<T, e4m3> ? INFINITY : NAN;
  return x.bits & f.sign ? -size : size;
}

template <class T>
u32 round_pair(f32 low, f32 high) {
  return encode(low, kFormat<T>) | encode(high, kFormat<T>) << 8 * sizeof(T);
}

inline f32 exp2(f32 x) { return exp2f(x); }
inline f32 rcp(f32 x) { return 1 / x; }
inline f32 max_nan(f32 a, f32 b) { return a != a || b != b ? NAN : fmaxf(a, b); }
inline i32 max_by_min(i32 a, i32 b) { return greatest(a, b); }

inline f32 min_nan(f32 a, f32 b) { return a != a || b != b ? NAN : fminf(a, b); }
inline void follow_previous_kernel() {}
using emulator::synchronise;

}  // namespace fw::ptx
