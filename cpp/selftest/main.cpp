// Runs every check on each instruction set that this processor has.
#include <cstdio>
#include <stdexcept>
#include <thread>

#include "selftest/check.h"

using namespace lattice;
using namespace lattice::selftest;

// Several callers at once, some of whose jobs fail.
static void check_pool(const Machine& machine) {
  const auto call = [&] {
    for (int round = 0; round < 200; ++round) {
      std::vector<int> visits(1 + round % 17);
      machine.for_each(visits.size(), [&](int64_t task) { ++visits[task]; });
      expect(visits == std::vector<int>(visits.size(), 1), "each task runs once");
      bool thrown = false;
      try {
        machine.for_each(8, [&](int64_t task) {
          if (task >= round % 8) throw std::runtime_error("a task failed");
        });
      } catch (const std::runtime_error&) {
        thrown = true;
      }
      expect(thrown, "a task's exception reaches the caller");
    }
  };
  std::thread first(call), second(call);
  call();
  first.join();
  second.join();
}

int main() {
  constexpr int kThreads = 3;
  const auto supported = supported_micro_kernels();
  check_pool({supported[0], kThreads});
  check_rows({supported[0], kThreads});
  check_plans({supported[0], kThreads});
  for (const MicroKernels* simd : supported) {
    check_products({simd, kThreads});
    check_reductions({simd, kThreads});
    check_attention({simd, kThreads});
    std::printf("%s passed\n", simd->name);
  }
}
