// The threads and the instruction set that a kernel runs on.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "kernels/micro_kernels.h"

namespace lattice {

struct Machine {
  const MicroKernels* simd;
  int threads;

  // As MLX_LATTICE_ISA and MLX_LATTICE_NUM_THREADS say; by default the best and all.
  // Throws std::invalid_argument if either is wrong.
  static Machine from_environment();

  // Call task(0) to task(count - 1), in any order and on any thread. An exception from one of them
  // is thrown here. A result must never depend on which thread ran what.
  void for_each(int64_t count, const std::function<void(int64_t)>& task) const;

  // Call task(first, last) on consecutive ranges of `grain` items.
  template <typename Task>
  void for_ranges(int64_t count, int64_t grain, const Task& task) const {
    for_each(ceil_div(count, grain),
             [&](int64_t index) { task(index * grain, std::min(count, (index + 1) * grain)); });
  }

  // This machine, or one thread of it if waking the others would take longer than the work.
  Machine for_work(double multiply_adds) const { return {simd, multiply_adds < 1e7 ? 1 : threads}; }
};

// The instruction sets that this processor runs, best first.
std::vector<const MicroKernels*> supported_micro_kernels();

}  // namespace lattice
