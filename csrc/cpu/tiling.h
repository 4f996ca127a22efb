// The CPU's choice of strategy: which way vectors run, and how a problem is cut into tiles.
#pragma once

#include "core/problem.h"

namespace mxops {

// The most that one tile holds in its compute type, which bounds the scratch.
inline constexpr int64_t kMaxTileBytes = 1 << 20;
inline constexpr int64_t kRowStateBytes = 128 << 10;
inline constexpr int64_t kMaxTileRows = 2048;
inline constexpr int64_t kShortRow = 32;  // below this, rows may be transposed into lanes

struct OpTraits {
  int scalar_bytes, width;
  int row_bytes;  // state of one row
  bool rereads;
  bool scans_then_maps;
  bool runs_in_registers;
  int first_output_slot, first_row_slot;
  bool is_heavy;
};

// A tile is `tile_rows` consecutive rows along `row_axis`. Its elements come in chunks of
// `chunk_size` along `axis`, and the chunks are grouped into `parts` that threads can share out.
// Everything that fixes the order of a sum depends on the shape alone, never on the thread count.
struct Tiling {
  bool along;         // vectors run along a row; otherwise each lane is a row of its own
  bool in_registers;  // across, a whole op on one vector of short rows at a time
  int width;          // lanes in a vector
  int axis, row_axis;
  int64_t tile_rows, row_blocks, tiles;
  int64_t chunk_size, pieces, chunks;  // pieces: chunks along `axis`
  int64_t parts;
  bool prefetches;  // across, the runs of neighbours are too short for the hardware to follow
  bool worth_threads;
  bool shares_parts;  // there are too few tiles to keep every thread busy

  // The axis that a vector's lanes run along.
  int lane_axis() const { return along ? axis : row_axis; }
  int64_t first_chunk(int64_t part) const { return part * chunks / parts; }
};

Tiling plan_tiling(const Problem& problem, const OpTraits& op);

}  // namespace mxops
