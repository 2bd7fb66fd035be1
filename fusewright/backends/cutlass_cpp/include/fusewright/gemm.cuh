// The GEMM skeleton: persistent CTAs with one producer warpgroup and two consumer warpgroups.
//
// The consumers share a tile (cooperative), or take a tile each (ping-pong), so that one's epilogue
// hides behind the other's mainloop. The Hopper twin is this code around another MMA instruction.
#pragma once

#include <fusewright/epilogue.cuh>
#include <fusewright/mainloop.cuh>
#include <fusewright/producer.cuh>

namespace fw {

template <class Body>
FW_DEVICE void multiply_tiles(const Body& body, Shared<Body>& shared) {
  using T = Tiling<Body>;
  const auto place = T::place();
  const auto arrive_as_warp = [&](Barrier& barrier) {
    __syncwarp();
    if (place.lane == 0) barrier.arrive();
  };
  PipelineState<Body::kStages> state;
  u32 taken = 0;
  for (Scheduler<Body> tiles(body); tiles.next(); ++taken) {
    const Tile& tile = tiles.tile;
    if (taken % T::kThreadGroups != place.group) {
      state.advance(tile.steps);
      continue;
    }
    // A parity only tells neighbouring phases apart, so a consumer must not wait on a stage early.
    if constexpr (Body::kPingPong) {
      shared.order[place.group].wait((taken / 2 + 1 - place.group) & 1);
    }
    typename T::Sums sums = {};
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, state.advance()) {
      shared.full[state.stage].wait(state.parity);
      Mainloop<Body>(shared, state.stage, place).add_to(sums);
      // The arrival alone does not wait for `ldmatrix`, which TMA's next write could overtake.
      fence_async_proxy();
      arrive_as_warp(shared.empty[state.stage]);
    }
    if constexpr (Body::kPingPong) arrive_as_warp(shared.order[1 - place.group]);
    run_epilogue(body, shared, tile, place, sums);
  }
}

template <class Body>
struct Gemm {
  using T = Tiling<Body>;
  using Given = Parameters<Body>;
  static constexpr int kThreads = kConsumerThreads + kWarpgroup, kCtasPerSm = 1;

  static FW_DEVICE void run(const Given& given) {
    auto& shared = *reinterpret_cast<Shared<Body>*>(dynamic_shared_memory());
    if (threadIdx.x == 0) {
      for (int stage = 0; stage < Body::kStages; ++stage) {
        shared.full[stage].init(T::kCopied ? 1 + kCopyThreads : 1);
        shared.empty[stage].init(T::kGroupWarps);
      }
      for (Barrier& order : shared.order) order.init(T::kGroupWarps);
      fence_async_proxy();
    }
    __syncthreads();
    ptx::follow_previous_kernel();

    // A CTA starts with 168 registers a thread, and the new counts add up to the same.
    constexpr int kProducerRegisters = T::kComputed ? 88 : T::kScaled ? 56 : 40;
    if (const int producer = int(threadIdx.x) - kConsumerThreads; producer >= 0) {
      yield_registers<kProducerRegisters>();
      if (producer == 0) load_operands(given, shared);
      if constexpr (T::kCopied) {
        if (producer >= kWarp) copy_stages(given.body, shared, producer - kWarp);
      }
    } else {
      take_registers<(3 * 168 - kProducerRegisters) / 2>();
      if constexpr (Body::kFills) given.body.fill(Spread<kConsumerThreads>());
      multiply_tiles(given.body, shared);
    }
  }

  static Failure start(Body body, Device device) {
    static_assert(sizeof(Shared<Body>) == Body::kSharedBytes, "the schedule counts other bytes");
    Given given;
    given.body = body;
    Failure failure = nullptr;
    if constexpr (!Body::kPrologueA) {
      failure = given.a.encode(body.a(), body.m(), body.k(), body.batches());
    }
    if constexpr (!Body::kPrologueB) {
      for (int part = 0; part < Body::kParts && !failure; ++part) {
        failure = given.b[part].encode(body.b().each[part], body.n(), body.k(), body.batches());
      }
    }
    if (failure) return failure;
    const i64 ctas = least(Scheduler<Body>::most_tiles(body), device.sm_count);
    return launch(&given, ctas, kThreads, sizeof(Shared<Body>), device);
  }
};

}  // namespace fw
