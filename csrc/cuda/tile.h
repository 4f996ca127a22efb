// The tile that ops see on the GPU: one row's state and this thread's fragment of a chunk.
#pragma once

#include "cuda/fragment.h"
#include "cuda/team.h"
#include "ops/op.h"

namespace mxops {

// 128 bytes of registers, whatever the op keeps in them.
template <class AnOp>
inline constexpr int kPerThread = 128 / sizeof(typename AnOp::Scalar) / (AnOp::kHasSecond ? 2 : 1);

// In a resident tile each pass reduces over the whole team. Otherwise a pass covers only this
// thread's fragment, and the kernel merges the states.
template <class AnOp, bool kAlong, bool kResident>
class CudaTile {
 public:
  using V = typename AnOp::Scalar;
  using I = IntOf<V>;
  using Row = typename AnOp::template Row<V>;
  static constexpr int kCount = kPerThread<AnOp>;

  MX_DEVICE CudaTile(const Problem& problem, const LaunchPlan& plan, const Team<kAlong>& team,
                     int64_t row_block)
      : team(team), problem_(problem), plan_(plan), row_index(row_block * plan.rows + team.row()) {
    // Threads past the last row still meet the barriers, as shadows of it that touch nothing.
    exists_ = row_index < problem.row_count;
    if (!exists_) row_index = problem.row_count - 1;
    limit_ = exists_ ? problem.size[plan.axis] : 0;
    if (has(kLength)) {
      const int64_t length = read<int64_t>(kLength, 0);
      limit_ = length < 0 ? 0 : length < limit_ ? length : limit_;
    }
  }

  MX_DEVICE void seek_chunk(int64_t chunk) {
    const bool one_segment = kResident || plan_.pieces == plan_.chunks;
    segment_ = one_segment ? 0 : chunk / plan_.pieces;
    const int64_t start = (chunk - segment_ * plan_.pieces) * team.size() * kCount;
    const Operand& input = problem_.operand[kInput];
    const int64_t base = base_of(kInput);
    if constexpr (kAlong) {
      const int bytes = size_of(input.dtype), span = bytes == 1 ? 8 : 16;
      const int peel =
          plan_.peels ? (reinterpret_cast<uintptr_t>(input.data) + base * bytes) % span / bytes : 0;
      fragment_.first = start + team.lane() * kPacket - peel;
      fragment_.step = team.size() * kPacket;
    } else {
      fragment_.first = start + team.lane();
      fragment_.step = team.size();
    }
    const uint32_t reached = kept_ = fragment_.before(limit_);
    if (has(kMask)) apply_mask();
    fragment_.load(input, base, stride_of(kInput), reached, input_);
    if constexpr (AnOp::kHasSecond) {
      fragment_.load(problem_.operand[kSecond], base_of(kSecond), stride_of(kSecond), reached,
                     second_);
      fill_left_out(second_, 0);
    }
    if constexpr (AnOp::kFillIsNeutral) fill_left_out(input_, input.fill);
  }

  MX_DEVICE bool has(int slot) const { return problem_.has(slot); }
  static MX_DEVICE constexpr bool keeps_stash() { return kResident && !AnOp::kHasSecond; }
  MX_DEVICE int64_t row_size() const { return problem_.row_size; }
  MX_DEVICE bool exists() const { return exists_; }
  MX_DEVICE bool leads() const { return exists_ && team.lane() == 0; }

  template <class F>
  MX_DEVICE void each(F f) {
    f(row);
  }

  template <class F>
  MX_DEVICE bool any(F holds) {
    return kResident ? team.any(holds(row)) : holds(row);
  }

  template <class F>
  MX_DEVICE void load(int slot, F use, int plane = 0) {
    use(row, read<V>(slot, plane * problem_.operand[slot].plane));
  }

  template <class F>
  MX_DEVICE void store(int slot, F value, int plane = 0) {
    const Operand& operand = problem_.operand[slot];
    if (leads())
      write_as(operand.data, operand.dtype, row_offset(slot) + plane * operand.plane, value(row));
  }

  template <class Narrow, class F>
  MX_DEVICE void load_integer(int slot, Narrow narrow, F use) {
    use(row, I(narrow(read<int64_t>(slot, 0))));
  }

  template <class Where, class F>
  MX_DEVICE void gather(int slot, Where position_of, F use) {
    const int64_t position = position_of(row);
    use(row, position < 0 ? V{} : read<V>(slot, position * problem_.stride(slot, 0)));
  }

  template <class F>
  MX_DEVICE void skip(F holds) {
    if (holds(row)) limit_ = 0;
  }

  template <class F>
  MX_DEVICE void occupancy(F use) {
    static_assert(!kResident, "this covers one thread's fragment");
    use(row, I(kept_ != 0));
  }

