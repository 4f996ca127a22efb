// The tile that ops see on the GPU. It adds passes over the chunk that the row's team holds, of
// which this thread has a Fragment. Every reduction is over the whole team.
#pragma once

#include "core/search.h"
#include "cuda/folding.h"
#include "cuda/packet.h"
#include "cuda/row_tile.h"
#include "cuda/team.h"

namespace mxops {

// A Fragment hands out its elements in Pieces: a packet of each input, or one edge element of each.
// It has these members, besides constants:
//
//   enter_segment(segment)
//   load(piece)          fetch a chunk, with the fills in place of what takes no part
//   each_piece(f)        f(piece, its turn), for those that hold anything
//   map_pieces(f, ...)   the same, and it stores what f puts in a third argument
//   position(turn, i)    where an element is within the segment
//   holds(position)      whether this thread has that element
//   count_kept()         how many of its elements take part
template <class AnOp, class Fragment, class ATeam, bool kIsResident>
class ChunkTile : public RowTile<AnOp, typename Fragment::AGeometry> {
  using AGeometry = typename Fragment::AGeometry;
  using Base = RowTile<AnOp, AGeometry>;
  using Base::geometry_;
  static constexpr int kTurns = Fragment::kEdges + Fragment::kPackets;

 public:
  using Base::row, Base::seat;
  using typename Base::V, typename Base::I, typename Base::Index;
  using Input = typename Fragment::Input;
  using Output = typename Fragment::Output;

  MX_DEVICE ChunkTile(const AGeometry& geometry, Seat<Index>& at, const ATeam& team, char* staging)
      : Base(geometry, at), team(team), fragment_(geometry, at, staging) {
    this->apply_length();
  }

  MX_DEVICE void enter_segment(Index segment) {
    if (segment != 0) first_position_ = geometry_.segment_offset(kPositionSlot, segment);
    fragment_.enter_segment(segment);
  }
  MX_DEVICE void load_piece(Index piece) { fragment_.load(piece); }

  // A stash takes the registers of a sole input, which is not needed again.
  static constexpr bool kStashIsFree = kIsResident && OperandsOf<AnOp>::kElementInputs == 1;
  static MX_DEVICE constexpr bool keeps_stash() { return kStashIsFree; }
  static MX_DEVICE constexpr bool holds_whole_rows() { return kIsResident; }

  template <class Monoid, Effort effort, class... Sources, class Add, class Done>
  MX_DEVICE void reduce(Monoid, Reads<effort, Sources...> reads, Add add, Done done) {
    constexpr int plain_roundings = (Fragment::kPacketSize - 1) + (kTurns - 1) + ATeam::kRoundings;
    if constexpr (plain_roundings <= Monoid::kRoundings) {
      const auto pass = [&](auto chosen) MX_LAMBDA { return add_plainly<Monoid>(reads, chosen); };
      done(row, Monoid::total_of(merge_partials<Monoid>(with_quickest(add, pass))));
    } else {
      using Folds = Folding<Monoid>;
      const auto pass = [&](auto chosen)
                            MX_LAMBDA { return add_with_folds<Monoid>(reads, chosen); };
      const auto merge = [](const auto& a, const auto& b) MX_LAMBDA { return Folds::merge(a, b); };
      done(row, Folds::total_of(
                    team.merge(with_quickest(add, pass), Folds::of(Monoid::neutral()), merge)));
    }
  }

  // NaNs always propagate, since every thread of the team must get the same result.
  template <NaNs, Is<Role::kElementInput> Operand, class Done>
  MX_DEVICE void maximum(Operand input, Ranking<V> ranking, Done done) {
    const bool is_by_value = ranking.keep == ~I{} && ranking.flip == 0;
    const V own = Fragment::kIsTyped && is_by_value ? largest_key(input, Ranking<V>::by_value())
                                                    : largest_key(input, ranking);
    const V largest = merge_partials<Highest>(own);
    is_below_maximum_ = own < largest;
    done(row, largest);
  }

  template <Is<Role::kElementInput> Operand, class Wanted, class Done>
  MX_DEVICE void find(Operand input, Wanted wanted, Done done) {
    find_by_reducing(*this, input, wanted, done);
  }

  template <class F>
  MX_DEVICE void count_taking_part(F use) {
    if (kIsResident && !geometry_.has(kMaskSlot)) return use(row, I(seat.limit));
    use(row, merge_partials<IntegerSum<I>>(fragment_.count_kept()));
  }

  template <class F>
  MX_DEVICE void maps_fills_to_fills(F holds) {
    op_makes_fills_ = holds(row);
  }

  template <Effort effort, class... Sources, class... Outputs, class F>
  MX_DEVICE void map(Reads<effort, Sources...>, Writes<Outputs...>, F f) {
    const auto compute = [&](const auto& piece, int turn, auto& results) MX_LAMBDA {
      MX_UNROLL for (int i = 0; i < kSizeOf<decltype(piece)>; ++i) {
        const Several<V, sizeof...(Outputs)> values{f(row, value_of(Sources{}, piece, turn, i)...)};
        MX_UNROLL for (int k = 0; k < int(sizeof...(Outputs)); ++k) results[k][i] = values(k);
      }
    };
    fragment_.template map_pieces<kIsResident, Outputs...>(compute, op_makes_fills_);
  }

  // It is this warp's own store that gets overwritten, so the order of the two is certain.
  template <Is<Role::kElementOutput> Operand, class Where, class F>
  MX_DEVICE void scatter(Operand, Where position_of, F value) {
    const Index position = position_of(row);
    sync_warp();
    if (!seat.exists || position < 0 || !fragment_.holds(position)) return;
    const auto& operand = geometry_.operand[Operand::kSlot];
    char* const address = geometry_.row_address(Operand::kSlot, seat.row) +
                          AGeometry::times(position, operand.stride);
    write_one(address, Fragment::kIsTyped ? kDType<Output> : operand.dtype, value(row));
  }

