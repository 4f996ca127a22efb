// Runs an op on the CPU: plans its tiles, picks a format, and compiles its steps for that.
#pragma once

#include "cpu/block_tile.h"
#include "cpu/schedule.h"

namespace mxops {

template <class AnOp>
struct CompiledOp {
  using A = typename AnOp::Scalar;
  using Row = typename AnOp::template Row<Vec<A>>;
  using Operands = OperandsOf<AnOp>;

  static const AnOp& of(const void* op) { return *static_cast<const AnOp*>(op); }

  static void begin(const void* op, Window& window) {
    RowTile<AnOp> tile(window);
    tile.clear();
    of(op).begin(tile);
  }

  static void finish(const void* op, Window& window) {
    RowTile<AnOp> tile(window);
    of(op).finish(tile);
  }

  static void merge(const void* op, void* states, const void* later, int64_t blocks) {
    for (int64_t b = 0; b < blocks; ++b) {
      of(op).merge(static_cast<Row*>(states)[b], static_cast<const Row*>(later)[b]);
    }
  }

  template <class AFormat>
  static Steps steps(const AnOp& given) {
    Steps steps{.op = &given,
                .storage = {kDType<typename AFormat::Input>, kDType<typename AFormat::Output>,
                            Operands::kFirstOutputSlot, Operands::kFirstRowSlot},
                .block_bytes = sizeof(Row),
                .begin = begin,
                .finish = finish,
                .merge = merge};
    if (given.scans()) {
      steps.scan = [](const void* op, Window& window) {
        ChunkTile<AnOp, AFormat> tile(window);
        of(op).scan(tile);
      };
    }
    if constexpr (kHasMap<AnOp>) {
      steps.map = [](const void* op, Window& window) {
        ChunkTile<AnOp, AFormat> tile(window);
        of(op).map(tile);
      };
    }
    if constexpr (AnOp::kRunsInRegisters) {
      steps.in_registers = [](const void* op, Window& window) {
        BlockTile<AnOp, AFormat>::run(of(op), window);
      };
    }
    return steps;
  }

  // The first format that suits. Conversions between two types go through the general one: staging
  // them costs little beside the memory traffic, and saves much compiling. So does everything on an
  // x86 without AVX2.
  template <class First, class... Rest>
  static Steps choose(FormatList<First, Rest...>, const AnOp& op, const Problem& problem,
                      const Tiling& tiling) {
    using Input = typename First::Input;
    if constexpr (sizeof...(Rest) == 0) {
      static_assert(std::is_same_v<First, Format<A>>, "the last format must be the general one");
      return steps<First>(op);
    } else {
      if constexpr (kAtenIsVectorised && std::is_same_v<Input, typename First::Output>) {
        if (suits<Input>(problem, tiling)) return steps<First>(op);
      }
      return choose(FormatList<Rest...>{}, op, problem, tiling);
    }
  }

  template <class T>
  static bool suits(const Problem& problem, const Tiling& tiling) {
    if constexpr (std::is_same_v<T, float>) {
      return size_of(problem.operand[kFirstInputSlot].dtype) <= int{sizeof(float)};
    } else {
      // Rows that are transposed into lanes are widened on the way in any case.
      const bool transposes =
          !tiling.along && problem.stride(kFirstInputSlot, tiling.row_axis) != 1;
      return !transposes && is_stored_as<Format<T>, Operands>(problem);
    }
  }
};

template <class AnOp>
Schedule run(const AnOp& op, const Problem& problem) {
  using Compiled = CompiledOp<AnOp>;
  using A = typename AnOp::Scalar;
  if (problem.row_count == 0) return Schedule::kWholeRows;
  const Tiling tiling =
      plan_tiling(problem, {.scalar_bytes = sizeof(A),
                            .width = kWidth<A>,
                            .row_bytes = sizeof(typename Compiled::Row) / kWidth<A>,
                            .rereads = AnOp::kRereads && op.scans(),
                            .scans_then_maps = kHasMap<AnOp> && op.scans(),
                            .runs_in_registers = AnOp::kRunsInRegisters,
                            .first_output_slot = Compiled::Operands::kFirstOutputSlot,
                            .first_row_slot = Compiled::Operands::kFirstRowSlot,
                            .is_heavy = AnOp::kEffort == kHeavy});
  run_steps(Compiled::choose(typename AnOp::Formats{}, op, problem, tiling), problem, tiling);
  return tiling.chunks == 1 ? Schedule::kWholeRows : Schedule::kInChunks;
}

}  // namespace mxops
