// Filling the ring of stages: one thread drives the copy engine, and three warps bring scales.
#pragma once

#include <fusewright/memory.cuh>
#include <fusewright/scheduler.cuh>

namespace fw {

// An operand in global memory. Its pitches are in elements, and 0 where it has no such axis.
struct Matrix {
  const void* data;
  i64 pitch, batch_pitch;
};

// `Lines` rows of A or columns of B. A stage holds a K-major operand as one box with a line for
// each of those. It holds another as boxes of 64 of them, with a line for each step of depth.
template <class Element, int Lines, bool KMajor>
struct Operand {
  static constexpr int kPerLine = kLineBytes / sizeof(Element);

  TensorMap map;
  bool batched;

  Failure encode(Matrix matrix, i64 lines, i64 depth, i64 batches) {
    batched = matrix.batch_pitch != 0;
    const i64 extents[] = {KMajor ? depth : lines, KMajor ? lines : depth, batched ? batches : 1};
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

  Operand<typename Body::ElementA, T::kRows, Body::kKMajorA> a;
  Operand<typename Body::ElementB, T::kPartCols, Body::kKMajorB> b[T::kParts];
  Body body;
};

template <class Body>
FW_DEVICE void load_operands(const Parameters<Body>& given, Shared<Body>& shared) {
  using T = Tiling<Body>;
  Cursor<Body::kStages> at;
  for (Scheduler<Body> tiles(given.body); tiles.next();) {
    const Tile& tile = tiles.tile;
    for (int step = 0; step < tile.steps; ++step, at.advance()) {
      auto& stage = shared.stages[at.stage];
      Barrier& full = shared.full[at.stage];
      shared.empty[at.stage].wait(at.parity ^ 1);
      full.arrive_expecting(sizeof(stage));
      given.a.load(stage.a, full, tile.row, step, tile.batch);
      FW_UNROLL
      for (int part = 0; part < T::kParts; ++part) {
        given.b[part].load(stage.b + part * T::kPartCols * kLineBytes, full,
                           tile.across * T::kPartCols, step, tile.batch);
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
FW_DEVICE void load_scales(const Body& body, Shared<Body>& shared, int thread) {
  using T = Tiling<Body>;
  constexpr int kThreads = kScaleWarps * kWarp, kWords = T::kScaleWords;
  constexpr int kCountA = T::kScaleLinesA * kWords, kCountB = T::kScaleLinesB * kWords;
  constexpr int kTurnsA = ceil_div(kCountA, kThreads),
                kTurns = kTurnsA + ceil_div(kCountB, kThreads);

  Cursor<Body::kStages> at;
  for (Scheduler<Body> tiles(body); tiles.next();) {
    const Tile& tile = tiles.tile;
    for (int step = 0; step < tile.steps; ++step, at.advance()) {
      const auto words = tabulate<kTurns>([&](int turn) -> u32 {
        const u32 entry = thread + (turn < kTurnsA ? turn : turn - kTurnsA) * kThreads;
        const u32 depth = step * T::kDepth + entry % kWords * (T::kDepth / kWords);
        if constexpr (kCountA != 0) {
          const int row = tile.row + entry / kWords;
          if (turn < kTurnsA && entry < kCountA && row < tile.row_end) {
            return body.scale_a(tile.batch, row, depth);
          }
        }
        if constexpr (kCountB != 0) {
          const u32 line = entry / kWords * Body::kScaleGrainB;
          const u32 col = tile.across * T::kPartCols + line % T::kPartCols;
          if (turn >= kTurnsA && entry < kCountB && col < body.cols()) {
            return body.scale_b(line / T::kPartCols, tile.batch, col, depth);
          }
        }
        return 0;
      });
      shared.empty[at.stage].wait(at.parity ^ 1);
      u32* staged = shared.scales[at.stage][0];
      FW_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        const bool of_a = turn < kTurnsA;
        const int entry = thread + (of_a ? turn : turn - kTurnsA) * kThreads;
        if (entry < (of_a ? kCountA : kCountB))
          staged[(of_a ? 0 : kCountA) + entry] = words.each[turn];
      }
      shared.full[at.stage].arrive();
    }
  }
}

}  // namespace fw
