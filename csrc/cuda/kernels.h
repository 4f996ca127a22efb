// The three kernels that run an op's steps.
#pragma once

#include "cuda/saved_state.h"
#include "cuda/tile.h"

namespace mxops {

inline constexpr int kSmallBlock = tuning::kSmallBlockWarps * kWarp;

// Numbers the grid's warps so that neighbours take neighbouring memory. Returns false for a warp
// that has nothing to do.
template <Walk walk, bool kPartsAreNeighbours, class AGeometry>
MX_DEVICE bool find_seat(const AGeometry& geometry, int warp, int busy_parts,
                         Seat<typename AGeometry::Index>& seat) {
  using Index = typename AGeometry::Index;
  const Index number = Index(block_index()) * warps_in_block() + warp;
  Index group;
  if (walk == Walk::kShortRows) {
    group = number;
    seat.part = 0;
  } else if (kPartsAreNeighbours ||
             (walk == Walk::kElements && geometry.team.lane_step == 1 && geometry.team.lanes > 1)) {
    group = geometry.parts.divide(number);
    seat.part = number - group * geometry.parts.value;
  } else {
    seat.part = geometry.row_groups.divide(number);
    group = number - seat.part * geometry.row_groups.value;
  }
  if ((group >= geometry.row_groups.value) | (seat.part >= busy_parts)) return false;

  const TeamShape& team = geometry.team;
  const int lane = lane_index();
  if (walk == Walk::kLongRows) {
    seat.row = group;
    seat.lane = lane;
  } else if (walk == Walk::kColumns) {
    seat.row = group * kWarp + lane;
    seat.lane = 0;
  } else if (walk == Walk::kShortRows || team.lane_step == 1) {
    seat.row = (group << team.row_shift) + (lane >> team.lane_shift);
    seat.lane = lane & (team.lanes - 1);
  } else {
    seat.row = (group << team.row_shift) + (lane & (team.lane_step - 1));
    seat.lane = lane >> team.row_shift;
  }
  seat.exists = walk == Walk::kLongRows || seat.row < geometry.row_count;
  if (!seat.exists) seat.row = geometry.row_count - 1;
  seat.limit = geometry.size;
  return true;
}

// The team holds its rows in registers from start to finish, and so reads them once.
template <class AnOp, class Fragment>
struct ResidentKernel {
  static constexpr Walk kWalk = Fragment::kShape.walk;
  static constexpr bool kSpansWarps = kWalk != Walk::kShortRows;
  static constexpr int kMostThreads = kSpansWarps ? most_warps(kWalk) * kWarp : kSmallBlock;
  static constexpr int kBlocksToFit = tuning::kWarpsToFit * kWarp / kMostThreads;
  using ATeam = Team<kWalk, kSpansWarps>;

  AnOp op;
  typename Fragment::AGeometry geometry;

  static constexpr int shared_bytes(const LaunchPlan& plan) {
    return plan.block_warps() * Fragment::kStagingBytes + ATeam::shared_bytes(plan.team);
  }

  MX_DEVICE void operator()(char* shared) const {
    const int warp = warp_index();
    Seat<int> seat;
    if (!find_seat<kWalk, true>(geometry, warp, kSpansWarps ? geometry.team.busy_warps : 1, seat))
      return;
    const ATeam team(geometry.team, warp, seat.part,
                     shared + warps_in_block() * Fragment::kStagingBytes);
    if (kSpansWarps) team.announce();
    ChunkTile<AnOp, Fragment, ATeam, true> tile(geometry, seat, team,
                                                shared + warp * Fragment::kStagingBytes);
    op.begin(tile);
    tile.enter_segment(0);
    tile.load_piece(seat.part);
    if (kSpansWarps) team.await_others();
    if (op.scans()) op.scan(tile);
    op.finish(tile);
    if constexpr (kHasMap<AnOp>) op.map(tile);
  }
};

// Where a row has several parts, one launch scans them, CombineKernel merges and finishes their
// states, and another launch maps.
enum class Phase { kAll, kScan, kMap };

template <class AnOp>
inline constexpr bool kHasSmallState =
    sizeof(typename AnOp::template Row<typename AnOp::Scalar>) <= tuning::kSmallStateBytes;

// Fewer warps leave each thread more registers.
template <class AnOp, class Fragment>
constexpr int warps_to_fit() {
  if (sizeof(typename AnOp::Scalar) == 8) return tuning::kWideWarpsToFit;
  return Fragment::kIsTyped && kHasSmallState<AnOp> ? tuning::kWarpsToFit
                                                    : tuning::kGeneralWarpsToFit;
}

// Each warp works alone, through one part of its rows, a chunk at a time.
template <class AnOp, class Fragment>
struct StreamKernel {
  static constexpr Walk kWalk = Fragment::kShape.walk;
  static constexpr int kMostThreads = kSmallBlock;
  static constexpr int kBlocksToFit = warps_to_fit<AnOp, Fragment>() / tuning::kSmallBlockWarps;
  using Index = typename Fragment::AGeometry::Index;
  using Row = typename AnOp::template Row<typename AnOp::Scalar>;
  using ATeam = Team<kWalk, false>;
  // A warp that merges has every lane do the same work, and merging exponentials is a lot of it.
  // So such an op saves each chunk's state, for CombineKernel to merge with a thread to each.
  static constexpr bool kSavesChunks =
      kWalk == Walk::kLongRows && AnOp::kEffort == kHeavy && !kHasMap<AnOp>;

