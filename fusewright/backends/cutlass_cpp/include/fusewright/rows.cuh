// The row skeleton: a group of threads takes a row in chunks of neighbouring columns.
//
// A row that reductions tie together stays in registers if it fits, and is otherwise read once for
// each pass. Any other row is cut into parts, which go to different CTAs.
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
  const int member = Schedule::kTransposed ? threadIdx.x / kRows : threadIdx.x % kSize;
  const int number = Schedule::kTransposed ? threadIdx.x % kRows : threadIdx.x / kSize;
  Column part = 0;

  // Reduces across the group. Every member gets the same bits.
  template <class Kind, class T>
  FW_DEVICE T total(T own) const {
    constexpr int kLanes = Schedule::kTransposed ? 1 : least(kSize, kWarp),
                  kShares = kSize / kLanes;
    own = reduce_lanes<Kind, 1, kLanes>(own);
    if constexpr (kShares > 1) {
      __shared__ T shares[kShares][kRows];
      if (member % kLanes == 0) shares[member / kLanes][number] = own;
      __syncthreads();
      own = reduce_terms<Kind, kShares>([&](int i) { return shares[i][number]; });
      __syncthreads();
    }
    return own;
  }

  FW_DEVICE RowPatch<Schedule> patch_from(Column start) const {
    return {{}, Column(start + member * Schedule::kChunk), Column(grid.cols)};
  }

 public:
  const Spread<Grid::kThreads> spread = {};

  u64 row = 0;
  // A group past the last row repeats it, and must store nothing.
  bool exists = true;

  FW_DEVICE explicit ThreadGroup(Grid grid) : grid(grid) {}

  FW_DEVICE bool leads_launch() const { return blockIdx.x == 0 && threadIdx.x == 0; }

  FW_DEVICE bool leads_row() const { return exists && member == 0 && part == 0; }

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

  // This thread's share of the row, or of the CTA's part of it, where that is one patch.
  FW_DEVICE RowPatch<Schedule> patch() const { return patch_from(part * Grid::kAtOnce); }

  template <class F>
  FW_DEVICE void pass(F job) const {
    for (Column start = 0; start < Column(grid.cols); start += Grid::kAtOnce) {
      job(patch_from(start));
    }
  }

  template <class Kind, int Every, class X>
  FW_DEVICE auto reduce(const RowPatch<Schedule>& at, const X& terms) const {
    return total<Kind>(at.template share<Kind, Every>(terms));
  }

  template <class Kind, int Every, class F>
  FW_DEVICE auto reduce_pass(F terms) const {
    auto own = Kind::template identity<ElementOf<decltype(terms(patch()))>>();
    pass([&](RowPatch<Schedule> at) {
      own = Kind::of(own, at.template share<Kind, Every>(terms(at)));
    });
    return total<Kind>(own);
  }

  // Reduces over axes that are not the columns, such as a GEMM's partials.
  template <class Kind, class F>
  FW_DEVICE auto reduce_over(i64 count, F term) const {
    auto own = Kind::template identity<decltype(term(0))>();
#pragma unroll 4
    for (i64 at = member; at < count; at += kSize) own = Kind::of(own, term(at));
    return total<Kind>(own);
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
    // Work that all rows share is done once by each CTA, so then there should be few CTAs.
    const i64 most = Body::kPersistent ? device.sm_count * 1024 / kThreads : INT32_MAX;
    const i64 jobs = RowGrid<Body>{body.rows(), body.cols()}.jobs();
    return launch(&body, least(jobs, most), kThreads, 0, device);
  }
};

}  // namespace fw
