#include "cpu/tiling.h"

#include <algorithm>
#include <bit>

#include "cpu/runtime.h"

namespace mxops {
namespace {

constexpr int64_t kTileBytes = 256 << 10;    // a tile that stays in L2 between passes
constexpr int64_t kRereadBytes = 16 << 10;   // of one operand that stays in L1 between passes
constexpr int64_t kL1Bytes = 32 << 10;       // of all of them
constexpr int64_t kChunkBytes = 32 << 10;    // of a long row
constexpr int64_t kStreamBytes = 128 << 10;  // a tile that is read once
constexpr int64_t kMinRunBytes = 256;        // of neighbouring rows, for whole cache lines
constexpr int64_t kGoodRunBytes = 1024;      // enough for the hardware prefetcher to help
constexpr int64_t kTinyTile = 40;            // elements
constexpr int64_t kCacheWays = 8;            // lines a power of two apart that L1 holds at once
constexpr int64_t kSmallTile = 768;          // elements
constexpr int64_t kCrowdingBytes = 2048;     // lines this far apart share two of L1's sets
constexpr int64_t kMaxRereadColumn = 12;  // with more lines, an op's streams overrun the prefetcher
constexpr int64_t kLongRunBytes = 2048;   // enough for it to do without help
constexpr int64_t kPageBytes = 4096;      // where it stops in any case
constexpr int64_t kCachedBytes = 24 << 20;  // of a whole problem that stays in the last cache
constexpr int64_t kFollowedLines = 64;      // about as many streams as it follows
constexpr int64_t kMaxChunkLines = 2048;
constexpr int64_t kMaxParts = 32, kMinPartElements = 4096, kMinPartLines = 32;
constexpr int64_t kTilesPerThread = 8;  // from here, an uneven share no longer shows
constexpr int64_t kMinParallelWork = 1 << 17;

int longest_axis(const Problem& problem, int begin, int end) {
  return std::max_element(problem.size + begin, problem.size + end) - problem.size;
}

// Along, in elements. Interleaved rows that are taken apart touch each cache line several times.
int64_t smallest_tile(const Problem& problem, const OpTraits& op) {
  if (problem.rows_are_innermost()) return kSmallTile;
  const bool writes_elements = op.first_row_slot > op.first_output_slot;
  return writes_elements ? kSmallTile / 4 : kSmallTile / 2;
}

void choose_axes(const Problem& problem, const OpTraits& op, Tiling& tiling) {
  const int longest = longest_axis(problem, 0, problem.reduced);
  const int widest = longest_axis(problem, problem.reduced, problem.axes);
  const int64_t neighbours = problem.size[problem.reduced];
  // Below this, setting up each tile costs more than gathering rows from further apart.
  const bool tiny =
      neighbours * problem.size[longest] < kTinyTile && problem.size[widest] >= kTinyTile;
  const bool many_neighbours = neighbours >= op.width && !tiny;
  const bool rows_innermost = problem.rows_are_innermost();
  tiling.axis = 0;
  tiling.row_axis = problem.reduced;
  if (!rows_innermost && many_neighbours) {
    tiling.along = false;
    if (problem.size[0] < 8) tiling.axis = longest;
  } else if (problem.size[0] >= kShortRow) {
    tiling.along = true;
    if (neighbours * problem.size[0] < smallest_tile(problem, op)) tiling.row_axis = widest;
  } else if (problem.size[widest] < op.width && problem.size[longest] >= kShortRow) {
    tiling.along = true;
    tiling.axis = longest;
  } else {
    tiling.along = false;
    if (!many_neighbours) tiling.row_axis = widest;
  }
}

// Read once and in place, a chunk need not fit in cache, and longer ones merge less often.
bool streams(const Problem& problem, const OpTraits& op, const Tiling& tiling) {
  return !op.rereads && problem.stride(kFirstInputSlot, tiling.lane_axis()) == 1;
}

// The largest tile for which it pays to keep rows whole. Spilling from L2 costs less than a second
// round of exponentials.
int64_t whole_row_bytes(const OpTraits& op) { return op.is_heavy ? kMaxTileBytes : kTileBytes; }

// What one element of a tile takes up in the cache.
int64_t footprint(const Problem& problem, const OpTraits& op) {
  int64_t bytes = op.is_heavy ? op.scalar_bytes : 0;  // the stash
  for (int slot = kFirstInputSlot; slot < op.first_row_slot; ++slot) {
    if (problem.has(slot)) bytes += size_of(problem.operand[slot].dtype);
  }
  return bytes;
}

void size_along(const Problem& problem, const OpTraits& op, Tiling& tiling) {
  const int64_t size = problem.size[tiling.axis], rows = problem.size[tiling.row_axis];
  // Interleaved rows share cache lines, so a tile takes them all.
  const int64_t together = problem.rows_are_innermost() ? 1 : std::min<int64_t>(rows, op.width);
  const int64_t bytes = op.scalar_bytes * together;
  const bool whole = op.scans_then_maps && size * bytes <= whole_row_bytes(op);
  const int64_t share = size * bytes / kMaxParts / kChunkBytes * kChunkBytes;
  const int64_t chunk_bytes =
      streams(problem, op, tiling) ? std::clamp(share, 2 * kChunkBytes, kTileBytes) : kChunkBytes;
  tiling.chunk_size = whole ? size : std::min(size, chunk_bytes / bytes);

  const int64_t budget =
      op.rereads ? kL1Bytes / footprint(problem, op) : kStreamBytes / op.scalar_bytes;
  tiling.tile_rows = std::max(together, budget / tiling.chunk_size);
  for (int slot = kMaskSlot; slot < op.first_output_slot; ++slot) {
    if (slot == kPositionSlot || slot == kFirstInputSlot) continue;
    if (problem.stride(slot, tiling.row_axis) == 1 && problem.stride(slot, tiling.axis) > 1) {
      // Laid out the other way. More rows leave the order of every sum as it is.
      const int64_t most = kMaxTileBytes / op.scalar_bytes / tiling.chunk_size;
      tiling.tile_rows = std::max(tiling.tile_rows, std::min<int64_t>(most, 2 * op.width));
    }
  }
}

// Whether one vector of rows can be walked to its end, in place, before the next one starts.
bool is_column_cached(const Problem& problem, const OpTraits& op, const Tiling& tiling) {
  const int64_t size = problem.size[tiling.axis];
  const int64_t pitch = problem.stride(kFirstInputSlot, tiling.axis) *
                        size_of(problem.operand[kFirstInputSlot].dtype);
  if (size <= kCacheWays) return true;
  return op.runs_in_registers && pitch % kCrowdingBytes != 0 &&
         (!op.rereads || size <= kMaxRereadColumn);
}

// How many neighbouring rows are worth reading together. Memory takes longer runs than a cache.
int64_t wanted_neighbours(const Problem& problem, const OpTraits& op) {
  const int64_t bytes = problem.row_count * problem.row_size * footprint(problem, op);
  return (bytes <= kCachedBytes ? kGoodRunBytes : kPageBytes) / op.scalar_bytes;
}

// Long runs and few merges gain more here than staying in L2 does, so tiles take all the room.
void size_across(const Problem& problem, const OpTraits& op, int64_t max_rows, Tiling& tiling) {
  const int64_t size = std::max<int64_t>(1, problem.size[tiling.axis]);
  const int64_t rows = round_up<int64_t>(problem.size[tiling.row_axis], op.width);
  const int64_t capacity = kMaxTileBytes / op.scalar_bytes;
  // Threads can only share a few long rows by chunks, unless the whole of them is small.
  const int64_t least_rows = (op.is_heavy ? kMinRunBytes : kPageBytes) / op.scalar_bytes;
  const bool fits_whole =
      size * least_rows <= capacity || size * rows * op.scalar_bytes <= kTileBytes;
  const bool staged = problem.rows_are_innermost() || tiling.row_axis != problem.reduced;
  if (size < kShortRow && (staged || is_column_cached(problem, op, tiling))) {
    tiling.chunk_size = size;
    tiling.in_registers = op.runs_in_registers && problem.row_size == problem.size[tiling.axis];
    // Row states in memory outweigh the data, and both should stay in L1.
    tiling.tile_rows =
        kRereadBytes /
        (tiling.in_registers ? size * op.scalar_bytes : 2 * size * op.scalar_bytes + op.row_bytes);
  } else if (op.scans_then_maps && fits_whole) {
    tiling.chunk_size = size;
    const int64_t wanted =
        std::max(kRereadBytes / size / op.scalar_bytes, wanted_neighbours(problem, op));
    // Padding could add more than half to some other counts, and overrun the buffers.
    const int64_t fitting = std::bit_floor(uint64_t(capacity / size));
    tiling.tile_rows = std::min(wanted, fitting);
  } else {
    const int64_t wanted = op.is_heavy ? kGoodRunBytes / op.scalar_bytes : max_rows;
    tiling.tile_rows = std::min({rows, max_rows, wanted});
    tiling.chunk_size = std::min({size, capacity / tiling.tile_rows, kMaxChunkLines});
  }
}

// Evens out the blocks of rows, and makes enough of them for the threads where it can.
void balance_rows(const Problem& problem, const OpTraits& op, int threads, Tiling& tiling) {
  const int64_t rows = problem.size[tiling.row_axis], others = problem.row_count / rows;
  const int64_t unit = tiling.along && tiling.tile_rows < op.width ? 1 : op.width;
  int64_t blocks = ceil_div(rows, std::max(unit, tiling.tile_rows / unit * unit));
  if (tiling.parts == 1 && blocks * others < kTilesPerThread * threads) {
    blocks = ceil_div(ceil_div<int64_t>(blocks * others, threads) * threads, others);
  }
  blocks = std::max(blocks, threads / (others * tiling.parts));
  const int64_t even = ceil_div(rows, blocks);
  tiling.tile_rows = tiling.along && even < op.width ? even : ceil_div(even, unit) * unit;
  tiling.row_blocks = ceil_div(rows, tiling.tile_rows);
  tiling.tiles = tiling.row_blocks * others;
}

// In units of one float that is read once and in place.
double estimate_work(const Problem& problem, const OpTraits& op, const Tiling& tiling) {
  const int effort = op.rereads ? 8 : streams(problem, op, tiling) ? 1 : 4;
  const double per_element = effort * op.scalar_bytes / 4;
  return problem.row_count * (problem.row_size * per_element + 16);
}

}  // namespace

Tiling plan_tiling(const Problem& problem, const OpTraits& op) {
  Tiling tiling{};
  tiling.width = op.width;
  choose_axes(problem, op, tiling);
  const int64_t max_rows = std::min(kMaxTileRows, kRowStateBytes / op.row_bytes / 64 * 64);
  if (tiling.along) {
    size_along(problem, op, tiling);
  } else {
    size_across(problem, op, max_rows, tiling);
  }
  tiling.tile_rows = std::min(tiling.tile_rows, tiling.in_registers ? kMaxTileRows : max_rows);

  // A chunk along a row must fill a vector, so the last one absorbs a shorter remainder.
  const int64_t size = problem.size[tiling.axis];
  tiling.pieces =
      std::max<int64_t>(1, ceil_div(size - (tiling.along ? op.width - 1 : 0), tiling.chunk_size));
  tiling.chunks = size == 0 ? 1 : tiling.pieces * (problem.row_size / size);
  const int64_t chunks_per_part =
      ceil_div<int64_t>(tiling.along ? kMinPartElements : kMinPartLines, tiling.chunk_size);
  tiling.parts = std::clamp<int64_t>(tiling.chunks / chunks_per_part, 1, kMaxParts);

  tiling.worth_threads = estimate_work(problem, op, tiling) >= kMinParallelWork;
  const int threads = tiling.worth_threads ? thread_count() : 1;
  balance_rows(problem, op, threads, tiling);
  const int64_t run_bytes = tiling.tile_rows * size_of(problem.operand[kFirstInputSlot].dtype);
  tiling.prefetches = tiling.row_blocks > 1 && run_bytes < kLongRunBytes && size > kFollowedLines;
  tiling.shares_parts =
      tiling.parts > 1 && tiling.tiles < kTilesPerThread * threads && tiling.tiles % threads != 0;
  return tiling;
}

}  // namespace mxops
