// GPU threads as fibers. Each warp runs as far ahead of the others as the barriers let it, in an
// order that alternates between launches, and shared and scratch memory start out as NaN. So a
// missing barrier gives a wrong result every time, not once in a while.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <vector>

#include "cuda/primitives.h"

namespace mxops {
namespace {

constexpr int kLanes = 32;
constexpr size_t kStackBytes = 64 << 10, kMaxExchange = 256;

struct Barrier {
  int arrived = 0;
  unsigned passed = 0;
  bool gathering = false, result[2] = {};
};

struct Thread {
  void* context[5];
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  const Barrier* waits_at;
  unsigned until;
  bool done;
  char sent[2][kMaxExchange];
};

struct Cluster {
  int threads, first_block;
  const std::function<void(int, char*)>& body;
  std::vector<std::unique_ptr<char[]>> shared;
  std::vector<Barrier> warp_barriers, block_barriers;
  Barrier barrier;
};

std::mutex one_launch;
std::vector<std::unique_ptr<Thread>> pool;
void* scheduler[5];
Cluster* cluster;
int current;

// swapcontext makes system calls, which would dominate the run, so it only starts each fiber.
#define MX_SWITCH __attribute__((noinline, no_sanitize_address)) void
MX_SWITCH jump(void** to) { __builtin_longjmp(to, 1); }
MX_SWITCH switch_context(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

int block_rank() { return current / cluster->threads; }
Barrier& warp_barrier() { return cluster->warp_barriers[current / kLanes]; }

bool meet(Barrier& barrier, int count, bool holds = false) {
  const unsigned turn = barrier.passed;
  barrier.gathering |= holds;
  if (++barrier.arrived == count) {
    barrier.result[turn % 2] = barrier.gathering;
    barrier.arrived = barrier.gathering = false;
    ++barrier.passed;
  }
  Thread& thread = *pool[current];
  thread.waits_at = &barrier;
  thread.until = turn + 1;
  switch_context(thread.context, scheduler);
  return barrier.result[turn % 2];
}

void thread_main() {
  for (Thread& thread = *pool.back();; thread.done = true) {
    switch_context(thread.context, scheduler);
    cluster->body(cluster->first_block + block_rank(), cluster->shared[block_rank()].get());
  }
}

MX_SWITCH add_thread() {
  pool.push_back(std::make_unique<Thread>());
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = pool.back()->stack.get();
  start.uc_stack.ss_size = kStackBytes;
  makecontext(&start, thread_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// Returns whether any of its threads could run.
bool step_warp(int warp) {
  bool moved = false;
  for (current = warp * kLanes; current < (warp + 1) * kLanes; ++current) {
    Thread& thread = *pool[current];
    if (thread.done || (thread.waits_at && thread.waits_at->passed < thread.until)) continue;
    switch_context(scheduler, thread.context);
    moved = true;
  }
  return moved;
}

bool are_done(int first, int count) {
  return std::all_of(pool.begin() + first, pool.begin() + first + count,
                     [](auto& t) { return t->done; });
}

void run_cluster(int blocks, bool backwards) {
  const int total = blocks * cluster->threads, warps = total / kLanes;
  while (int(pool.size()) < total) add_thread();
  for (int i = 0; i < total; ++i) {
    pool[i]->waits_at = nullptr;
    pool[i]->done = false;
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (int i = 0; i < warps; ++i) {
      const int warp = backwards ? warps - 1 - i : i, block = warp * kLanes / cluster->threads;
      while (step_warp(warp)) moved = true;
      if (are_done(block * cluster->threads, cluster->threads)) cluster->shared[block].reset();
    }
  }
  if (!are_done(0, total)) throw std::logic_error("deadlock: some threads never reached a barrier");
}

std::unique_ptr<char[]> poisoned(size_t bytes) {
  std::unique_ptr<char[]> memory(new char[bytes]);
  std::memset(memory.get(), 0xff, bytes);
  return memory;
}

}  // namespace

int thread_index() { return current % cluster->threads; }
bool any_in_warp(bool holds) { return meet(warp_barrier(), kLanes, holds); }
bool any_in_block(bool holds) {
  return meet(cluster->block_barriers[block_rank()], cluster->threads, holds);
}
void sync_block() { any_in_block(false); }
void sync_cluster() { meet(cluster->barrier, cluster->shared.size() * cluster->threads); }

void exchange_in_warp(void* value, size_t bytes, int lane_bits) {
  if (bytes > kMaxExchange || lane_bits >= kLanes) std::abort();
  const int turn = warp_barrier().passed % 2;
  std::memcpy(pool[current]->sent[turn], value, bytes);
  meet(warp_barrier(), kLanes);
  std::memcpy(value, pool[current ^ lane_bits]->sent[turn], bytes);
}

const void* map_to_block(const void* shared, int rank) {
  if (!cluster->shared.at(rank)) {
    std::fputs("read of shared memory in a block that has exited\n", stderr);
    std::abort();
  }
  return cluster->shared[rank].get() +
         (static_cast<const char*>(shared) - cluster->shared[block_rank()].get());
}

void run_grid(int blocks, int threads, int cluster_size, size_t shared_bytes,
              const std::function<void(int, char*)>& body) {
  if (blocks < 1 || threads % kLanes || blocks % cluster_size ||
      cluster_size > emulated_cluster_limit() || shared_bytes > 48 << 10) {
    throw std::logic_error("invalid launch configuration");
  }
  const std::lock_guard lock(one_launch);
  static bool backwards = false;
  backwards = !backwards;
  for (int first = 0; first < blocks; first += cluster_size) {
    Cluster state{threads, first, body};
    for (int i = 0; i < cluster_size; ++i) state.shared.push_back(poisoned(shared_bytes));
    state.warp_barriers.resize(cluster_size * threads / kLanes);
    state.block_barriers.resize(cluster_size);
    cluster = &state;
    run_cluster(cluster_size, backwards);
  }
}

std::shared_ptr<void> device_scratch(size_t bytes) {
  return std::shared_ptr<char[]>(poisoned(bytes));
}

// 1 emulates a GPU from before sm_90.
int emulated_cluster_limit() {
  const char* limit = std::getenv("EMULATED_CLUSTER_LIMIT");
  return limit ? std::atoi(limit) : 16;
}

}  // namespace mxops