  template <class Monoid, int flags, class Term, class Done>
  MX_DEVICE void reduce(Monoid monoid, std::integral_constant<int, flags>, Term term, Done done) {
    auto total = Monoid::start();
    auto pending = Monoid::neutral();
    const auto position = positions();
    const auto term_of = [&](int i) MX_LAMBDA {
      Element<V> element{input_[i], AnOp::kHasSecond ? second_[i] : V{}, stash_[i], position(i)};
      const auto value = term(row, element);
      if constexpr (flags & kSetStash) stash_[i] = element.stash;
      return AnOp::kFillIsNeutral || kept_ >> i & 1 ? value : Monoid::neutral();
    };
    MX_UNROLL for (int i = 0; i < kCount; i += 4) {
      const auto front = Monoid::combine(term_of(i), term_of(i + 1));
      pending = Monoid::combine(
          pending, Monoid::combine(front, Monoid::combine(term_of(i + 2), term_of(i + 3))));
      if (i + 4 == kCount || (Monoid::kRounds && (i / 4 + 1) % kWithin8Eps == 0) ||
          (Monoid::kRounds && monoid.groups_per_fold < kWithin8Eps)) {
        Monoid::fold(total, pending);
        pending = Monoid::neutral();
      }
    }

    if constexpr (kResident) {
      total = team.merge(total, [](auto& a, const auto& b) MX_LAMBDA { Monoid::merge(a, b); });
    }
    done(row, total);
  }

  template <int flags, class F>
  MX_DEVICE void map(std::integral_constant<int, flags>, F value) {
    const auto position = positions();
    MX_UNROLL for (int i = 0; i < kCount; ++i) {
      Element<V> element{input_[i], AnOp::kHasSecond ? second_[i] : V{}, stash_[i], position(i)};
      input_[i] = value(row, element);
    }
  }

  // Apart from `map`, so that an op with several formulas has one copy of the stores.
  MX_DEVICE void store_output() {
    fill_left_out(input_, problem_.operand[kOutput].fill);
    const uint32_t inside = fragment_.before(exists_ ? problem_.size[plan_.axis] : 0);
    fragment_.store(problem_.operand[kOutput], base_of(kOutput), stride_of(kOutput), inside,
                    input_);
  }

  Team<kAlong> team;

 private:
  MX_DEVICE int64_t offset_over(int slot, int begin, int end, int skipped, int64_t index) const {
    int64_t offset = 0;
#pragma unroll 1
    for (int axis = begin; axis < end && index > 0; ++axis) {
      if (axis == skipped) continue;
      const int64_t size = problem_.size[axis], rest = index < size ? 0 : index / size;
      offset += (index - rest * size) * problem_.stride(slot, axis);
      index = rest;
    }
    return offset;
  }

  MX_DEVICE int64_t row_offset(int slot) const {
    return offset_over(slot, problem_.reduced, problem_.axes, -1, row_index);
  }
  MX_DEVICE int64_t base_of(int slot) const {
    return row_offset(slot) +
           (kResident ? 0 : offset_over(slot, 0, problem_.reduced, plan_.axis, segment_));
  }
  MX_DEVICE int64_t stride_of(int slot) const { return problem_.stride(slot, plan_.axis); }

  template <class T>
  MX_DEVICE T read(int slot, int64_t offset) const {
    const Operand& operand = problem_.operand[slot];
    return read_as<T>(operand.data, operand.dtype, row_offset(slot) + offset);
  }

  MX_DEVICE auto positions() const {
    const I step = stride_of(kPosition);
    const I first =
        (kResident ? 0 : offset_over(kPosition, 0, problem_.reduced, plan_.axis, segment_)) +
        fragment_.first * step;
    return [=, this](int i) MX_LAMBDA { return I(first + fragment_.offset(i) * step); };
  }

  MX_DEVICE void fill_left_out(V (&values)[kCount], V fill) const {
    if (kept_ == ~0u >> (32 - kCount)) return;
    MX_UNROLL for (int i = 0; i < kCount; ++i) values[i] = kept_ >> i & 1 ? values[i] : fill;
  }

  MX_DEVICE void apply_mask() {
    uint8_t flags[kCount];
    fragment_.template load_as<uint8_t>(problem_.operand[kMask], base_of(kMask), stride_of(kMask),
                                        kept_, flags);
    kept_ = 0;
    MX_UNROLL for (int i = 0; i < kCount; ++i) kept_ |= uint32_t(flags[i] != 0) << i;
  }

  const Problem& problem_;
  const LaunchPlan& plan_;
  Fragment<kAlong, kCount, std::conditional_t<kResident, int, int64_t>> fragment_;
  int64_t limit_, segment_;
  uint32_t kept_;
  bool exists_;
  V input_[kCount], second_[kCount], stash_[kCount];

 public:
  int64_t row_index;
  Row row{};
};

}  // namespace mxops
