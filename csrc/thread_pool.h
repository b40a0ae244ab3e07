// A thread pool for parallel loops. Each thread begins on its own share of a job, and then steals
// from the others' shares. With no job, it spins briefly and then sleeps. The caller works too, as
// thread 0.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "kernels.h"

namespace tightfit {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  Size threads() const { return std::ssize(shares_); }

  // Covers [0, count) with calls of body(begin, end). `grain` is the fewest items that are worth a
  // range. It is only a hint: a share's last range may be shorter, and a worker may still see the
  // grain of the job before. One job runs at a time, `body` must not throw, and `count` must fit in
  // 32 bits.
  template <class Body>
  void run(Size count, Size grain, const Body& body) {
    if (count <= 0) return;
    if (count <= grain || workers_.empty()) return body(Size{0}, count);
    const auto call = [](const void* erased, Size begin, Size end) {
      (*static_cast<const Body*>(erased))(begin, end);
    };
    run_job({call, &body}, count, grain);
  }

  // The CPU seconds of each of the smallest ranges of each job.
  using Trace = std::vector<std::vector<float>>;

  // While there is a trace, the caller runs every range itself, and times it. That shows how well
  // the work divides among more cores than this machine has.
  std::optional<Trace> trace;

 private:
  struct Job {
    void (*call)(const void* body, Size begin, Size end);
    const void* body;
  };

  struct alignas(8) Range {
    std::uint32_t begin, end;

    bool empty() const { return begin == end; }
  };

  // One thread's part of the job. It has cache lines of its own, which stay with that thread until
  // another runs out of work.
  struct alignas(128) Share {
    std::atomic<Range> unclaimed{Range{0, 0}};
    std::atomic<Size> unfinished{0};
    std::atomic<Size> grain{1};
    std::atomic<Size> shares{0};  // that the job is divided into
    Job job{};
  };

  struct alignas(128) Sleeper {
    std::atomic<bool> asleep{false};
    std::mutex mutex;
    std::condition_variable woken;
  };

  enum class End { front, back };

  void run_job(Job job, Size count, Size grain);
  void trace_job(Job job, Size count, Size grain);
  void work(Size thread);
  static bool run_range(Share& share, End from);
  void worker_loop(Size thread);
  bool has_work(Size thread) const;
  bool spin(Size thread) const;
  void sleep(Size thread);
  void wake(Size thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<Sleeper> sleepers_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_{false};
};

}  // namespace tightfit
