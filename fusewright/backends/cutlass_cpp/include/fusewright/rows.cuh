// The row skeleton: a group of threads takes a row in chunks of neighbouring columns.
//
// A row that reductions tie together stays in registers if it fits, and is otherwise read once for
// each pass. Any other row is cut into parts, which go to different CTAs. With column reductions, a
// CTA takes many rows and adds their terms in registers.
#pragma once

#include <fusewright/launch.cuh>
#include <fusewright/memory.cuh>

namespace fw {

// A thread's `kUnroll` chunks. Neighbouring threads have neighbouring chunks.
template <class Schedule>
struct RowPatch : Chunks<Schedule::kUnroll * Schedule::kChunk> {
  using Column = typename Schedule::Column;
  static constexpr int kChunk = Schedule::kChunk, kColumns = Schedule::kUnroll * kChunk;

  Column first, width;

  FW_DEVICE Column column(int i) const {
    return first + i / kChunk * (Schedule::kThreadsPerRow * kChunk) + i % kChunk;
  }

  template <class T>
  static FW_DEVICE auto filled(T value) {
    return tabulate<kColumns>([&](int) { return value; });
  }

  template <int Every>
  FW_DEVICE auto cols() const {
    return tabulate<kColumns / Every>([&](int i) { return column(i * Every); });
  }

  template <int Every>
  FW_DEVICE auto inside() const {
    constexpr int kGrain = Schedule::kWholeChunks ? kChunk : Every;
    return tabulate<kColumns / Every>(
        [&](int i) { return column(i * Every / kGrain * kGrain) < width; });
  }

  // This thread's share of a reduction of the row that has one term for each `Every` columns.
  template <class Kind, int Every, class X>
  FW_DEVICE auto share(const X& terms) const {
    constexpr int kStep = least(Every, kChunk), kTerms = kColumns / kStep;
    const auto exists = inside<kStep>();
    return reduce_terms<Kind, kTerms>([&](int i) {
      const bool counts = exists.each[i] && (Every == kStep || column(i * kStep) % Every == 0);
      return counts ? pick<kTerms>(terms, i) : Kind::template identity<ElementOf<X>>();
    });
  }

  template <class Kind, int Every, class T, class X>
  FW_DEVICE T accumulate(T own, const X& terms) const {
    return Kind::of(own, share<Kind, Every>(terms));
  }

  // Reduces each block of `Width` columns: within the thread, and then across lanes.
  template <class Kind, int Width, int Every, class X>
  FW_DEVICE auto reduce_block(const X& terms) const {
    constexpr int kStep = least(Every, kChunk), kSpan = least(Width, kChunk);
    return tabulate<kColumns / kSpan>([&](int block) {
      const auto own = reduce_terms<Kind, kSpan / kStep>(
          [&](int i) { return pick<kColumns>(terms, block * kSpan + i * kStep); });
      return reduce_lanes<Kind, Every / kStep, Width / kSpan>(own);
    });
  }
};

template <class Schedule>
struct RowGrid {
  static constexpr int kThreads = Schedule::kThreadsPerRow * Schedule::kRowsPerCta;
  static constexpr int kAtOnce = Schedule::kThreadsPerRow * Schedule::kUnroll * Schedule::kChunk;

  i64 rows, cols;

  FW_ANYWHERE i64 parts() const {
    return Schedule::kTied ? 1 : greatest<i64>(ceil_div(cols, kAtOnce), 1);
  }

  FW_ANYWHERE i64 jobs() const { return ceil_div(rows, Schedule::kRowsPerCta) * parts(); }
};

// The threads of one row, which a body is given. Outside `each_row` they have no row.
template <class Schedule>
class ThreadGroup {
  using Grid = RowGrid<Schedule>;
  using Column = typename Schedule::Column;
  static constexpr int kSize = Schedule::kThreadsPerRow, kRows = Schedule::kRowsPerCta;

  const Grid grid;
  const int member = threadIdx.x % kSize, number = threadIdx.x / kSize;
  Column part = 0;

  FW_DEVICE RowPatch<Schedule> patch_from(Column start) const {
    return {{}, Column(start + member * Schedule::kChunk), Column(grid.cols)};
  }

 public:
  using Patch = RowPatch<Schedule>;
  static constexpr int kThreads = Grid::kThreads;

  const Spread<Grid::kThreads> spread = {};

  u64 row = 0;
  // A group past the last row repeats it, and must store nothing.
  bool exists = true;

  FW_DEVICE explicit ThreadGroup(Grid grid) : grid(grid) {}

  FW_DEVICE bool leads_group() const { return member == 0 && part == 0; }

