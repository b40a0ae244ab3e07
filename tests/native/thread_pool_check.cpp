// Drives the thread pool alone, for ThreadSanitizer. The jobs read and write ordinary memory, so
// only the pool's own synchronization orders those accesses, and the sanitizer reports any that it
// leaves unordered. With the argument `race`, it runs a job that is racy on purpose.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string_view>

#include "thread_pool.h"

using namespace tightfit;

namespace {

// Longer than the workers spin, so that they are asleep when the next job comes.
constexpr std::chrono::milliseconds kIdle{2};

// Runs jobs of random sizes. Each reads what other threads wrote in the job before, and must visit
// every item exactly once.
void run_jobs(ThreadPool& pool, int jobs, unsigned seed) {
  constexpr Size kMaxItems = 200;
  std::mt19937 generator(seed);
  std::vector<int> previous(kMaxItems), current(kMaxItems);
  for (int job = 1; job <= jobs; ++job) {
    // A worker's stale count is most likely to look current when two jobs have one size.
    const Size count = job % 4 < 2 ? 8 : generator() % kMaxItems;
    const Size grain = generator() % 4;
    current.assign(kMaxItems, 0);
    pool.run(count, grain, [&](Size begin, Size end) {
      for (Size item = begin; item < end; ++item) current[item] += 1 + previous[count - 1 - item];
      // Even on a single core, this makes the other threads take part.
      if (job % 8 == 0) std::this_thread::yield();
    });
    for (Size item = 0; item < kMaxItems; ++item) {
      if (current[item] == (item < count ? 1 + previous[count - 1 - item] : 0)) continue;
      std::printf("FAILED: job %d did not visit item %d exactly once\n", job, int(item));
      std::exit(1);
    }
    previous.swap(current);
    if (job % 50 == 0) std::this_thread::sleep_for(kIdle);
  }
}

// Two ranges write one variable. Each waits until both have begun, so two threads must run them.
void race_on_purpose() {
  ThreadPool pool(2);
  std::atomic<int> begun{0};
  Size shared = 0;
  pool.run(2, 1, [&](Size begin, Size) {
    begun.fetch_add(1, std::memory_order_relaxed);
    while (begun.load(std::memory_order_relaxed) < 2) std::this_thread::yield();
    if (begin) std::this_thread::sleep_for(kIdle);  // the sanitizer can miss simultaneous accesses
    shared += begin;
  });
}

}  // namespace

int main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "race") {
    race_on_purpose();
    return 0;
  }
  for (int threads : {1, 2, 3, 8}) {
    ThreadPool pool(threads);
    run_jobs(pool, 400, threads);
    // Python may call from any thread, one at a time.
    std::thread([&] { run_jobs(pool, 100, threads + 100); }).join();
  }
  // Pools are destroyed while their workers are starting, spinning or asleep.
  for (int round = 0; round < 30; ++round) {
    ThreadPool pool(3);
    run_jobs(pool, round % 3, round);
    if (round % 2) std::this_thread::sleep_for(kIdle);
  }
  std::puts("ok");
}
