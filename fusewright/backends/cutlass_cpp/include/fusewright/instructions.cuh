// Single instructions that C++ has no spelling for.
#pragma once

#include <fusewright/base.cuh>

namespace fw::ptx {

FW_DEVICE f32 exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FW_DEVICE f32 rcp(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

FW_DEVICE f32 max_nan(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// ptxas 13.0 miscompiles `max(min(a, b), 0) == b` of 32-bit integers. It does not see through this.
FW_DEVICE i32 max_by_min(i32 a, i32 b) {
  asm("{ .reg .b32 t; not.b32 t, %1; not.b32 %0, %0; min.s32 %0, %0, t; not.b32 %0, %0; }"
      : "+r"(a)
      : "r"(b));
  return a;
}

FW_DEVICE f32 min_nan(f32 a, f32 b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Two floats rounded to T, side by side.
template <class T>
FW_DEVICE u32 round_pair(f32 low, f32 high) {
  if constexpr (sizeof(T) == 2) {
    u32 pair;
    if constexpr (kSame<T, bf16>) {
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    }
    return pair;
  } else {
    u16 pair;
    if constexpr (kSame<T, e4m3>) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    }
    return pair;
  }
}

FW_DEVICE f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

FW_DEVICE f32 widen(e4m3 x) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(x.bits)));
  return widen(f16{u16(pair)});
}

// Only Blackwell has this conversion.
FW_DEVICE u32 round_to_e2m1(f32 low, f32 high) {
  u32 pair;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %2, %1; cvt.u32.u8 %0, pair; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}

// Kernels start before their predecessor ends, so this must come before any use of global memory.
FW_DEVICE void follow_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
}

FW_DEVICE void synchronise(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace fw::ptx
