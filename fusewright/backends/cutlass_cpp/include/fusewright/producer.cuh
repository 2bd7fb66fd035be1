// The producer: one thread fills the pipeline by TMA, and three warps add scales and prologues.
#pragma once

#include <fusewright/prologue.cuh>

namespace fw {

// An operand in global memory. Its pitches are in elements, and 0 where it has no such axis.
struct Matrix {
  const void* data;
  i64 pitch, batch_pitch;
};

// `Lines` rows of A or columns of B. A stage holds a K-major operand as one TMA box, with a line
// for each of those. It holds an MN-major operand as boxes 64 wide, with a line for each K.
template <class Element, int Lines, bool KMajor>
struct Operand {
  static constexpr int kPerLine = kLineBytes / sizeof(Element);

  TensorMap map;
  bool batched;

  Failure encode(Matrix matrix, i64 lines, i64 k, i64 batches) {
    batched = matrix.batch_pitch != 0;
    const i64 extents[] = {KMajor ? k : lines, KMajor ? lines : k, batched ? batches : 1};
    return map.encode(matrix.data, sizeof(Element), extents, {matrix.pitch, matrix.batch_pitch},
                      KMajor ? Lines : kPerLine);
  }

  FW_DEVICE void load(u8* stage, Barrier& full, int first, int step, int batch) const {
    batch = batched ? batch : 0;
    if constexpr (KMajor) {
      map.load(stage, full, step * kPerLine, first, batch);
    } else {
      FW_UNROLL
      for (int line = 0; line < Lines; line += kPerLine) {
        map.load(stage + line * kLineBytes, full, first + line, step * kPerLine, batch);
      }
    }
  }
};

template <class Body>
struct Parameters {
  using T = Tiling<Body>;

  Operand<typename Body::ElementA, T::kM, Body::kKMajorA> a;
  Operand<typename Body::ElementB, T::kPartN, Body::kKMajorB> b[T::kParts];
  Body body;
};

template <class Body>
FW_DEVICE void load_operands(const Parameters<Body>& given, Shared<Body>& shared) {
  using T = Tiling<Body>;
  PipelineState<Body::kStages> state;
  for (Scheduler<Body> tiles(given.body); tiles.next();) {
    const Tile& tile = tiles.tile;
    for (int step = 0; step < tile.steps; ++step, state.advance()) {
      auto& stage = shared.stages[state.stage];
      Barrier& full = shared.full[state.stage];
      shared.empty[state.stage].wait(state.parity ^ 1);
      full.arrive_expecting(T::kTmaBytes);
      if constexpr (!Body::kPrologueA) given.a.load(stage.a, full, tile.row, step, tile.batch);
      FW_UNROLL
      for (int part = 0; part < (Body::kPrologueB ? 0 : T::kParts); ++part) {
        given.b[part].load(stage.b + part * T::kPartN * kLineBytes, full,
                           tile.across * T::kPartN, step, tile.batch);
      }
    }
  }
}

// Four one-byte scales of a line, as a word. Past the last `left` they are 0, which is finite.
template <class T>
FW_DEVICE u32 scale_bytes(const T* first, i64 step, i64 left) {
  T bytes[4];
  load_run<4, 4>(bytes, in_global_memory(first), step, [=](int i) { return i < left; });
  return to_bits(bytes[0]) | to_bits(bytes[1]) << 8 | to_bits(bytes[2]) << 16 |
         to_bits(bytes[3]) << 24;
}

// Where scale `index` of `line` lies within its 128 lines of the swizzled layout.
FW_DEVICE i64 swizzled(i64 line, i64 index) {
  return (index >> 2) * 512 + (line & 31) * 16 + (line >> 5 & 3) * 4 + (index & 3);
}

// Scales take any strides, so threads fetch them, and do so before the stage is free.
template <class Body>
FW_DEVICE void copy_stages(const Body& body, Shared<Body>& shared, int thread) {
  using T = Tiling<Body>;
  constexpr int kThreads = kCopyThreads, kWords = T::kScaleWords;
  constexpr int kCountA = T::kScaleLinesA * kWords, kCountB = T::kScaleLinesB * kWords;
  constexpr int kRoundsA = ceil_div(kCountA, kThreads),
                kRounds = kRoundsA + ceil_div(kCountB, kThreads);

  PipelineState<Body::kStages> state;
  for (Scheduler<Body> tiles(body); tiles.next();) {
    const Tile& tile = tiles.tile;
    for (int step = 0; step < tile.steps; ++step, state.advance()) {
      const auto words = tabulate<greatest(kRounds, 1)>([&](int round) -> u32 {
        const u32 entry = thread + (round < kRoundsA ? round : round - kRoundsA) * kThreads;
        const u32 k = step * T::kTileK + entry % kWords * (T::kTileK / kWords);
        if constexpr (kCountA != 0) {
          const int row = tile.row + entry / kWords;
          if (round < kRoundsA && entry < kCountA && row < tile.row_end) {
            return body.scale_a(tile.batch, row, k);
          }
        }
        if constexpr (kCountB != 0) {
          const u32 line = entry / kWords * Body::kScaleGrainB;
          const u32 col = tile.across * T::kPartN + line % T::kPartN;
          if (round >= kRoundsA && entry < kCountB && col < body.n()) {
            return body.scale_b(line / T::kPartN, tile.batch, col, k);
          }
        }
        return 0;
      });
      shared.empty[state.stage].wait(state.parity ^ 1);
      u32* staged = shared.scales[state.stage][0];
      FW_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const bool of_a = round < kRoundsA;
        const int entry = thread + (of_a ? round : round - kRoundsA) * kThreads;
        if (entry < (of_a ? kCountA : kCountB))
          staged[(of_a ? 0 : kCountA) + entry] = words.each[round];
      }
      run_prologues(body, shared.stages[state.stage], tile, step, thread);
      shared.full[state.stage].arrive();
    }
  }
}

}  // namespace fw
