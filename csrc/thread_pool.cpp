#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <ctime>

namespace tightfit {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::microseconds;

// Long enough to span the Python between two tokens, short enough that an idle pool costs nothing.
constexpr Size kSpinMicroseconds = 1000;

// A worker that is preempted inside a range stalls the job for a whole time slice. So it offers its
// core between jobs, where that costs the others nothing, well before its own slice runs out.
constexpr Size kYieldMicroseconds = 250;

// A waiting thread offers its core this often, in case the thread that it waits for has none.
constexpr Size kSpinsPerYield = 128;

// Thread t wakes threads t * kWakeFanOut + 1 and on, so that no thread makes many system calls.
constexpr Size kWakeFanOut = 4;

// A range is this fraction of what is left of a share. Ranges so start long, which suits the memory
// prefetcher, and shrink until the threads end together.
constexpr Size kRangeDivisor = 4;

// Waits a moment.
void relax(Size spins) {
  if (spins % kSpinsPerYield == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

double thread_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(std::max(threads, 1)), sleepers_(shares_.size()) {
  try {
    for (Size thread = 1; thread < threads; ++thread)
      workers_.emplace_back([this, thread] { worker_loop(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  for (Size thread = 1; thread < threads(); ++thread) wake(thread);
  for (std::thread& worker : workers_) worker.join();
}

// The caller waits for the items and not for the workers, so one that is asleep delays nothing.
void ThreadPool::run_job(Job job, Size count, Size grain) {
  grain = std::max<Size>(grain, 1);
  if (trace) return trace_job(job, count, grain);
  const Size shares = std::min(threads(), ceil_div(count, grain));
  // Last to first, so that a thread finds the shares of those that it must wake already filled.
  for (Size thread = shares - 1; thread >= 0; --thread) {
    const Range range{std::uint32_t(count * thread / shares),
                      std::uint32_t(count * (thread + 1) / shares)};
    Share& share = shares_[thread];
    share.job = job;
    share.grain.store(grain, std::memory_order_relaxed);
    share.shares.store(shares, std::memory_order_relaxed);
    share.unfinished.store(range.end - range.begin, std::memory_order_relaxed);
    share.unclaimed.store(range, std::memory_order_release);
  }
  work(0);
  Size spins = 0;
  for (Size thread = 0; thread < shares; ++thread)
    while (shares_[thread].unfinished.load(std::memory_order_acquire) > 0) relax(++spins);
}

void ThreadPool::trace_job(Job job, Size count, Size grain) {
  double began = thread_seconds();
  std::vector<float>& seconds = trace->emplace_back();
  seconds.reserve(ceil_div(count, grain));
  for (Size begin = 0; begin < count; begin += grain) {
    job.call(job.body, begin, std::min(count, begin + grain));
    const double ended = thread_seconds();
    seconds.push_back(float(ended - began));
    began = ended;
  }
}

// Runs ranges until no share has any that is unclaimed.
void ThreadPool::work(Size thread) {
  const Size shares = shares_[thread].shares.load(std::memory_order_relaxed);
  // Either this thread sees that another is asleep, or that one sees its share before it sleeps.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  const Size first_child = thread * kWakeFanOut + 1;
  for (Size child = first_child; child < std::min(shares, first_child + kWakeFanOut); ++child)
    wake(child);
  while (run_range(shares_[thread], End::front)) continue;
  // A worker's own share fills again when the next job begins.
  for (Size step = 1; step < shares && !has_work(thread); ++step)
    while (run_range(shares_[(thread + step) % shares], End::back) && !has_work(thread)) continue;
}

// Claims a range and runs it, if one is left. Thieves take from the back, so that the owner reads
// its weights in one stream.
bool ThreadPool::run_range(Share& share, End from) {
  Range left = share.unclaimed.load(std::memory_order_relaxed);
  Range claimed, rest;
  do {
    if (left.empty()) return false;
    const Size items = left.end - left.begin;
    const Size grain = share.grain.load(std::memory_order_relaxed);
    const auto size = std::uint32_t(std::min(items, std::max(grain, items / kRangeDivisor)));
    claimed = rest = left;
    if (from == End::front)
      claimed.end = rest.begin = left.begin + size;
    else
      claimed.begin = rest.end = left.end - size;
  } while (!share.unclaimed.compare_exchange_weak(left, rest, std::memory_order_acquire));
  // The job cannot end, and so cannot change, until this range is done.
  share.job.call(share.job.body, claimed.begin, claimed.end);
  share.unfinished.fetch_sub(claimed.end - claimed.begin, std::memory_order_release);
  return true;
}

void ThreadPool::worker_loop(Size thread) {
  auto yielded = Clock::now();
  while (!stopping_) {
    if (!spin(thread)) sleep(thread);
    work(thread);
    if (Clock::now() - yielded < microseconds(kYieldMicroseconds)) continue;
    std::this_thread::yield();
    yielded = Clock::now();
  }
}

bool ThreadPool::has_work(Size thread) const { return !shares_[thread].unclaimed.load().empty(); }

// Waits a short while for work, and says whether any came.
bool ThreadPool::spin(Size thread) const {
  const auto deadline = Clock::now() + microseconds(kSpinMicroseconds);
  for (Size spins = 1; !has_work(thread); ++spins) {
    relax(spins);
    if (spins % kSpinsPerYield == 0 && (stopping_ || Clock::now() > deadline)) return false;
  }
  return true;
}

void ThreadPool::sleep(Size thread) {
  Sleeper& sleeper = sleepers_[thread];
  std::unique_lock lock(sleeper.mutex);
  sleeper.asleep = true;
  sleeper.woken.wait(lock, [&] { return !sleeper.asleep || stopping_ || has_work(thread); });
  sleeper.asleep = false;
}

void ThreadPool::wake(Size thread) {
  Sleeper& sleeper = sleepers_[thread];
  if (!sleeper.asleep) return;
  {
    const std::lock_guard lock(sleeper.mutex);
    sleeper.asleep = false;
  }
  sleeper.woken.notify_one();
}

}  // namespace tightfit
