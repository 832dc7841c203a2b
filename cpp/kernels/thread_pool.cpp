// One pool for the process. Callers work on their own jobs, so several may use it at once, and
// none depends on a worker ever waking.
#include <pthread.h>
#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>

#include "kernels/machine.h"

namespace lattice {
namespace {

// Kernels follow each other closely, and waking a sleeping thread costs about this much.
constexpr std::chrono::microseconds kSpinTime{150};

template <typename Condition>
void spin_until(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!condition() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
}

#ifdef __linux__
int current_core() { return sched_getcpu(); }

// Linux often wakes a worker on its caller's core, and takes longer to part them than a job lasts.
void leave_core(int core) {
  cpu_set_t allowed;
  if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int current_core() { return -1; }
void leave_core(int) {}
#endif

struct Job {
  const std::function<void(int64_t)>& task;
  const int64_t count;
  int vacancies;  // Guarded by the pool's mutex.
  const int core = current_core();
  std::atomic<int64_t> next{0};
  std::atomic<int> helpers{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error{};

  void work() noexcept {
    try {
      for (int64_t index; (index = next.fetch_add(1)) < count;) task(index);
    } catch (...) {
      next = count;
      if (!failed.exchange(true)) error = std::current_exception();
    }
  }
};

class Pool {
 public:
  void run(Job& job) {
    post(job);
    job.work();
    {
      std::lock_guard lock(mutex_);
      withdraw(&job);
    }
    const auto finished = [&] { return job.helpers == 0; };
    spin_until(finished);
    std::unique_lock lock(mutex_);
    left_.wait(lock, finished);
  }

 private:
  void post(Job& job) {
    const int wanted = job.vacancies;
    {
      std::lock_guard lock(mutex_);
      try {
        for (; workers_ < wanted; ++workers_) std::thread([this] { serve(); }).detach();
      } catch (const std::system_error&) {
        // The system allows no more threads; those that exist do the work.
      }
      open_.push_back(&job);
      has_open_ = true;
    }
    for (int i = 0; i < wanted; ++i) posted_.notify_one();
  }

  void withdraw(Job* job) {
    std::erase(open_, job);
    has_open_ = !open_.empty();
  }

  [[noreturn]] void serve() {
    for (;;) {
      spin_until([&] { return has_open_.load(); });
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [&] { return !open_.empty(); });
      Job* job = open_.front();
      ++job->helpers;
      if (--job->vacancies == 0) withdraw(job);
      lock.unlock();
      leave_core(job->core);
      job->work();
      lock.lock();
      withdraw(job);
      if (--job->helpers == 0) left_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, left_;
  std::vector<Job*> open_;
  std::atomic<bool> has_open_{false};
  int workers_ = 0;
};

// Never destroyed, as workers outlive main(). A forked child has no workers, and starts afresh.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

void Machine::for_each(int64_t count, const std::function<void(int64_t)>& task) const {
  if (threads == 1 || count <= 1) {
    for (int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  Job job{task, count, static_cast<int>(std::min<int64_t>(threads, count)) - 1};
  pool().run(job);
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace lattice
