// The element types, and what every other header needs.
#pragma once

#include <cstdint>
#include <type_traits>

#ifndef __CUDACC__
#include <fusewright/host.cuh>
#endif

#define FW_DEVICE __device__ __forceinline__
#define FW_ANYWHERE __host__ __device__ __forceinline__
#define FW_UNROLL _Pragma("unroll")

namespace fw {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using f32 = float;

// These have no arithmetic, so nothing is rounded except by a `cast`.
struct bf16 {
  u16 bits;
};
struct f16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};
struct e8m0 {
  u8 bits;
};
struct e2m1x2 {
  u8 bits;
};

template <class A, class B>
constexpr bool kSame = std::is_same_v<A, B>;

constexpr int kWarp = 32;

template <class T>
FW_ANYWHERE constexpr T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FW_ANYWHERE constexpr T greatest(T a, T b) {
  return a < b ? b : a;
}

template <class T, class By>
FW_ANYWHERE constexpr T ceil_div(T size, By by) {
  return (size + T(by - 1)) / T(by);
}

}  // namespace fw
