// The GPU's choice of strategy: how many threads share a row, and whether it stays in registers.
#pragma once

#include <algorithm>
#include <bit>

#include "core/problem.h"

namespace mxops {

inline constexpr int kWarp = 32;
inline constexpr int kPacket = 8;  // elements that a thread moves together: 16 bytes of float16
inline constexpr int kResidentThreads = 512, kStreamThreads = 256, kSmallBlock = 128;
inline constexpr int kMaxCluster = 16;
inline constexpr int64_t kBusyGrid = 1024;  // blocks that fill any current GPU

// A block holds `rows` rows, each shared by `lanes` threads; both are powers of two.
//   along    a row's lanes are neighbouring threads, and each moves whole packets
//   across   neighbouring threads take neighbouring rows, one element at a time
// A resident row is held in registers by its lanes in `cluster` blocks, and read once. Any other
// row is streamed: its `chunks` are shared among `parts` blocks, scanned, and read again to map.
struct LaunchPlan {
  bool along, resident;
  bool peels;  // packets start at 16-byte boundaries, which rows may not
  int axis;
  int lanes, rows, cluster;
  int64_t row_blocks;
  int64_t pieces, chunks;  // pieces: chunks along `axis`
  int64_t parts;

  MX_INLINE int threads() const { return lanes * rows; }
  MX_INLINE int64_t first_chunk(int64_t part) const { return part * chunks / parts; }
};

struct KernelTraits {
  int per_thread;  // elements
  bool scans, maps;
};

inline int power_of_two_for(int64_t count, int64_t most) {
  return std::bit_ceil(uint64_t(std::clamp<int64_t>(count, 1, most)));
}

inline bool rows_are_aligned(const Problem& problem) {
  const Operand& input = problem.operand[kInput];
  bool aligned =
      reinterpret_cast<uintptr_t>(input.data) % 16 == 0 && problem.size[0] % kPacket == 0;
  for (int axis = 1; axis < problem.axes; ++axis)
    aligned &= input.stride[axis] * size_of(input.dtype) % 16 == 0;
  return aligned;
}

// `largest_cluster()` is only called for rows that need one.
template <class F>
LaunchPlan plan_launch(const Problem& problem, const KernelTraits& op, F largest_cluster) {
  LaunchPlan plan{};
  plan.along = problem.rows_are_innermost();
  if (plan.along && problem.reduced > 1 && problem.size[0] < kPacket) plan.along = false;
  if (!plan.along)
    plan.axis = std::max_element(problem.size, problem.size + problem.reduced) - problem.size;
  plan.peels = plan.along && problem.stride(kInput, 0) == 1 && !rows_are_aligned(problem);
  const int64_t size = problem.size[plan.axis], segments = size ? problem.row_size / size : 1;
  const int64_t wanted = ceil_div<int64_t>(size + (plan.peels ? kPacket - 1 : 0), op.per_thread);
  const int neighbours = plan.along ? 1 : power_of_two_for(problem.size[problem.reduced], kWarp);

  plan.cluster = 1;
  if (op.scans && op.maps && segments == 1) {
    // Half-size blocks overlap better, so a long row takes more of them while clusters allow.
    const bool long_row = plan.along && wanted > kResidentThreads / 2;
    const int most =
        long_row ? std::bit_floor(unsigned(std::clamp(largest_cluster(), 1, kMaxCluster))) : 1;
    plan.resident = wanted * neighbours <= int64_t{kResidentThreads} * most;
    if (plan.resident)
      plan.cluster = power_of_two_for(ceil_div<int64_t>(wanted, kResidentThreads / 2), most);
  }
  const int most_lanes = plan.resident ? kResidentThreads
                         : plan.along  ? kSmallBlock
                                       : kStreamThreads / neighbours;
  plan.lanes = power_of_two_for(ceil_div<int64_t>(wanted, plan.cluster), most_lanes);
  plan.rows = std::max(neighbours, kSmallBlock / plan.lanes);
  plan.row_blocks = ceil_div<int64_t>(problem.row_count, plan.rows);
  plan.pieces = std::max<int64_t>(1, ceil_div<int64_t>(wanted, plan.lanes * plan.cluster));
  plan.chunks = plan.pieces * segments;

  // A softmax row's bits must not depend on how many rows there are.
  const bool by_row_alone = plan.along && op.scans && op.maps;
  const int64_t parts = by_row_alone ? plan.chunks / 4 : ceil_div(kBusyGrid, plan.row_blocks);
  plan.parts = std::clamp<int64_t>(parts, 1, std::min(plan.chunks, kBusyGrid));
  return plan;
}

}  // namespace mxops
