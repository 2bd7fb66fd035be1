// A warp's share of one stage: `ldmatrix` into registers, and MMAs from there.
#pragma once

#include <fusewright/tiling.cuh>
#include <fusewright/twin.cuh>

namespace fw {

// The number of MMAs along K in one stage.
constexpr int kMmasK = kLineBytes / 32;

// Loads 16 lines by 32 bytes of K, as four matrices. For A the second has the next 8 lines, and for
// B the next 16 bytes. The swizzle XORs each 16 bytes' number with the low bits of its line's.
template <bool KMajor, bool IsA>
FW_DEVICE void load_fragment(u32 (&fragment)[4], const u8* operand, int first, int mma_k,
                             int lane) {
  const int row = lane & 7, second = lane >> 3 & 1, late = lane >> 4;
  const int line = first + 8 * (IsA ? second : late), half = 2 * mma_k + (IsA ? late : second);
  if constexpr (KMajor) {
    load_matrices<false>(fragment, operand + (line + row) * kLineBytes + (half ^ row) * 16);
  } else {
    const int box = line & ~63, chunk = line >> 3 & 7;
    load_matrices<true>(fragment,
                        operand + (box + 8 * half + row) * kLineBytes + (chunk ^ row) * 16);
  }
}

template <class Body>
class Mainloop {
  using T = Tiling<Body>;
  using A = typename Body::ElementA;
  using B = typename Body::ElementB;
  static constexpr int kMmasM = T::kWarpM / 16, kWords = T::kScaleWords;

  const typename Shared<Body>::Stage& stage;
  const u32 (*const scales)[kWords];
  const int lane, first_row, first_col;
  u32 a[kMmasM][kMmasK][4];

  // The sums of 16 columns from `line` on are `sums(mma_m, 0)` and `sums(mma_m, 1)`.
  template <class F>
  FW_DEVICE void multiply(int line, F sums) const {
    FW_UNROLL
    for (int mma_k = 0; mma_k < kMmasK; ++mma_k) {
      u32 b[4];
      load_fragment<Body::kKMajorB, false>(b, stage.b, line, mma_k, lane);
      FW_UNROLL
      for (int i = 0; i < 2 * kMmasM; ++i) {
        const int mma_m = i / 2, half = i % 2;
        auto& d = sums(mma_m, half);
        if constexpr (Body::kScalesInMma) {
          const int word = mma_k * kWords / 4, shift = mma_k * kWords % 4 * 8;
          const u32 of_a = scales[first_row + 16 * mma_m + lane / 4 + lane % 2 * 8][word];
          const u32 of_b = scales[T::kScaleLinesA + line + 8 * half + lane / 4][word];
          scaled_mma<A, B, typename Body::Scale, Body::kScaleBlock>(
              d, a[mma_m][mma_k], b[2 * half], b[2 * half + 1], of_a >> shift, of_b >> shift);
        } else {
          mma<A, B>(d, a[mma_m][mma_k], b[2 * half], b[2 * half + 1]);
        }
      }
    }
  }

  FW_DEVICE f32 scale(int row, int line, int within) const {
    f32 product = 1;
    if constexpr (Body::kScalesA) product = from_bits<f32>(scales[row][0]);
    if constexpr (Body::kScaleGrainB != 0) {
      const int at = Body::kScaleGrainB == 1 ? line + within : u32(line) / Body::kScaleGrainB;
      product *= from_bits<f32>(scales[T::kScaleLinesA + at][0]);
    }
    return product;
  }

 public:
  FW_DEVICE Mainloop(const Shared<Body>& shared, int number, Place place)
      : stage(shared.stages[number]),
        scales(shared.scales[number]),
        lane(place.lane),
        first_row(place.down * T::kWarpM),
        first_col(place.across * T::kWarpN) {
    FW_UNROLL
    for (int i = 0; i < kMmasK * kMmasM; ++i) {
      const int mma_k = i / kMmasM, mma_m = i % kMmasM;
      load_fragment<Body::kKMajorA, true>(a[mma_m][mma_k], stage.a, first_row + 16 * mma_m, mma_k,
                                          lane);
    }
  }

  // Promoted sums start from zero every stage, and are scaled and added on the fp32 units.
  FW_DEVICE void add_to(typename T::Sums& sums) const {
    FW_UNROLL
    for (int piece = 0; piece < T::kParts * T::kWarpN / 16; ++piece) {
      const int part = piece / (T::kWarpN / 16), group = piece % (T::kWarpN / 16) * 2;
      const int line = part * T::kPartN + first_col + 8 * group;
      if constexpr (!Body::kPromotes) {
        multiply(line,
                 [&](int mma_m, int half) -> auto& { return sums[mma_m][part][group + half]; });
      } else {
        std::conditional_t<kSame<A, i8>, i32, f32> fresh[kMmasM][2][4] = {};
        multiply(line, [&](int mma_m, int half) -> auto& { return fresh[mma_m][half]; });
        FW_UNROLL
        for (int n = 0; n < 8 * kMmasM; ++n) {
          const int mma_m = n / 8, half = n / 4 % 2, i = n % 4;
          const f32 factor = scale(first_row + 16 * mma_m + lane / 4 + i / 2 * 8, line,
                                   8 * half + lane % 4 * 2 + i % 2);
          sums[mma_m][part][group + half][i] += f32(fresh[mma_m][half][i]) * factor;
        }
      }
    }
  }
};

}  // namespace fw