  ATeam team;

 private:
  using Highest = Largest<V, NaNs::kPropagate>;

  template <class Source, class APiece>
  MX_DEVICE decltype(auto) value_of(Source, const APiece& piece, int turn, int i) {
    if constexpr (std::is_same_v<Source, Position>) {
      const I step = geometry_.operand[kPositionSlot].stride;
      return I(first_position_ + I(fragment_.position(turn, i)) * step);
    } else if constexpr (std::is_same_v<Source, NewStash> || std::is_same_v<Source, Stash>) {
      return (stash_[keeps_stash() ? turn : 0][keeps_stash() ? i : 0]);
    } else {
      return V(piece(Source::kSlot - kFirstInputSlot)[i]);
    }
  }

  template <class Monoid>
  MX_DEVICE auto merge_partials(typename Monoid::Partial partial) {
    return team.merge(partial, Monoid::neutral(),
                      [](const auto& a, const auto& b) MX_LAMBDA { return Monoid::combine(a, b); });
  }

  // Where several warps share a row, most of them do not hold its maximum.
  template <class Add, class Pass>
  MX_DEVICE auto with_quickest(Add add, Pass pass) {
    if constexpr (kIsResident && Fragment::kShape.walk == Walk::kLongRows &&
                  requires { add.below_maximum; }) {
      if (!any_in_warp(!is_below_maximum_)) return pass(add.below_maximum);
    }
    return pass(add);
  }

  template <class Monoid, Effort effort, class... Sources, class Add>
  MX_DEVICE auto add_plainly(Reads<effort, Sources...>, Add add) {
    auto partial = Monoid::neutral();
    fragment_.template each_piece<effort>([&](const auto& piece, int turn) MX_LAMBDA {
      auto run = Monoid::neutral();
      MX_UNROLL for (int i = 0; i < kSizeOf<decltype(piece)>; ++i) {
        add(run, row, value_of(Sources{}, piece, turn, i)...);
      }
      partial = Monoid::combine(partial, run);
    });
    return partial;
  }

  // Each piece is added by itself, and folded.
  template <class Monoid, Effort effort, class... Sources, class Add>
  MX_DEVICE auto add_with_folds(Reads<effort, Sources...>, Add add) {
    static_assert(std::countr_zero(unsigned{Fragment::kPacketSize}) <= Monoid::kRoundings);
    auto state = Folding<Monoid>::of(Monoid::neutral());
    fragment_.template each_piece<effort>([&](const auto& piece, int turn) MX_LAMBDA {
      const auto add_one = [&](auto& partial, int i) MX_LAMBDA {
        add(partial, row, value_of(Sources{}, piece, turn, i)...);
      };
      constexpr int size = kSizeOf<decltype(piece)>;
      constexpr int run = size - 1 <= Monoid::kRoundings ? size : 1;
      Folding<Monoid>::fold(state, add_pairwise<Monoid, size, run>(add_one, 0));
    });
    return state;
  }

  // The tree's leaves are runs that are added in order, which lets products fuse with the sum.
  template <class Monoid, int count, int run, class Add>
  static MX_DEVICE typename Monoid::Partial add_pairwise(Add add, int first) {
    if constexpr (count == run) {
      auto sum = Monoid::neutral();
      MX_UNROLL for (int i = 0; i < run; ++i) add(sum, first + i);
      return sum;
    } else {
      const auto front = add_pairwise<Monoid, count / 2, run>(add, first);
      return Monoid::combine(front, add_pairwise<Monoid, count / 2, run>(add, first + count / 2));
    }
  }

  // Of this thread's elements.
  template <class Operand>
  MX_DEVICE V largest_key(Operand input, Ranking<V> ranking) {
    if constexpr (kIs16BitFloat<Input>) {
      return largest_of_pairs(input, ranking);
    } else {
      return add_plainly<Highest>(reads(input), [ranking](V& largest, const auto&, V x) MX_LAMBDA {
        largest = Highest::combine(largest, ranking.key(x));
      });
    }
  }

  // Compares two elements at a time, without widening them.
  template <class Operand>
  MX_DEVICE V largest_of_pairs(Operand, Ranking<V> ranking) {
    using Pair = Packet<Input, 2>;
    const uint32_t keep = (uint32_t(ranking.keep) >> 16) * 0x10001;
    const uint32_t flip = (uint32_t(ranking.flip) >> 16) * 0x10001;
    constexpr uint32_t kMinusInfinities = std::is_same_v<Input, Half> ? 0xfc00fc00 : 0xff80ff80;
    Pair largest{kMinusInfinities};
    V of_edges = Highest::neutral();
    fragment_.template each_piece<kLight>([&](const auto& piece, int) MX_LAMBDA {
      const auto& packet = piece(Operand::kSlot - kFirstInputSlot);
      if constexpr (kSizeOf<decltype(piece)> == 1) {
        of_edges = Highest::combine(of_edges, ranking.key(packet[0]));
      } else {
        MX_UNROLL for (const uint32_t pair : packet.word) {
          largest.word[0] = larger_pair<Input>(largest.word[0], (pair & keep) ^ flip);
        }
      }
    });
    return Highest::combine(of_edges, Highest::combine(largest[0], largest[1]));
  }

  Fragment fragment_;
  I first_position_ = 0;
  bool is_below_maximum_ = false;  // whether all of this thread's elements are
  bool op_makes_fills_ = false;
  V stash_[keeps_stash() ? kTurns : 1][Fragment::kPacketSize];
};

}  // namespace mxops
