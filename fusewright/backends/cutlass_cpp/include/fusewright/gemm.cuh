// The GEMM skeleton: persistent blocks in which one warpgroup loads and two multiply.
//
// Those two share a tile, or play ping-pong with a tile each, so that one's epilogue hides behind
// the other's mainloop. The Hopper twin is this same code around another MMA instruction.
#pragma once

#include <fusewright/epilogue.cuh>
#include <fusewright/loader.cuh>
#include <fusewright/mainloop.cuh>

namespace fw {

template <class Body>
FW_DEVICE void multiply_tiles(const Body& body, Shared<Body>& shared) {
  using T = Tiling<Body>;
  const auto place = T::place();
  const auto arrive_as_warp = [&](Barrier& barrier) {
    __syncwarp();
    if (place.lane == 0) barrier.arrive();
  };
  Cursor<Body::kStages> at;
  u32 taken = 0;
  for (Scheduler<Body> tiles(body); tiles.next(); ++taken) {
    const Tile& tile = tiles.tile;
    if (taken % T::kTeams != place.team) {
      at.advance(tile.steps);
      continue;
    }
    // A parity only tells neighbouring phases apart, so a team must not look at stages early.
    if constexpr (Body::kPingPong) shared.turn[place.team].wait((taken / 2 + 1 - place.team) & 1);
    typename T::Sums sums = {};
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, at.advance()) {
      shared.full[at.stage].wait(at.parity);
      Mainloop<Body>(shared, at.stage, place).add_to(sums);
      // The arrival alone does not wait for `ldmatrix`, which TMA's next write could overtake.
      fence_async_proxy();
      arrive_as_warp(shared.empty[at.stage]);
    }
    if constexpr (Body::kPingPong) arrive_as_warp(shared.turn[1 - place.team]);
    run_epilogue(body, shared, tile, place, sums);
  }
}

template <class Body>
struct Gemm {
  using T = Tiling<Body>;
  using Given = Parameters<Body>;
  static constexpr int kThreads = kMultiplyingThreads + kWarpgroup, kBlocksPerSm = 1;

  static FW_DEVICE void run(const Given& given) {
    auto& shared = *reinterpret_cast<Shared<Body>*>(dynamic_shared_memory());
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < Body::kStages; ++stage) {
        shared.full[stage].init(1 + T::kScaled * kScaleWarps * kWarp);
        shared.empty[stage].init(T::kTeamWarps);
      }
      for (Barrier& turn : shared.turn) turn.init(T::kTeamWarps);
      fence_async_proxy();
    }
    __syncthreads();
    ptx::follow_previous_kernel();

    // A block starts with 168 registers a thread, and these add up to the same.
    if (const int loader = int(threadIdx.x) - kMultiplyingThreads; loader >= 0) {
      yield_registers<T::kScaled ? 56 : 40>();
      if (loader == 0) load_operands(given, shared);
      if constexpr (T::kScaled) {
        if (loader >= kWarp) load_scales(given.body, shared, loader - kWarp);
      }
    } else {
      take_registers<T::kScaled ? 224 : 232>();
      if constexpr (Body::kFills) given.body.fill(Spread<kMultiplyingThreads>());
      multiply_tiles(given.body, shared);
    }
  }

  static Failure start(Body body, Device device) {
    static_assert(sizeof(Shared<Body>) == Body::kSharedBytes, "the schedule counts other bytes");
    Given given;
    given.body = body;
    Failure failure = given.a.encode(body.a(), body.rows(), body.depth(), body.batches());
    for (int part = 0; part < Body::kParts && !failure; ++part) {
      failure =
          given.b[part].encode(body.b().each[part], body.cols(), body.depth(), body.batches());
    }
    if (failure) return failure;
    const i64 blocks = least(Scheduler<Body>::most_tiles(body), device.sm_count);
    return launch(&given, blocks, kThreads, sizeof(Shared<Body>), device);
  }
};

}  // namespace fw
