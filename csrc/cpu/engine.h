// Runs an op on the CPU: shares tiles, or the parts of a few tiles, among the threads.
#pragma once

#include <memory>

#include "cpu/block_tile.h"
#include "cpu/tile.h"
#include "ops/list.h"

namespace mxops {

template <class AnOp>
class CpuWorker {
 public:
  using A = typename AnOp::Scalar;
  using Row = typename AnOp::template Row<Vec<A>>;

  CpuWorker(const AnOp& op, const Problem& problem, const Tiling& tiling)
      : op_(op), tiling_(tiling), tile_(problem, tiling) {}

  void begin(int64_t tile) {
    tile_.seek(tile);
    op_.begin(tile_);
  }

  void run_tile(int64_t tile) {
    if constexpr (AnOp::kRunsInRegisters) {
      if (tiling_.in_registers) return run_blocks(tile);
    }
    begin(tile);
    if (tiling_.chunks == 1) {
      tile_.window.seek_chunk(0);
      if (op_.scans()) scan_chunk();
      finish();
      return map_chunk();
    }
    if (op_.scans()) {
      Row *const total = spare(1), *const part = spare(2);
      for (int64_t i = 0; i < tiling_.parts; ++i) {
        scan_part(i, i ? part : total);
        if (i) merge(total, part);
      }
      copy(tile_.states, total);
    }
    finish();
    map_chunks(0, tiling_.chunks);
  }

  void scan_part(int64_t part, Row* result) {
    const int64_t first = tiling_.first_chunk(part), end = tiling_.first_chunk(part + 1);
    for (int64_t chunk = first; chunk < end; ++chunk) {
      tile_.window.seek_chunk(chunk);
      scan_chunk();
      chunk == first ? copy(result, tile_.states) : merge(result, tile_.states);
    }
  }

  // Leaves the finished states in the first part's place.
  void finish_parts(Row* parts, int64_t spacing) {
    if (op_.scans()) {
      for (int64_t i = 1; i < tiling_.parts; ++i) merge(parts, parts + i * spacing);
      copy(tile_.states, parts);
    }
    finish();
    copy(parts, tile_.states);
  }

  void map_part(int64_t part, const Row* finished) {
    copy(tile_.states, finished);
    map_chunks(tiling_.first_chunk(part), tiling_.first_chunk(part + 1));
  }

 private:
  void run_blocks(int64_t tile) {
    Window<A>& window = tile_.window;
    window.seek_tile(tile);
    window.seek_chunk(0);
    visit(FusedTypes<A>{}, window.shared_dtype(true, AnOp::kHasSecond, AnOp::kHasMap),
          [&]<class T>(T) { BlockTile<AnOp, T>::run(op_, window); });
  }

  Row* spare(int area) const { return static_cast<Row*>(tile_.window.row_states(area)); }
  void copy(Row* target, const Row* source) const { std::copy_n(source, tile_.blocks, target); }

  // One copy of each step, however many schedules use it.
  __attribute__((noinline)) void scan_chunk() { op_.scan(tile_); }
  __attribute__((noinline)) void finish() { op_.finish(tile_); }
  __attribute__((noinline)) void merge(Row* total, const Row* later) const {
    for (int64_t b = 0; b < tile_.blocks; ++b) op_.merge(total[b], later[b]);
  }
  __attribute__((noinline)) void map_chunk() {
    if constexpr (AnOp::kHasMap) op_.map(tile_);
  }

  void map_chunks(int64_t first, int64_t end) {
    for (int64_t chunk = first; AnOp::kHasMap && chunk < end; ++chunk) {
      tile_.window.seek_chunk(chunk);
      map_chunk();
    }
  }

  const AnOp& op_;
  const Tiling& tiling_;
  CpuTile<A, Row> tile_;
};

template <class AnOp>
void run(const AnOp& op, const Problem& problem) {
  using Worker = CpuWorker<AnOp>;
  using A = typename AnOp::Scalar;
  using Row = typename Worker::Row;
  if (problem.row_count == 0) return;
  const Tiling tiling = plan_tiling(
      problem, {sizeof(A), kWidth<A>, sizeof(Row) / kWidth<A>, AnOp::kRereads && op.scans(),
                AnOp::kHasMap && op.scans(), AnOp::kRunsInRegisters});

  const auto for_each = [&](int64_t tasks, auto task) {
    parallel_for(tasks, tiling.worth_threads, [&](int64_t begin, int64_t end) {
      Worker worker(op, problem, tiling);
      for (int64_t i = begin; i < end; ++i) task(worker, i);
    });
  };
  if (!tiling.shares_parts) {
    return for_each(tiling.tiles, [](Worker& worker, int64_t tile) { worker.run_tile(tile); });
  }

  const int64_t parts = tiling.parts, blocks = ceil_div<int64_t>(tiling.tile_rows, kWidth<A>);
  const std::unique_ptr<Row[]> partial(new Row[tiling.tiles * parts * blocks]);
  if (op.scans()) {
    for_each(tiling.tiles * parts, [&](Worker& worker, int64_t task) {
      worker.begin(task / parts);
      worker.scan_part(task % parts, &partial[task * blocks]);
    });
  }
  for_each(tiling.tiles, [&](Worker& worker, int64_t tile) {
    worker.begin(tile);
    worker.finish_parts(&partial[tile * parts * blocks], blocks);
  });
  if constexpr (AnOp::kHasMap) {
    for_each(tiling.tiles * parts, [&](Worker& worker, int64_t task) {
      worker.begin(task / parts);
      worker.map_part(task % parts, &partial[task / parts * parts * blocks]);
    });
  }
}

}  // namespace mxops
