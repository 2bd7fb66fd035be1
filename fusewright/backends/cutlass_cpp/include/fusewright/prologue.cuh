// Running a body on an operand: threads compute a stage, and store it as TMA would have.
#pragma once

#include <fusewright/memory.cuh>
#include <fusewright/scheduler.cuh>

namespace fw {

template <int Number>
using Part = std::integral_constant<int, Number>;

// Eight threads share a line of a stage, 16 bytes each.
constexpr int kChunksInLine = kLineBytes / 16, kLinesAtOnce = kCopyThreads / kChunksInLine;

// A thread's chunk of each of a few lines, whose loads are all in flight together. Rows are the
// lines, and columns run along them. In a K-major operand those are M or N, and K.
template <class Element>
struct StagePatch {
  static constexpr int kChunk = 16 / sizeof(Element), kRows = 3;
  static constexpr int kElements = kRows * kChunk;

  u32 batch, first_row, row_end, first_col, width;

  FW_DEVICE auto rows() const {
    return tabulate<kRows>([&](int i) { return first_row + kLinesAtOnce * i; });
  }

  template <int Every>
  FW_DEVICE auto cols() const {
    return tabulate<kElements / Every>([&](int i) { return first_col + i * Every % kChunk; });
  }

  FW_DEVICE auto rows_inside() const { return rows() < row_end; }

  template <int Every>
  FW_DEVICE auto inside() const {
    return ops::both(rows_inside(), cols<Every>() < width);
  }
};

// Where a stage starts along one direction, and where the operand ends.
struct Span {
  u32 first, end;
};

// Fills `Lines` lines from `stage` on. Outside the operand they are zeros, never NaN.
template <class Element, int Lines, class Prologue>
FW_DEVICE void fill_lines(u8* stage, u32 batch, Span rows, Span cols, int thread,
                          Prologue prologue) {
  using Patch = StagePatch<Element>;
  const int chunk = thread % kChunksInLine;
  const u32 row_end = least(rows.first + Lines, rows.end);
#pragma unroll 1
  for (int top = thread / kChunksInLine; top < Lines; top += Patch::kRows * kLinesAtOnce) {
    const Patch at = {batch, rows.first + top, row_end, cols.first + chunk * Patch::kChunk,
                      cols.end};
    const auto values = prologue(at);
    const auto inside = at.template inside<1>();
    FW_UNROLL
    for (int row = 0; row < Patch::kRows; ++row) {
      const auto run = tabulate<Patch::kChunk>([&](int i) {
        const int place = row * Patch::kChunk + i;
        return inside.each[place] ? pick<Patch::kElements>(values, place) : Element{};
      });
      const int line = top + row * kLinesAtOnce;
      u8* const target = stage + line * kLineBytes + (chunk ^ (line & 7)) * 16;
      if (line >= Lines) break;
      store_dense_run<Patch::kChunk, 16>(reinterpret_cast<Element*>(target), run.each);
    }
  }
}

// `Lines` rows of A or columns of B. An MN-major operand lies in boxes, with a line for each K.
template <class Element, int Lines, bool KMajor, class Prologue>
FW_DEVICE void fill_operand(u8* stage, u32 batch, Span mn, Span k, int thread, Prologue prologue) {
  constexpr int kPerLine = kLineBytes / sizeof(Element);
  if constexpr (KMajor) {
    fill_lines<Element, Lines>(stage, batch, mn, k, thread, prologue);
  } else {
#pragma unroll 1
    for (int box = 0; box < Lines; box += kPerLine, mn.first += kPerLine) {
      fill_lines<Element, kPerLine>(stage + box * kLineBytes, batch, k, mn, thread, prologue);
    }
  }
}

// Computes one step of the operands that have a prologue, from B's part `First` on.
template <int First = 0, class Body>
FW_DEVICE void run_prologues(const Body& body, typename Shared<Body>::Stage& stage,
                             const Tile& tile, int step, int thread) {
  using T = Tiling<Body>;
  const Span k = {u32(step * T::kTileK), u32(body.k())};
  if constexpr (Body::kPrologueA && First == 0) {
    fill_operand<typename Body::ElementA, T::kM, Body::kKMajorA>(
        stage.a, tile.batch, {u32(tile.row), u32(tile.row_end)}, k, thread,
        [&](const auto& at) { return body.prologue_a(Part<0>(), at); });
  }
  if constexpr (Body::kPrologueB && First < T::kParts) {
    fill_operand<typename Body::ElementB, T::kPartN, Body::kKMajorB>(
        stage.b + First * T::kPartN * kLineBytes, tile.batch,
        {u32(tile.across * T::kPartN), u32(body.n())}, k, thread,
        [&](const auto& at) { return body.prologue_b(Part<First>(), at); });
    run_prologues<First + 1>(body, stage, tile, step, thread);
  }
}

}  // namespace fw
