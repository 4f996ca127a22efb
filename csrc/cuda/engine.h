// Runs an op on the GPU: one kernel for resident rows; otherwise scan, combine and map.
#pragma once

#include "cuda/tile.h"
#include "ops/list.h"

namespace mxops {

template <class AnOp>
struct KernelArguments {
  using Row = typename AnOp::template Row<typename AnOp::Scalar>;
  // The register limit, given as the threads that must fit on a multiprocessor: 512 allows 128.
  static constexpr int kThreadsToFit = sizeof(typename AnOp::Scalar) == 4 ? 512 : kStreamThreads;

  AnOp op;
  Problem problem;
  LaunchPlan plan;
  Row* partial;  // [row][part]; combining leaves the finished state in part 0
};

// The largest value that a pass merges.
template <class AnOp>
inline constexpr int kTotalBytes = sizeof(typename Sums<typename AnOp::Scalar, 2>::Total);

// Ops that fit in 80 registers without spilling, so that three resident blocks share a
// multiprocessor and one can load while another computes.
template <class AnOp>
inline constexpr bool kIsLean = false;
template <bool kLog>
inline constexpr bool kIsLean<Softmax<float, kLog>> = true;
template <bool kLog, bool kExp>
inline constexpr bool kIsLean<SoftmaxGrad<float, kLog, kExp>> = true;

template <class AnOp, bool kAlong>
struct ResidentKernel : KernelArguments<AnOp> {
  static constexpr int kThreadsToFit = kAlong && kIsLean<AnOp> ? 768 : kResidentThreads;
  int half_bytes;

