// How a GEMM's tile is divided among warps, and what a CTA keeps in shared memory.
#pragma once

#include <fusewright/atoms.cuh>

namespace fw {

constexpr int kWarpgroup = 128, kConsumerThreads = 2 * kWarpgroup;

// The producer's threads that load scales and run prologues, beside the warp that issues TMA.
constexpr int kCopyThreads = 3 * kWarp;

// A consumer thread's lane, its thread group, and its warp's place in the tile.
struct Place {
  int lane, group, down, across;
};

template <class Body>
struct Tiling {
  static constexpr int kM = Body::kTileM, kN = Body::kTileN, kParts = Body::kParts;
  static constexpr int kPartN = kN / kParts;
  static constexpr int kTileK = kLineBytes / sizeof(typename Body::ElementA);

  // In ping-pong each warpgroup is a thread group with its own tiles. Otherwise both form one.
  static constexpr int kThreadGroups = Body::kPingPong ? 2 : 1;
  static constexpr int kGroupWarps = kConsumerThreads / kWarp / kThreadGroups;
  // A warp has the same columns of every part, so that they meet in one thread.
  static constexpr int kWarpN = Body::kWarpN;
  static constexpr int kWarpsDown = kGroupWarps * kWarpN / kPartN;
  static constexpr int kWarpM = kM / kWarpsDown;

  // A stage has scales for each row of A, and for each `kScaleGrainB` columns of B.
  static constexpr bool kScaled = Body::kScalesA || Body::kScaleGrainB != 0;
  static constexpr int kScaleWords = Body::kScaleWords, kScaleLinesA = Body::kScalesA ? kM : 0;
  static constexpr int kScaleLinesB =
      Body::kScaleGrainB ? kN / greatest(Body::kScaleGrainB, 1) : 0;

  // The bytes of a stage that TMA fills, and whether threads fill any.
  static constexpr int kTmaBytes =
      ((Body::kPrologueA ? 0 : kM) + (Body::kPrologueB ? 0 : kN)) * kLineBytes;
  static constexpr bool kComputed = Body::kPrologueA || Body::kPrologueB;
  static constexpr bool kCopied = kScaled || kComputed;

  // A thread's accumulators: an MMA fragment for each 16 rows, each part and each 8 columns.
  using Sums = typename Body::Accumulator[kWarpM / 16][kParts][kWarpN / 8][4];

  static FW_DEVICE Place place() {
    const int warp = threadIdx.x / kWarp, in_group = warp % kGroupWarps;
    return {int(threadIdx.x % kWarp), warp / kGroupWarps, in_group % kWarpsDown,
            in_group / kWarpsDown};
  }
};

template <class Body>
struct Shared {
  using T = Tiling<Body>;
  static constexpr int kStages = Body::kStages;

  struct Stage {
    u8 a[T::kM * kLineBytes], b[T::kN * kLineBytes];
  } stages[kStages];
  // The scales of A's rows, and then those of B's columns.
  u32 scales[kStages][greatest(T::kScaleLinesA + T::kScaleLinesB, 1)][T::kScaleWords];
  Barrier full[kStages], empty[kStages], order[2];  // `order` is ping-pong's ordered barrier.
  // The epilogue's only buffer, for blocks that span warps: a value for each lane of a quad.
  u64 exchange[kConsumerThreads / kWarp][4];
};

// A position in the pipeline: a stage, and the parity of its barriers' phase.
template <int Stages>
struct PipelineState {
  int stage = 0, parity = 0;

  FW_DEVICE void advance(u32 steps = 1) {
    const u32 next = stage + steps;
    stage = next % Stages, parity ^= next / Stages & 1;
  }
};

}  // namespace fw
