#include "cpu/runtime.h"

#include "core/stable_abi.h"

#include <memory>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace mxops {

int thread_count() {
  uint32_t count = 1;
  TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&count));
  return count;
}

void run_tasks(int64_t tasks, void (*body)(int64_t, int64_t, void*), void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, tasks, 1, body, context));
}

char* thread_scratch() {
  struct alignas(4096) Scratch {
    char bytes[kScratchBytes];
  };
  thread_local const std::unique_ptr<Scratch> scratch(new Scratch);
  return scratch->bytes;
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr uintptr_t huge_page = 2 << 20;
  if (bytes < 2 * huge_page) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + huge_page - 1) & -huge_page,
                  end = (address + bytes) & -huge_page;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace mxops
