// Which tiles a block works on. The order is static: block b takes tiles b, b + blocks, and so on.
#pragma once

#include <fusewright/tiling.cuh>

namespace fw {

struct Tile {
  int batch;
  int row, row_end;  // Its first row, and the end of the matrix or the group.
  int across;        // Its number among the tiles of those rows.
  int steps;         // Along the depth. Rows outside all groups have none.
};

// The rows fall into segments: one for each matrix of a batch, or else the rows before all groups,
// those of each group, and those after. Every thread walks them for itself.
template <class Body>
class Scheduler {
  using T = Tiling<Body>;

  const Body& body;
  i64 number = i64(blockIdx.x) - gridDim.x;  // Counted from the start of the segment.
  int segment = -1, start = 0, end = 0;

  static FW_ANYWHERE int tiles_across(const Body& body) {
    return int(ceil_div(body.cols(), T::kPartCols));
  }

  FW_DEVICE int tiles_down() const { return ceil_div(greatest(end - start, 0), T::kRows); }

  FW_DEVICE bool find_segment() {
    const int batches = int(body.batches()), rows = int(body.rows());
    if constexpr (Body::kGrouped) {
      for (i64 count; number >= (count = i64(tiles_down()) * tiles_across(body)); number -= count) {
        if (++segment > batches + 1) return false;
        start = end;
        end = segment > batches ? rows : least(greatest(body.offset(segment), 0), rows);
      }
    } else {
      end = rows, segment = greatest(segment, 0);
      const i64 count = i64(tiles_down()) * tiles_across(body);
      if (number >= count * (batches - segment)) return false;
      if (number >= count) segment += int(number / count), number %= count;
    }
    return true;
  }

 public:
  Tile tile;

  FW_DEVICE explicit Scheduler(const Body& body) : body(body) {}

  static FW_ANYWHERE i64 most_tiles(const Body& body) {
    const i64 down = ceil_div(body.rows(), T::kRows);
    return (Body::kGrouped ? down + body.batches() + 1 : down * body.batches()) *
           tiles_across(body);
  }

  // Tiles go down a band of rows before they go across, so that a wave shares operands in L2.
  FW_DEVICE bool next() {
    number += gridDim.x;
    if (!find_segment()) return false;
    const u32 in_band = Body::kBand * tiles_across(body), band = u32(number / in_band);
    const u32 within = u32(number) - band * in_band;
    const u32 height = least<u32>(tiles_down() - band * Body::kBand, Body::kBand);
    const int batch = segment - Body::kGrouped;
    tile.batch = least(greatest(batch, 0), int(body.batches()) - 1);
    tile.row = start + (band * Body::kBand + within % height) * T::kRows;
    tile.row_end = end;
    tile.across = within / height;
    tile.steps = batch == tile.batch ? int(ceil_div(body.depth(), T::kDepth)) : 0;
    return true;
  }
};

}  // namespace fw
