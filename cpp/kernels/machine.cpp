#include "kernels/machine.h"

#include <sched.h>
#include <strings.h>

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <thread>

namespace lattice {

namespace avx512 {
extern const MicroKernels kernels;
}
namespace avx2 {
extern const MicroKernels kernels;
}
namespace neon {
extern const MicroKernels kernels;
}
namespace portable {
extern const MicroKernels kernels;
}

namespace {

constexpr int kMostThreads = 1024;

int available_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

int chosen_threads() {
  static const int cores = available_cores();
  const char* text = std::getenv("MLX_LATTICE_NUM_THREADS");
  if (!text || !*text) return cores;
  char* end;
  const long count = std::strtol(text, &end, 10);
  while (*end == ' ') ++end;
  if (*end || count < 1 || count > kMostThreads) {
    throw std::invalid_argument("MLX_LATTICE_NUM_THREADS is '" + std::string(text) +
                                "'; unset it, or use a whole number from 1 to " +
                                std::to_string(kMostThreads) + ".");
  }
  return static_cast<int>(count);
}

const MicroKernels* chosen_micro_kernels() {
  static const auto supported = supported_micro_kernels();
  const char* text = std::getenv("MLX_LATTICE_ISA");
  if (!text || !*text) return supported.front();
  std::string names;
  for (const MicroKernels* kernels : supported) {
    if (strcasecmp(text, kernels->name) == 0) return kernels;
    names += (names.empty() ? "" : ", ") + std::string(kernels->name);
  }
  throw std::invalid_argument("MLX_LATTICE_ISA is '" + std::string(text) +
                              "'; unset it, or use one that this processor runs: " + names + ".");
}

}  // namespace

std::vector<const MicroKernels*> supported_micro_kernels() {
  std::vector<const MicroKernels*> found;
#if defined(LATTICE_PORTABLE_ONLY)
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    found.push_back(&avx512::kernels);
  }
  // Every processor with these two also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    found.push_back(&avx2::kernels);
  }
#elif defined(__aarch64__)
  found.push_back(&neon::kernels);
#endif
  found.push_back(&portable::kernels);
  return found;
}

Machine Machine::from_environment() { return {chosen_micro_kernels(), chosen_threads()}; }

}  // namespace lattice
