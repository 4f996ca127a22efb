// Runs an op on the GPU: picks a format and a walk, plans the launches and makes them.
#pragma once

#include "cuda/element_fragment.h"
#include "cuda/kernels.h"
#include "cuda/packet_fragment.h"

namespace mxops {

// An op that computes in float32 gets lean kernels for each of its formats, and the general kernel
// for everything else. A source file can shorten the build by leaving out those that hardly run.
struct LeanKernels {
  bool for_16_bit = true;    // formats with a 16-bit type
  bool for_float32 = true;   // the general format
  bool in_registers = true;  // long rows and columns that are scanned and mapped in one read
  bool any_walk = true;      // short rows and columns too
  int resident_registers = tuning::kResidentRegisters;
};
template <class AnOp>
inline constexpr LeanKernels kLeanKernels{};

template <class AnOp>
class Engine {
  using Operands = OperandsOf<AnOp>;
  static constexpr ElementSlots kSlots{Operands::kFirstOutputSlot, Operands::kFirstRowSlot};

 public:
  Engine(const AnOp& op, const Problem& problem) : op_(op), problem_(problem) {}

  template <class... Formats>
  Schedule run(FormatList<Formats...>) const {
    std::optional<Schedule> schedule;
    const auto try_format = [&]<class AFormat>(AFormat) {
      if constexpr (is_compiled<AFormat>()) {
        if (is_stored_as<AFormat, Operands>(problem_)) schedule = run_lean<AFormat>();
      }
      return schedule.has_value();
    };
    return (try_format(Formats{}) || ...) ? *schedule : stream<ElementFragment<AnOp>>();
  }

 private:
  template <class AFormat>
  static constexpr bool is_compiled() {
    if (!std::is_same_v<typename AnOp::Scalar, float>) return false;
    return std::is_same_v<AFormat, Format<float>> ? kLeanKernels<AnOp>.for_float32
                                                  : kLeanKernels<AnOp>.for_16_bit;
  }

  // How many packets of each input fit in so many registers. A sole input's are counted as widened
  // where the rows are resident, since a stash may take their place.
  template <class AFormat>
  static constexpr int packets_in(int registers, bool are_resident) {
    const int stored = Operands::kElementInputs * sizeof(typename AFormat::Input);
    const int bytes = are_resident ? std::max<int>(stored, sizeof(float)) : stored;
    return std::clamp(registers * 4 / (bytes * kPacketSizeOf<AFormat>), 1, tuning::kMostPackets);
  }

  static constexpr int stream_registers(Walk walk) {
    if (kHasMap<AnOp>) return tuning::kMappingStreamRegisters;
    if (!kHasSmallState<AnOp>) return tuning::kLargeStateStreamRegisters;
    const bool is_crowded = walk == Walk::kColumns && AnOp::kEffort == kHeavy;
    return is_crowded ? tuning::kHeavyColumnRegisters : tuning::kStreamRegisters;
  }

  template <class AFormat>
  std::optional<Schedule> run_lean() const {
    constexpr int short_packets =
        std::min(tuning::kShortRowPackets, packets_in<AFormat>(tuning::kShortRowRegisters, true));
    const Walk walk = choose_walk(problem_, kSlots, kPacketSizeOf<AFormat>, short_packets);
    if (walk == Walk::kLongRows) return hold_or_stream<AFormat, Walk::kLongRows>();
    if constexpr (kLeanKernels<AnOp>.any_walk) {
      if (walk == Walk::kShortRows) {
        return hold<PacketFragment<AnOp, AFormat, Walk::kShortRows, short_packets>>();
      }
      if constexpr (std::is_same_v<typename AFormat::Input, typename AFormat::Output>) {
        if (walk == Walk::kColumns) return hold_or_stream<AFormat, Walk::kColumns>();
      }
    }
    return {};
  }

  template <class AFormat, Walk walk>
  Schedule hold_or_stream() const {
    if constexpr (kHasMap<AnOp> && kLeanKernels<AnOp>.in_registers) {
      constexpr int packets = packets_in<AFormat>(kLeanKernels<AnOp>.resident_registers, true);
      if (op_.scans()) {
        if (const auto schedule = hold<PacketFragment<AnOp, AFormat, walk, packets>>())
          return *schedule;
      }
    }
    constexpr int registers = stream_registers(walk);
    return stream<PacketFragment<AnOp, AFormat, walk, packets_in<AFormat>(registers, false)>>();
  }

  // Does nothing if the rows are too long.
  template <class Fragment>
  std::optional<Schedule> hold() const {
    using Kernel = ResidentKernel<AnOp, Fragment>;
    constexpr Walk walk = Fragment::kShape.walk;
    constexpr LaunchPlan largest{.team = {.warps = most_warps(walk), .blocks = most_blocks(walk)}};
    static_assert(Kernel::shared_bytes(largest) <= 48 << 10, "the default limit on shared memory");

    const LaunchPlan pieces = plan_pieces(problem_, kSlots, Fragment::kShape);
    const int cluster =
        pieces.pieces > 1 ? largest_cluster<Kernel>(Kernel::shared_bytes(largest)) : 1;
    const std::optional<LaunchPlan> plan = plan_resident(pieces, walk, cluster);
    if (!plan) return {};
    launch(Kernel{op_, Fragment::describe(problem_, *plan)}, *plan);
    return Schedule::kWholeRows;
  }

  template <class Fragment>
  Schedule stream() const {
    using Kernel = StreamKernel<AnOp, Fragment>;
    const bool by_row_alone = kHasMap<AnOp> && op_.scans() && problem_.rows_are_innermost();
    const LaunchPlan plan = plan_stream(plan_pieces(problem_, kSlots, Fragment::kShape),
                                        Fragment::kShape, by_row_alone);
    Kernel kernel{op_, Fragment::describe(problem_, plan)};
    if (!Kernel::kSavesChunks && (plan.parts == 1 || !op_.scans())) {
      launch(kernel, plan);
      return Schedule::kInChunks;
    }

    const int64_t states = Kernel::states_in_row(plan);
    const std::shared_ptr<void> scratch =
        device_scratch(problem_.row_count * states * sizeof(SavedState<AnOp>));
    kernel.states = static_cast<SavedState<AnOp>*>(scratch.get());
    kernel.phase = Phase::kScan;
    launch(kernel, plan);
    const LaunchPlan combine = plan_combine(problem_, states);
    launch(CombineKernel<AnOp>{op_, {problem_, combine}, kernel.states, int(states)}, combine);
    kernel.phase = Phase::kMap;
    if (kHasMap<AnOp>) launch(kernel, plan);
    return Schedule::kInChunks;
  }

  template <class Kernel>
  static void launch(const Kernel& kernel, const LaunchPlan& plan) {
    static_assert(sizeof(Kernel) <= 4096, "the limit on a kernel's parameters");
    launch_grid(kernel, plan.blocks(), plan.block_warps() * kWarp, plan.team.blocks,
                Kernel::shared_bytes(plan));
  }

  const AnOp& op_;
  const Problem& problem_;
};

template <class AnOp>
Schedule run(const AnOp& op, const Problem& problem) {
  if (problem.row_count == 0) return Schedule::kWholeRows;
  return Engine<AnOp>(op, problem).run(typename AnOp::Formats{});
}

}  // namespace mxops
