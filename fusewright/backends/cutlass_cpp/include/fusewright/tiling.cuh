// How a GEMM's tile is dealt to warps, and what a block keeps in shared memory.
#pragma once

#include <fusewright/atoms.cuh>

namespace fw {

constexpr int kWarpgroup = 128, kMultiplyingThreads = 2 * kWarpgroup;

// Warps that bring scales, beside the one that drives the copy engine.
constexpr int kScaleWarps = 3;

// Of a thread that multiplies: its lane, its team, and its warp's place in the tile.
struct Place {
  int lane, team, down, across;
};

template <class Body>
struct Tiling {
  static constexpr int kRows = Body::kTileRows, kCols = Body::kTileCols, kParts = Body::kParts;
  static constexpr int kPartCols = kCols / kParts;
  static constexpr int kDepth = kLineBytes / sizeof(typename Body::ElementA);

  // In ping-pong each warpgroup is a team with tiles of its own. Otherwise both are one team.
  static constexpr int kTeams = Body::kPingPong ? 2 : 1;
  static constexpr int kTeamWarps = kMultiplyingThreads / kWarp / kTeams;
  // A warp has the same columns of every part, so that they meet in one thread.
  static constexpr int kWarpCols = Body::kWarpCols;
  static constexpr int kWarpsDown = kTeamWarps * kWarpCols / kPartCols;
  static constexpr int kWarpRows = kRows / kWarpsDown;

  // A stage has scales for each row of A, and for each `kScaleGrainB` columns of B.
  static constexpr bool kScaled = Body::kScalesA || Body::kScaleGrainB != 0;
  static constexpr int kScaleWords = Body::kScaleWords, kScaleLinesA = Body::kScalesA ? kRows : 0;
  static constexpr int kScaleLinesB =
      Body::kScaleGrainB ? kCols / greatest(Body::kScaleGrainB, 1) : 0;

  // A thread's sums: for each 16 rows, each part and each 8 columns, what an MMA leaves it.
  using Sums = typename Body::Accumulator[kWarpRows / 16][kParts][kWarpCols / 8][4];

  static FW_DEVICE Place place() {
    const int warp = threadIdx.x / kWarp, in_team = warp % kTeamWarps;
    return {int(threadIdx.x % kWarp), warp / kTeamWarps, in_team % kWarpsDown,
            in_team / kWarpsDown};
  }
};

template <class Body>
struct Shared {
  using T = Tiling<Body>;
  static constexpr int kStages = Body::kStages;

  struct Stage {
    u8 a[T::kRows * kLineBytes], b[T::kCols * kLineBytes];
  } stages[kStages];
  // Those of A's lines, then those of B's.
  u32 scales[kStages][greatest(T::kScaleLinesA + T::kScaleLinesB, 1)][T::kScaleWords];
  Barrier full[kStages], empty[kStages], turn[2];
  // The epilogue's only buffer, for blocks that span warps: a value for each lane of a quad.
  u64 exchange[kMultiplyingThreads / kWarp][4];
};

// A position in the ring of stages.
template <int Stages>
struct Cursor {
  int stage = 0, parity = 0;

  FW_DEVICE void advance(u32 steps = 1) {
    const u32 next = stage + steps;
    stage = next % Stages, parity ^= next / Stages & 1;
  }
};

}  // namespace fw