  static int64_t states_in_row(const LaunchPlan& plan) {
    return kSavesChunks ? plan.chunks : plan.parts;
  }

  AnOp op;
  typename Fragment::AGeometry geometry;
  Phase phase = Phase::kAll;
  SavedState<AnOp>* states = nullptr;  // by row. Combining leaves the finished state in its first.

  static int shared_bytes(const LaunchPlan& plan) {
    return plan.block_warps() * Fragment::kStagingBytes;
  }

  MX_DEVICE void operator()(char* shared) const {
    const int warp = warp_index();
    Seat<Index> seat;
    if (!find_seat<kWalk, kWalk == Walk::kLongRows>(geometry, warp, geometry.parts.value, seat))
      return;
    ChunkTile<AnOp, Fragment, ATeam, false> tile(geometry, seat, {geometry.team, warp, 0, nullptr},
                                                 shared + warp * Fragment::kStagingBytes);
    const Index first = seat.part * geometry.chunks_in_part;
    const Index end = first + geometry.chunks_in_part < geometry.chunks
                          ? first + geometry.chunks_in_part
                          : geometry.chunks;
    const auto each_chunk = [&](auto use) MX_LAMBDA {
      Index piece = geometry.pieces.value;
      MX_KEEP_ROLLED for (Index chunk = first; chunk < end; ++chunk, ++piece) {
        if (piece == geometry.pieces.value) {
          const Index segment = geometry.pieces.divide(chunk);
          piece = chunk - segment * geometry.pieces.value;
          tile.enter_segment(segment);
        }
        tile.load_piece(piece);
        use(chunk);
      }
    };
    const auto saved = [&](Index number) MX_LAMBDA -> SavedState<AnOp>& {
      const Index in_row = kSavesChunks ? geometry.chunks : geometry.parts.value;
      return states[int64_t{seat.row} * in_row + number];
    };
    const auto save = [&](Index number) MX_LAMBDA {
      if (seat.exists && seat.lane == 0) saved(number).store(tile.row);
    };

    op.begin(tile);
    if constexpr (kSavesChunks) {
      each_chunk([&](Index chunk) MX_LAMBDA {
        op.scan(tile);
        save(chunk);
      });
    } else if (kHasMap<AnOp> && phase == Phase::kMap) {
      tile.row = saved(0).load();
    } else {
      if (op.scans()) {
        each_chunk([&](Index chunk) MX_LAMBDA {
          const Row earlier = tile.row;
          op.scan(tile);
          if (chunk != first) op.merge(tile.row, earlier);
        });
      }
      if (phase == Phase::kScan) return save(seat.part);
      op.finish(tile);
    }
    if constexpr (kHasMap<AnOp>) each_chunk([&](Index) MX_LAMBDA { op.map(tile); });
  }
};

// Its plan gives a row a power of two of threads, and no more than there are parts.
template <class AnOp>
struct CombineKernel {
  static constexpr int kMostThreads = tuning::kCombineWarps * kWarp, kBlocksToFit = 1;
  using AGeometry = Geometry<OperandsOf<AnOp>, /*kIsLean=*/false>;
  using Row = typename AnOp::template Row<typename AnOp::Scalar>;
  using ATeam = Team<Walk::kElements, true, sizeof(Row)>;

  AnOp op;
  AGeometry geometry;
  SavedState<AnOp>* states;
  int parts;

  static int shared_bytes(const LaunchPlan& plan) { return ATeam::shared_bytes(plan.team); }

  MX_DEVICE void operator()(char* shared) const {
    const int warp = warp_index();
    Seat<int64_t> seat;
    if (!find_seat<Walk::kElements, true>(geometry, warp, geometry.team.warps, seat)) return;
    const auto merge = [this](Row a, const Row& b) MX_LAMBDA {
      op.merge(a, b);
      return a;
    };
    SavedState<AnOp>* const row_states = states + seat.row * parts;
    const int threads = geometry.team.lanes * geometry.team.warps;
    const int first = seat.part * kWarp + seat.lane;
    RowTile<AnOp, AGeometry> tile(geometry, seat);
    tile.row = row_states[first].load();
    MX_KEEP_ROLLED for (int part = first + threads; part < parts; part += threads) {
      tile.row = merge(tile.row, row_states[part].load());
    }
    tile.row = ATeam(geometry.team, warp, seat.part, shared).merge(tile.row, tile.row, merge);
    op.finish(tile);
    sync_warp();  // a shadow reads the last row's states too
    if (kHasMap<AnOp> && seat.exists && first == 0) row_states[0].store(tile.row);
  }
};

}  // namespace mxops
