#include "thread_pool.h"

#include <algorithm>
#include <chrono>

namespace tightfit {
namespace {

// Long enough to span the Python between two calls, short enough that an idle pool costs nothing.
constexpr std::chrono::microseconds kSpin{300};

// Waits a moment. Now and then it offers the core, in case the thread it waits for has none.
void relax(unsigned spins) {
  if (spins % 256 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  try {
    for (int i = 1; i < threads; ++i) workers_.emplace_back([this] { worker_loop(); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

// The caller waits for the items and not for the workers, so one that is asleep delays nothing.
void ThreadPool::run_parallel(Job job, Size grain) {
  job_ = job;
  grain_.store(std::max<Size>(grain, 1), std::memory_order_relaxed);
  unfinished_.store(job.count, std::memory_order_relaxed);
  unclaimed_ = job.count;
  if (sleepers_ > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  while (run_one_range()) continue;
  for (unsigned spins = 1; unfinished_.load(std::memory_order_acquire) > 0; ++spins) relax(spins);
}

// Claims a range and runs it. Returns false if none is left. Ranges start long, which suits the
// memory prefetcher, and shrink so that threads end together.
bool ThreadPool::run_one_range() {
  Size left = unclaimed_.load(std::memory_order_relaxed), size;
  do {
    if (left == 0) return false;
    size = std::min(left, std::max(grain_.load(std::memory_order_relaxed), left / (2 * threads_)));
  } while (!unclaimed_.compare_exchange_weak(left, left - size, std::memory_order_acquire));
  // The job cannot end, and so cannot change, until this range is done.
  job_.call(job_.body, job_.count - left, job_.count - left + size);
  unfinished_.fetch_sub(size, std::memory_order_release);
  return true;
}

void ThreadPool::worker_loop() {
  using Clock = std::chrono::steady_clock;
  while (!stopping_) {
    while (run_one_range()) continue;
    const auto deadline = Clock::now() + kSpin;
    for (unsigned spins = 1; unclaimed_.load(std::memory_order_relaxed) == 0; ++spins) {
      relax(spins);
      if (spins % 64 || Clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, [this] { return stopping_ || unclaimed_ > 0; });
      --sleepers_;
      break;
    }
  }
}

}  // namespace tightfit
