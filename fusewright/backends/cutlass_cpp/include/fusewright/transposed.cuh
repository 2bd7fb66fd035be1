// The transposed row skeleton, for memory that is dense along an axis of the rows.
//
// A CTA has layers of threads. In a layer, lanes lie side by side along that axis, and each group
// of lanes has its own point of the other row axes. The layers share the columns, so a reduction is
// a loop in each thread and then a sum over the layers. An access that is dense along the columns
// is made by the same threads the other way round, and its tile passes through shared memory.
#pragma once

#include <fusewright/launch.cuh>
#include <fusewright/memory.cuh>

namespace fw {

// One side of a tile. `Threads` threads take turns along it, each with `Unroll` chunks.
template <int Threads, int Chunk, int Unroll>
struct Side {
  static constexpr int kChunk = Chunk, kEach = Unroll * Chunk, kLength = Threads * kEach;

  int thread;
  u64 start, end;

  // Where in the tile this thread's i-th point is.
  FW_DEVICE int place(int i) const { return (thread + i / Chunk * Threads) * Chunk + i % Chunk; }

  FW_DEVICE u64 point(int i) const { return start + place(0) + (place(i) - place(0)); }

  // The end never cuts a chunk.
  FW_DEVICE bool has(int i) const { return point(i / Chunk * Chunk) < end; }
};

// A thread's share of a tile: its points along the dense side, for each of its steps across.
template <class Dense, class Steps>
struct TilePatch {
  static constexpr int kWidth = Dense::kEach, kSteps = Steps::kEach, kCount = kSteps * kWidth;

  Dense dense;
  Steps across;

  template <int Every>
  FW_DEVICE auto cols() const {
    return tabulate<kCount / Every>([&](int i) { return dense.point(i * Every % kWidth); });
  }

  FW_DEVICE auto steps() const {
    return tabulate<kSteps>([&](int i) { return across.point(i); });
  }

  template <int Every>
  FW_DEVICE auto inside() const {
    return tabulate<kCount / Every>(
        [&](int i) { return dense.has(i * Every % kWidth) && across.has(i * Every / kWidth); });
  }

  FW_DEVICE auto steps_inside() const {
    return tabulate<kSteps>([&](int i) { return across.has(i); });
  }

  // Adds the terms of each step to this thread's partials.
  template <class Kind, class T, class X>
  FW_DEVICE auto accumulate(Values<T, kWidth> own, const X& terms) const {
    FW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      T& partial = own.each[i % kWidth];
      if (across.has(i / kWidth)) partial = Kind::of(partial, pick<kCount>(terms, i));
    }
    return own;
  }

  // Gives every step the values that a thread has along the dense side.
  template <class X>
  static FW_DEVICE auto repeated(const X& x) {
    return tabulate<kCount>([&](int i) { return pick<kWidth>(x, i % kWidth); });
  }
};

template <class Schedule>
struct TileGrid {
  using Rows = Side<Schedule::kLanes, Schedule::kRowChunk, Schedule::kRowUnroll>;
  using Columns = Side<Schedule::kLayers, 1, Schedule::kSteps>;
  static constexpr int kLayerThreads = Schedule::kLanes * Schedule::kGroups,
                       kThreads = kLayerThreads * Schedule::kLayers;

  i64 outer, rows, cols;

  FW_ANYWHERE i64 row_tiles() const { return ceil_div(rows, Rows::kLength); }

  FW_ANYWHERE i64 col_tiles() const {
    return Schedule::kTied ? 1 : greatest<i64>(ceil_div(cols, Columns::kLength), 1);
  }

  FW_ANYWHERE i64 jobs() const {
    return ceil_div(outer, Schedule::kGroups) * col_tiles() * row_tiles();
  }
};

// The threads of one tile, which a body is given.
template <class Schedule>
class TileThreads {
  using Grid = TileGrid<Schedule>;
  using Rows = typename Grid::Rows;
  using Columns = typename Grid::Columns;
  static constexpr int kLanes = Schedule::kLanes, kLayers = Schedule::kLayers;

  static constexpr int kChunk = Schedule::kChunk, kTileThreads = kLanes * kLayers;
  static constexpr int kCrossLanes = least(Columns::kLength / kChunk, kTileThreads),
                       kCrossLayers = kTileThreads / kCrossLanes;

 public:
  using RowsOnly = TilePatch<Rows, Side<1, 1, 1>>;
  using Patch = TilePatch<Rows, Columns>;
  // The same tile, with neighbouring threads along the columns.
  using Crossed = TilePatch<Side<kCrossLanes, kChunk, Columns::kLength / kChunk / kCrossLanes>,
                            Side<kCrossLayers, 1, Rows::kLength / kCrossLayers>>;

 private:
  const Grid grid;
  const int lane = threadIdx.x % kLanes, group = threadIdx.x / kLanes % Schedule::kGroups,
            layer = kLayers == 1 ? 0 : threadIdx.x / Grid::kLayerThreads;
  u64 first_row = 0, first_col = 0;

  // Holds a partial of any type for each row of each thread, or else the padded tiles.
  static FW_DEVICE void* scratch() {
    constexpr int kTileBytes = Schedule::kSteps * Schedule::kCrossedBytes;
    constexpr int kEach = greatest(kTileBytes + ceil_div(kTileBytes, 8), int(sizeof(u64)));
    static __shared__ Words<16> words[Grid::kThreads * Rows::kEach * kEach / 16];
    return words;
  }