  FW_DEVICE bool leads_row() const { return exists && leads_group(); }

  FW_DEVICE bool is_first_group() const { return number == 0; }

  // The CTA's number along the rows. The grid is a multiple of the parts, so it keeps to one part.
  FW_DEVICE u64 cta() const { return blockIdx.x / u64(grid.parts()); }

  template <class F>
  FW_DEVICE void each_row(F job) {
    const u64 parts = grid.parts(), jobs = grid.jobs(), rows = grid.rows;
    for (u64 at = blockIdx.x; at < jobs; at += gridDim.x) {
      const u64 wanted = at / parts * kRows + number;
      part = Column(at % parts), exists = wanted < rows, row = least(wanted, rows - 1);
      job();
      if constexpr (!Schedule::kPersistent) break;
    }
  }

  // Runs `job` on the CTA's part of the columns, if it had any rows.
  template <class F>
  FW_DEVICE void after_rows(F job) const {
    if (blockIdx.x < grid.jobs()) job(patch());
  }

  // This thread's share of the row, or of the CTA's part of it, where that is one patch.
  FW_DEVICE Patch patch() const { return patch_from(part * Grid::kAtOnce); }

  template <class F>
  FW_DEVICE void sweep(i64 count, F job) const {
    for (Column start = 0; start < Column(count); start += Grid::kAtOnce) job(patch_from(start));
  }

  template <class Kind, class T>
  static FW_DEVICE T nothing() {
    return Kind::template identity<T>();
  }

  // Reduces across each `Size` threads. All of them get the same bits.
  template <class Kind, int Size = kSize, class T>
  static FW_DEVICE T total(T own) {
    constexpr int kLanes = least(Size, kWarp), kShares = Size / kLanes;
    own = reduce_lanes<Kind, 1, kLanes>(own);
    if constexpr (kShares > 1) {
      static __shared__ T shares[kThreads / kWarp];
      if (threadIdx.x % kWarp == 0) shares[threadIdx.x / kWarp] = own;
      __syncthreads();
      const int first = threadIdx.x / Size * kShares;
      own = reduce_terms<Kind, kShares>([&](int i) { return shares[first + i]; });
      __syncthreads();
    }
    return own;
  }

  // Adds the row's terms to the partials of a column reduction.
  template <class Kind, class Own, class X>
  FW_DEVICE Own add_row(const Own& own, const X& terms) const {
    return map([&](auto sum, auto term) { return exists ? Kind::of(sum, term) : sum; }, own, terms);
  }

  // Reduces the partials of a column reduction across the CTA's groups.
  template <class Kind, class X>
  FW_DEVICE X total_of_rows(const X& partials) const {
    const auto across = [&](ElementOf<X> own) {
      static __shared__ ElementOf<X> shares[kRows][kSize];
      shares[number][member] = own;
      __syncthreads();
      own = reduce_terms<Kind>(kRows, [&](i64 i) { return shares[i][member]; });
      __syncthreads();
      return own;
    };
    if constexpr (kRows == 1) return partials;
    else return map(across, partials);
  }

  template <class Kind, int Every, class X>
  FW_DEVICE auto reduce(const Patch& at, const X& terms) const {
    return total<Kind>(at.template share<Kind, Every>(terms));
  }

  // Reduces over axes that are not the columns, such as a GEMM's partials.
  template <class Kind, int Size = kSize, class F>
  FW_DEVICE auto reduce_over(i64 count, F term) const {
    auto own = Kind::template identity<decltype(term(0))>();
#pragma unroll 4
    for (i64 at = threadIdx.x % Size; at < count; at += Size) own = Kind::of(own, term(at));
    return total<Kind, Size>(own);
  }
};

template <class Body>
struct Rows {
  using Given = Body;
  // 0 leaves the trade between registers and occupancy to the compiler.
  static constexpr int kThreads = RowGrid<Body>::kThreads, kCtasPerSm = 0;

  static FW_DEVICE void run(const Body& body) {
    ptx::follow_previous_kernel();
    ThreadGroup<typename Body::Schedule> threads({body.rows(), body.cols()});
    body.run(threads);
  }

  static Failure start(Body body, Device device) {
    const RowGrid<Body> grid = {body.rows(), body.cols()};
    // Work that all rows share is done once by each CTA, so then there should be few CTAs.
    i64 most = Body::kPersistent ? device.sm_count * 1024 / kThreads : INT32_MAX;
    if (Body::kMostCtas) most = Body::kMostCtas * grid.parts();
    return launch(&body, least(grid.jobs(), most), kThreads, 0, device);
  }
};

}  // namespace fw
