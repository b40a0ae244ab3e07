// A thread pool for parallel loops. Its threads take ranges of one job from a shared counter, spin
// briefly when there are none, and then sleep. The caller works too.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels.h"

namespace tightfit {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Covers [0, count) with calls of body(begin, end). `grain` is the fewest items that are worth a
  // range. It is only a hint: the last range may be shorter, and a worker may still see the grain
  // of the job before. One job runs at a time, and `body` must not throw.
  template <class Body>
  void run(Size count, Size grain, const Body& body) {
    if (count <= 0) return;
    if (count <= grain || workers_.empty()) return body(Size{0}, count);
    const auto call = [](const void* erased, Size begin, Size end) {
      (*static_cast<const Body*>(erased))(begin, end);
    };
    run_parallel({call, &body, count}, grain);
  }

 private:
  struct Job {
    void (*call)(const void* body, Size begin, Size end);
    const void* body;
    Size count;
  };

  void run_parallel(Job job, Size grain);
  bool run_one_range();
  void worker_loop();
  void stop();

  const Size threads_;
  std::vector<std::thread> workers_;
  alignas(64) std::atomic<Size> unclaimed_{0};
  std::atomic<Size> grain_{1};
  Job job_{};
  alignas(64) std::atomic<Size> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace tightfit
