// Running a body over a warp's sums.
//
// An MMA leaves each thread 2 neighbouring columns in every 8. The four lanes of a quad trade those
// for 8 in every 32, so that loads and stores go straight between registers and global memory in
// whole sectors. No tile passes through shared memory, which leaves all of it to the stages.
#pragma once

#include <fusewright/memory.cuh>
#include <fusewright/scheduler.cuh>

namespace fw {

// Lane t of a quad gives its pair of columns of four MMAs, and gets all of MMA t's.
template <class T>
FW_DEVICE void transpose_in_quad(T* columns, int lane) {
  FW_UNROLL
  for (int bit = 1; bit <= 2; ++bit) {
    FW_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i / 2 & bit) continue;
      T &low = columns[i], &high = columns[i + 2 * bit];
      const bool upper = lane & bit;
      const T got = __shfl_xor_sync(~0u, upper ? low : high, bit);
      low = upper ? got : low, high = upper ? high : got;
    }
  }
}

// A thread's elements in one of its rows, or in all of them if the body reduces down the rows.
// Its rows are 8 apart. Columns are counted as the body counts them: `kStretch` for each sum.
template <class Schedule, class T = Tiling<Schedule>,
          int Rows = Schedule::kAllRows ? T::kWarpM / 8 : 1>
struct TilePatch : Chunks<Rows * T::kWarpN / 4 * Schedule::kStretch> {
  static constexpr int kRows = Rows, kRowSums = T::kWarpN / 4;
  static constexpr int kChunk = 8 * Schedule::kStretch, kPerRow = kRowSums * Schedule::kStretch;
  static constexpr int kElements = Rows * kPerRow;

  Values<typename Schedule::Accumulator, Rows * kRowSums> sums[T::kParts];
  u32 batch, first_row, row_end, first_col, width;
  // Which partial of a reduction across tiles this is.
  i64 row_tile, col_tile;
  Place place;
  u64 (*exchange)[4];

  FW_DEVICE auto rows() const {
    return tabulate<Rows>([&](int i) { return first_row + 8 * i; });
  }

  template <int Every>
  FW_DEVICE auto cols() const {
    return tabulate<kElements / Every>([&](int i) {
      const int at = i * Every % kPerRow;
      return first_col + at / kChunk * (4 * kChunk) + at % kChunk;
    });
  }

  FW_DEVICE auto rows_inside() const { return rows() < row_end; }

  template <int Every>
  FW_DEVICE auto inside() const {
    return ops::both(rows_inside(), cols<Every>() < width);
  }

  FW_DEVICE auto leads_rows() const {
    return tabulate<Rows>([&](int i) { return i == 0 && place.lane < 4; });
  }

  FW_DEVICE auto leads_cols() const {
    return tabulate<kElements / kChunk>(
        [&](int i) { return i % (kPerRow / kChunk) == 0 && place.lane % 4 == 0; });
  }

  // The parts of a pair are in one chunk, in two lanes of a quad, or in two chunks of a thread.
  template <int Part, int Step, class X>
  FW_DEVICE auto unpair(const X& x) const {
    if constexpr (Step < kChunk || Step >= 4 * kChunk) {
      return Chunks<kElements>::template unpair < Part, Step<kChunk ? Step : Step / 4>(x);
    } else {
      const int bit = Step / kChunk, holder = (place.lane & ~bit) | Part * bit;
      return map(
          [=](auto own) {
            return from_bits<decltype(own)>(__shfl_sync(~0u, to_bits(own), holder));
          },
          x);
    }
  }

  template <class Kind, int Warps, class V>
  FW_DEVICE V reduce_warps(V own) const {
    if constexpr (Warps > 1) {
      const int warp = threadIdx.x / kWarp, threads = T::kGroupWarps * kWarp;
      if (place.lane < 4) exchange[warp][place.lane] = to_bits(own);
      ptx::synchronise(1 + place.group, threads);
      own = reduce_terms<Kind, Warps>([&](int i) {
        return from_bits<V>(Bits<V>(exchange[warp / Warps * Warps + i][place.lane % 4]));
      });
      ptx::synchronise(1 + place.group, threads);
    }
    return own;
  }

