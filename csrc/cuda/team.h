// The threads that share a row, and the merging of their values.
#pragma once

#include "cuda/launch_plan.h"
#include "cuda/primitives.h"

namespace mxops {

template <bool kAlong>
class Team {
 public:
  // Shared memory for merging values of up to `bytes`. Resident kernels merge several times, and
  // alternate between two halves of this size so that each merge needs only one barrier.
  static size_t shared_bytes(const LaunchPlan& plan, size_t bytes) {
    return ((kAlong ? kResidentThreads / kWarp : plan.threads()) + 1) * bytes;
  }

  MX_DEVICE Team(const LaunchPlan& plan, int cluster_rank, char* shared, int half_bytes)
      : plan_(plan), rank_(cluster_rank), shared_(shared), half_bytes_(half_bytes) {}

  MX_DEVICE int row() const {
    return kAlong ? thread_index() / plan_.lanes : thread_index() & (plan_.rows - 1);
  }
  MX_DEVICE int lane() const {
    return kAlong ? rank_ * plan_.lanes + (thread_index() & (plan_.lanes - 1))
                  : thread_index() / plan_.rows;
  }
  MX_DEVICE int size() const { return plan_.lanes * plan_.cluster; }

  // The same in every thread that meets at the barriers in `merge`.
  MX_DEVICE bool any(bool holds) const {
    return spans_warps() ? any_in_block(holds) : any_in_warp(holds);
  }

  // Every thread of the team gets the merge of all their values, in a fixed order.
  template <class T, class Merge>
  MX_DEVICE T merge(T value, Merge merge_into) {
    const int first = kAlong ? 1 : plan_.rows, end = kAlong ? plan_.lanes : plan_.threads();
    butterfly(value, first, end < kWarp ? end : kWarp, merge_into);
    if (!spans_warps()) return value;

    T* const slots = reinterpret_cast<T*>(shared_);
    shared_ += half_bytes_;
    half_bytes_ = -half_bytes_;
    const int thread = thread_index();
    if constexpr (kAlong) {
      const int warps = plan_.lanes / kWarp;
      if (thread % kWarp == 0) slots[thread / kWarp] = value;
      sync_block();
      value = slots[row() * warps + (thread & (warps - 1))];
      butterfly(value, 1, warps, merge_into);
      if (plan_.cluster > 1) {
        T* const of_block = slots + kResidentThreads / kWarp;
        if (thread == 0) *of_block = value;
        sync_cluster();
        value = *in_cluster_block(of_block, thread & (plan_.cluster - 1));
        butterfly(value, 1, plan_.cluster, merge_into);
      }
    } else {
      slots[thread] = value;
      sync_block();
      const int step = plan_.rows > kWarp ? plan_.rows : kWarp;
      value = slots[row()];
      for (int other = row() + step; other < plan_.threads(); other += step)
        merge_into(value, slots[other]);
    }
    return value;
  }

  // A block's shared memory must outlive the other blocks' reads of it.
  MX_DEVICE void leave() const {
    if (kAlong && plan_.cluster > 1) sync_cluster();
  }

 private:
  MX_DEVICE bool spans_warps() const { return kAlong ? plan_.lanes > kWarp : plan_.lanes > 1; }

  template <class T, class Merge>
  static MX_DEVICE void butterfly(T& value, int first, int end, Merge merge_into) {
#pragma unroll 1
    for (int bit = first; bit < end; bit *= 2) merge_into(value, shuffle_xor(value, bit));
  }

  const LaunchPlan& plan_;
  const int rank_;
  char* shared_;
  int half_bytes_;
};

}  // namespace mxops