  // This group's tile in shared memory. The padding puts neighbouring columns in different banks.
  template <class T>
  FW_DEVICE T& staged(int row, int column) const {
    constexpr int kPitch = Rows::kLength + (Rows::kLength < kWarp ? 0 : ceil_div(4, sizeof(T)));
    return static_cast<T*>(scratch())[(group * Columns::kLength + column) * kPitch + row];
  }

  template <class T>
  FW_DEVICE T& element(const Patch& at, int i) const {
    return staged<T>(at.dense.place(i % at.kWidth), at.across.place(i / at.kWidth));
  }

  template <class T>
  FW_DEVICE T& crossed_element(const Crossed& at, int i) const {
    return staged<T>(at.across.place(i / at.kWidth), at.dense.place(i % at.kWidth));
  }

  // Moves a tile's values between threads. Each function gives the place of a thread's i-th value.
  template <class X, class From, class To>
  static FW_DEVICE auto exchange(const X& x, From from, To to) {
    FW_UNROLL
    for (int i = 0; i < Patch::kCount; ++i) *from(i) = pick<Patch::kCount>(x, i);
    __syncthreads();
    const auto moved = tabulate<Patch::kCount>([&](int i) { return *to(i); });
    __syncthreads();
    return moved;
  }

  FW_DEVICE Crossed crossed(const Patch& at) const {
    const int thread = layer * kLanes + lane;
    return {{thread % kCrossLanes, at.across.start, at.across.end},
            {thread / kCrossLanes, at.dense.start, at.dense.end}};
  }

  FW_DEVICE Rows rows() const { return {lane, first_row, u64(grid.rows)}; }

  FW_DEVICE Patch patch_from(u64 start, u64 end) const { return {rows(), {layer, start, end}}; }

 public:
  const Spread<Grid::kThreads> spread = {};

  // The point of the other row axes. A group past the last repeats it, and must store nothing.
  u64 row = 0;
  bool exists = true;

  FW_DEVICE explicit TileThreads(Grid grid) : grid(grid) {}

  FW_DEVICE bool leads_row() const { return exists && layer == 0 && first_col == 0; }

  template <class F>
  FW_DEVICE void each_row(F job) {
    if (blockIdx.x >= grid.jobs()) return;
    const u32 down = grid.row_tiles(), across = grid.col_tiles(), rest = blockIdx.x / down;
    const u64 wanted = u64(rest / across) * Schedule::kGroups + group;
    exists = wanted < u64(grid.outer), row = least<u64>(wanted, grid.outer - 1);
    first_row = u64(blockIdx.x % down) * Rows::kLength;
    first_col = u64(rest % across) * Columns::kLength;
    job(RowsOnly{rows(), {0, 0, 1}});
  }

  template <class F>
  FW_DEVICE void sweep(i64 count, F job) const {
    for (u64 start = 0; start < u64(count); start += Columns::kLength) job(patch_from(start, count));
  }

  // Goes through the CTA's columns, which are all of them if reductions tie them together.
  template <class F>
  FW_DEVICE void pass(F job) const {
    if constexpr (Schedule::kTied) sweep(grid.cols, job);
    else job(patch_from(first_col, grid.cols));
  }

  template <class Kind, class T>
  static FW_DEVICE auto nothing() {
    return tabulate<Rows::kEach>([](int) { return Kind::template identity<T>(); });
  }

  // Reduces across the layers. Every layer gets the same bits.
  template <class Kind, class T>
  FW_DEVICE auto total(const Values<T, Rows::kEach>& own) const {
    if constexpr (kLayers == 1) {
      return own;
    } else {
      constexpr int kTotals = Rows::kEach * Grid::kLayerThreads;
      const auto shares = static_cast<T(*)[kTotals]>(scratch());
      const auto slot = [&](int i) { return i * Grid::kLayerThreads + group * kLanes + lane; };
      FW_UNROLL
      for (int i = 0; i < Rows::kEach; ++i) shares[layer][slot(i)] = own.each[i];
      __syncthreads();
      for (int at = threadIdx.x; at < kTotals; at += Grid::kThreads) {
        shares[0][at] = reduce_terms<Kind>(kLayers, [&](i64 i) { return shares[i][at]; });
      }
      __syncthreads();
      const auto totals = tabulate<Rows::kEach>([&](int i) { return shares[0][slot(i)]; });
      __syncthreads();
      return totals;
    }
  }

  template <class F>
  FW_DEVICE auto load_crossed(const Patch& at, F load) const {
    const Crossed other = crossed(at);
    using T = ElementOf<decltype(load(other))>;
    return exchange(
        load(other), [&](int i) { return &crossed_element<T>(other, i); },
        [&](int i) { return &element<T>(at, i); });
  }

  template <class X, class F>
  FW_DEVICE void store_crossed(const Patch& at, const X& x, F store) const {
    const Crossed other = crossed(at);
    using T = ElementOf<X>;
    store(other, exchange(
                     x, [&](int i) { return &element<T>(at, i); },
                     [&](int i) { return &crossed_element<T>(other, i); }));
  }
};

template <class Body>
struct Transposed {
  using Given = Body;
  using Grid = TileGrid<typename Body::Schedule>;
  // 0 leaves the trade between registers and occupancy to the compiler.
  static constexpr int kThreads = Grid::kThreads, kCtasPerSm = 0;

  static FW_DEVICE void run(const Body& body) {
    ptx::follow_previous_kernel();
    TileThreads<typename Body::Schedule> threads({body.outer(), body.rows(), body.cols()});
    body.run(threads);
  }

  static Failure start(Body body, Device device) {
    const i64 jobs = Grid{body.outer(), body.rows(), body.cols()}.jobs();
    return launch(&body, jobs, kThreads, 0, device);
  }
};

}  // namespace fw