  // Reduces each block, with a term for each `Every` columns: in the thread, the warp, then across
  // warps.
  template <class Kind, int Height, int Width, int Every, class X>
  FW_DEVICE auto reduce_block(const X& terms) const {
    constexpr int kSpan = least(Width, kChunk), kCount = kPerRow / kSpan;
    // The rows of a block that one thread has, and its columns in each of them.
    constexpr int kDown = least(ceil_div(Height, 8), Rows), kAcross = greatest(Width / 4, kSpan);
    Values<ElementOf<X>, Rows * kCount> totals;
    FW_UNROLL
    for (int at = 0; at < Rows * kCount; ++at) {
      const int row = at / kCount / kDown * kDown, col = at % kCount * kSpan / kAcross * kAcross;
      if (const int first = row * kCount + col / kSpan; first != at) {
        totals.each[at] = totals.each[first];
        continue;
      }
      auto total = reduce_terms<Kind, kDown * kAcross / Every>([&](int i) {
        const int down = i * Every / kAcross, across = i * Every % kAcross;
        return pick<kElements>(terms, (row + down) * kPerRow + col + across);
      });
      total = reduce_lanes<Kind, 1, least(Width / kSpan, 4)>(total);
      total = reduce_lanes<Kind, 4, 4 * least(Height, 8)>(total);
      totals.each[at] = reduce_warps<Kind, Height / T::kWarpM>(total);
    }
    return totals;
  }

  // The warp's partial of a reduction over all rows, all columns, or both.
  template <class Kind, bool OverRows, bool OverCols, int Every, class X>
  FW_DEVICE auto partial(const X& terms) const {
    const auto nothing = Kind::template identity<ElementOf<X>>();
    return reduce_block<Kind, OverRows ? T::kWarpM : 1, OverCols ? 4 * kPerRow : Every, Every>(
        ops::select(inside<Every>(), terms, nothing));
  }
};

// The loop over a thread's rows stays a loop, so that a body is compiled once. Registers cannot be
// indexed, so each iteration moves the next row's sums to the front.
template <class Body, class T = Tiling<Body>>
FW_DEVICE void run_epilogue(const Body& body, Shared<Body>& shared, const Tile& tile, Place place,
                            typename T::Sums& sums) {
  using Patch = TilePatch<typename Body::Schedule>;
  constexpr int kSlots = T::kWarpM / 8, kRowSums = Patch::kRowSums;
  const auto sum = [&](int slot, int part, int i) -> auto& {
    return sums[slot / 2][part][i / 2][slot % 2 * 2 + i % 2];
  };
  const int warp_row = tile.row + place.down * T::kWarpM;
  const int warp_col = tile.across * T::kPartN + place.across * T::kWarpN;

  Patch at;
  at.batch = tile.batch, at.row_end = tile.row_end, at.place = place, at.exchange = shared.exchange;
  at.first_col = (warp_col + place.lane % 4 * 8) * u32(Body::kStretch);
  at.width = u32(body.n()) * Body::kStretch;
  at.row_tile = warp_row / T::kWarpM, at.col_tile = tile.across;
#pragma unroll 1
  for (int slot = 0; slot < kSlots; slot += Patch::kRows) {
    if (!Body::kAllRows && warp_row + 8 * slot >= tile.row_end) break;
    at.first_row = warp_row + 8 * slot + place.lane / 4;
    FW_UNROLL
    for (int part = 0; part < T::kParts; ++part) {
      at.sums[part] = tabulate<Patch::kRows * kRowSums>(
          [&](int i) { return sum(i / kRowSums, part, i % kRowSums); });
      FW_UNROLL
      for (int i = 0; i < Patch::kRows * kRowSums; i += 8) {
        transpose_in_quad(at.sums[part].each + i, place.lane);
      }
      FW_UNROLL
      for (int i = 0; i < (kSlots - Patch::kRows) * kRowSums; ++i) {
        sum(i / kRowSums, part, i % kRowSums) = sum(i / kRowSums + 1, part, i % kRowSums);
      }
    }
    body.epilogue(at);
  }
}

}  // namespace fw