  MX_DEVICE void operator()(int64_t block, char* shared) const {
    const LaunchPlan& plan = this->plan;
    const Team<kAlong> team(plan, block & (plan.cluster - 1), shared, half_bytes);
    CudaTile<AnOp, kAlong, true> tile(this->problem, plan, team,
                                      plan.cluster > 1 ? block / plan.cluster : block);
    this->op.begin(tile);
    tile.seek_chunk(0);
    this->op.scan(tile);
    this->op.finish(tile);
    this->op.map(tile);
    tile.store_output();
    tile.team.leave();
  }
};

template <class AnOp, bool kAlong>
struct ScanKernel : KernelArguments<AnOp> {
  MX_DEVICE void operator()(int64_t block, char* shared) const {
    const auto& [op, problem, plan, partial] = static_cast<const KernelArguments<AnOp>&>(*this);
    const int64_t part = block / plan.row_blocks;
    CudaTile<AnOp, kAlong, false> tile(problem, plan, {plan, 0, shared, 0},
                                       block - part * plan.row_blocks);
    op.begin(tile);
    auto total = tile.row;
    const int64_t first = plan.first_chunk(part), end = plan.first_chunk(part + 1);
    for (int64_t chunk = first; chunk < end; ++chunk) {
      tile.seek_chunk(chunk);
      op.scan(tile);
      chunk == first ? void(total = tile.row) : op.merge(total, tile.row);
    }
    tile.row =
        tile.team.merge(total, [this](auto& a, const auto& b) MX_LAMBDA { this->op.merge(a, b); });
    if (!AnOp::kHasMap && !partial) return op.finish(tile);
    if (tile.leads()) partial[tile.row_index * plan.parts + part] = tile.row;
  }
};

// Its own plan gives each row `lanes` threads, no more than there are parts.
template <class AnOp>
struct CombineKernel : KernelArguments<AnOp> {
  MX_DEVICE void operator()(int64_t block, char* shared) const {
    const auto& [op, problem, plan, partial] = static_cast<const KernelArguments<AnOp>&>(*this);
    CudaTile<AnOp, true, false> tile(problem, plan, {plan, 0, shared, 0}, block);
    auto* const parts = partial + tile.row_index * plan.parts;
    if (tile.exists()) {
      tile.row = parts[tile.team.lane()];
      for (int64_t i = tile.team.lane() + plan.lanes; i < plan.parts; i += plan.lanes)
        op.merge(tile.row, parts[i]);
    }
    tile.row = tile.team.merge(tile.row,
                               [this](auto& a, const auto& b) MX_LAMBDA { this->op.merge(a, b); });
    op.finish(tile);
    if (AnOp::kHasMap && tile.leads()) parts[0] = tile.row;
  }
};

// One block for each chunk of each block of rows.
template <class AnOp, bool kAlong>
struct MapKernel : KernelArguments<AnOp> {
  MX_DEVICE void operator()(int64_t block, char* shared) const {
    const auto& [op, problem, plan, partial] = static_cast<const KernelArguments<AnOp>&>(*this);
    // Neighbouring blocks take neighbouring memory.
    const int64_t inner = kAlong ? plan.chunks : plan.row_blocks, slow = block / inner,
                  fast = block - slow * inner;
    CudaTile<AnOp, kAlong, false> tile(problem, plan, {plan, 0, shared, 0}, kAlong ? slow : fast);
    op.begin(tile);
    if (partial) {
      tile.row = partial[tile.row_index * plan.parts];
    } else {
      op.finish(tile);
    }
    tile.seek_chunk(kAlong ? fast : slow);
    op.map(tile);
    tile.store_output();
  }
};

template <class Body>
void launch(const Body& body, int64_t blocks, size_t shared_bytes) {
  static_assert(sizeof(Body) <= 4096 - sizeof(int64_t), "kernel parameters are limited to 4 KB");
  for (int64_t first = 0; first < blocks; first += kMaxGridBlocks) {
    launch_grid(body, first, std::min(kMaxGridBlocks, blocks - first), body.plan.threads(),
                body.plan.cluster, shared_bytes);
  }
}

template <class AnOp, bool kAlong>
void run_planned(KernelArguments<AnOp> arguments) {
  using Row = typename KernelArguments<AnOp>::Row;
  const LaunchPlan& plan = arguments.plan;
  const int64_t rows = arguments.problem.row_count;
  if constexpr (AnOp::kHasMap) {
    if (plan.resident) {
      const int half = Team<kAlong>::shared_bytes(plan, kTotalBytes<AnOp>);
      return launch(ResidentKernel<AnOp, kAlong>{arguments, half}, plan.row_blocks * plan.cluster,
                    2 * half);
    }
  }

  std::shared_ptr<void> scratch;
  if (arguments.op.scans()) {
    if (AnOp::kHasMap || plan.parts > 1) scratch = device_scratch(rows * plan.parts * sizeof(Row));
    arguments.partial = static_cast<Row*>(scratch.get());
    static_assert((kStreamThreads + 1) * sizeof(Row) <= 48 << 10,
                  "the default limit on shared memory");
    launch(ScanKernel<AnOp, kAlong>{arguments}, plan.row_blocks * plan.parts,
           Team<kAlong>::shared_bytes(plan, sizeof(Row)));
  }
  if (scratch) {
    CombineKernel<AnOp> combine{arguments};
    combine.plan.lanes = std::bit_floor(uint64_t(std::min<int64_t>(plan.parts, kSmallBlock)));
    combine.plan.rows = kSmallBlock / combine.plan.lanes;
    launch(combine, ceil_div<int64_t>(rows, combine.plan.rows),
           Team<true>::shared_bytes(combine.plan, sizeof(Row)));
  }
  if constexpr (AnOp::kHasMap)
    launch(MapKernel<AnOp, kAlong>{arguments}, plan.row_blocks * plan.chunks, 0);
}

template <class AnOp>
void run(const AnOp& op, const Problem& problem) {
  if (problem.row_count == 0) return;
  const LaunchPlan plan = plan_launch(problem, {kPerThread<AnOp>, op.scans(), AnOp::kHasMap}, [] {
    if constexpr (AnOp::kHasMap) {
      return largest_cluster<ResidentKernel<AnOp, true>>(
          kResidentThreads, 2 * Team<true>::shared_bytes({}, kTotalBytes<AnOp>));
    } else {
      return 1;
    }
  });
  (plan.along ? run_planned<AnOp, true> : run_planned<AnOp, false>)({op, problem, plan, nullptr});
}

}  // namespace mxops
