// Hopper has no block-scaled MMA. This stand-in takes the same registers in the same lanes, so the
// twin runs everything around the instruction. It is for checking, and is slow.
#pragma once

#include <fusewright/atoms.cuh>
#include <fusewright/ops.cuh>

#if __CUDA_ARCH__ < 1200
namespace fw {

// The four E2M1 codes in the low half of `codes`, as E4M3.
FW_DEVICE u32 as_e4m3(u32 codes) {
  const u32 magnitudes = __byte_perm(0x3C383000, 0x4C484440, codes & 0x7777);
  return magnitudes | __byte_perm(0x8000, 0, codes >> 3 & 0x1111);
}

template <class S>
FW_DEVICE f32 scale_of_lane(u32 scales, int lane, int block) {
  const u32 byte = __shfl_sync(~0u, scales, lane) >> 8 * block & 0xFF;
  if constexpr (kSame<S, e4m3>) return ptx::widen(e4m3{u8(byte & 0x7F)});
  else return byte == 0xFF ? not_a_number() : from_bits<f32>(greatest(byte << 23, 1u << 22));
}

template <class A, class B, class S, int Block>
FW_DEVICE void scaled_mma(f32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 of_a, u32 of_b) {
  constexpr bool kFp4 = kSame<A, e2m1x2>;
  const int lane = threadIdx.x % kWarp, t = lane % 4;
#pragma unroll 1
  for (int block = 0; block < (kFp4 ? 64 : 32) / Block; ++block) {
    f32 sums[4] = {};
    if constexpr (kFp4) {
      // A register has 8 elements of K, so a block is in all lanes of a quad or in two.
      const bool late = block * Block >= 32, mine = Block == 32 || t / 2 == block % 2;
      const u32 upper = late ? a[2] : a[0], lower = late ? a[3] : a[1];
      const u32 b = mine ? (late ? b1 : b0) : 0;
      const u32 wide[] = {as_e4m3(upper), as_e4m3(lower), as_e4m3(upper >> 16),
                          as_e4m3(lower >> 16)};
      mma<e4m3, e4m3>(sums, wide, as_e4m3(b), as_e4m3(b >> 16));
    } else {
      mma<A, B>(sums, a, b0, b1);
    }
    FW_UNROLL
    for (int i = 0; i < 4; ++i) {
      const f32 of_row = scale_of_lane<S>(of_a, lane - t + i / 2, block);
      d[i] += sums[i] * (of_row * scale_of_lane<S>(of_b, 4 * (2 * t + i % 2), block));
    }
  }
}

}  // namespace fw
#endif
