// The tile scheduler. Its order is static: CTA c takes tiles c, c + gridDim.x, and so on.
#pragma once

#include <fusewright/tiling.cuh>

namespace fw {

struct Tile {
  int batch;
  int row, row_end;  // The tile's first row, and the end of the matrix or the group.
  int across;        // The tile's number among the tiles of those rows.
  int steps;         // Pipeline stages along K. Rows outside all groups have none.
};

// The rows fall into ranges: one for each matrix of a batch, or else the rows before all groups,
// those of each group, and those after. Every thread walks them for itself.
template <class Body>
class Scheduler {
  using T = Tiling<Body>;

  const Body& body;
  i64 number = i64(blockIdx.x) - gridDim.x;  // Counted from the start of the range.
  int range = -1, start = 0, end = 0;

  static FW_ANYWHERE int tiles_across(const Body& body) {
    return int(ceil_div(body.n(), T::kPartN));
  }

  FW_DEVICE int tiles_down() const { return ceil_div(greatest(end - start, 0), T::kM); }

  FW_DEVICE bool find_range() {
    const int batches = int(body.batches()), rows = int(body.m());
    if constexpr (Body::kGrouped) {
      for (i64 count; number >= (count = i64(tiles_down()) * tiles_across(body)); number -= count) {
        if (++range > batches + 1) return false;
        start = end;
        end = range > batches ? rows : least(greatest(body.offset(range), 0), rows);
      }
    } else {
      end = rows, range = greatest(range, 0);
      const i64 count = i64(tiles_down()) * tiles_across(body);
      if (number >= count * (batches - range)) return false;
      if (number >= count) range += int(number / count), number %= count;
    }
    return true;
  }

 public:
  Tile tile;

  FW_DEVICE explicit Scheduler(const Body& body) : body(body) {}

  static FW_ANYWHERE i64 most_tiles(const Body& body) {
    const i64 down = ceil_div(body.m(), T::kM);
    return (Body::kGrouped ? down + body.batches() + 1 : down * body.batches()) *
           tiles_across(body);
  }

  // Tiles go down a raster group before they go across, so that a wave shares operands in L2.
  FW_DEVICE bool next() {
    number += gridDim.x;
    if (!find_range()) return false;
    const u32 in_raster = Body::kRasterGroup * tiles_across(body), raster = u32(number / in_raster);
    const u32 within = u32(number) - raster * in_raster;
    const u32 height = least<u32>(tiles_down() - raster * Body::kRasterGroup, Body::kRasterGroup);
    const int batch = Body::kGrouped ? range - 1 : range;
    tile.batch = least(greatest(batch, 0), int(body.batches()) - 1);
    tile.row = start + (raster * Body::kRasterGroup + within % height) * T::kM;
    tile.row_end = end;
    tile.across = within / height;
    tile.steps = batch == tile.batch ? int(ceil_div(body.k(), T::kTileK)) : 0;
    return true;
  }
};

}  // namespace fw
