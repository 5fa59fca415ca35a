#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "trace.h"

namespace forerun {

// Persistent workers, joined by the caller. Each thread starts on a contiguous share of the tasks,
// so that its memory streams run on, then takes leftovers from the far end of a few others' shares.
// The caller waits for tasks, not for threads: a descheduled idle worker delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(shares_.size()); }

  // The threads that tasks are shared among. The others sleep.
  int active() const { return active_.load(std::memory_order_relaxed); }
  void set_active(int threads);

  // Held around every call but size(): the pool serves one caller at a time.
  std::mutex& owner() { return owner_; }

  // Calls body(task, thread) for each task below `tasks`. The body must not throw. `bytes` only goes into a trace.
  template <class Body>
  void run(int tasks, const Body& body, size_t bytes = 0) {
    if (trace_ && tasks > 1) {
      trace_->run(tasks, bytes, body);
    } else if (tasks == 1 || active() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
    } else if (tasks > 0) {
      share_out(tasks, &body,
                [](const void* f, int task, int thread) { (*static_cast<const Body*>(f))(task, thread); });
    }
  }

  // Between these calls, work is cut for the active threads, but the caller does it alone.
  void start_trace();
  std::vector<Stage> finish_trace();

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
  };

  struct Workers {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;      // for the active ones, when there is a job
    std::condition_variable activate;  // for the others
  };

  void share_out(int tasks, const void* body, Call call);
  int take_from(int share, int thread);
  void drain(int thread);
  void report(int tasks);
  void work(int thread);
  void stop();

  std::vector<Share> shares_;
  std::mutex owner_;
  std::unique_ptr<Workers> workers_ = std::make_unique<Workers>();
  const int process_;
  std::optional<Trace> trace_;
  std::atomic<int> active_;
  std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0};

  // Read only by a thread that holds a task, while the job cannot end.
  alignas(128) const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint32_t> job_{0};
  alignas(128) std::atomic<int> unfinished_{0};
};

// Tells a task whether it is the last of its group to finish. That one can go on with the group's results,
// where another stage would cost a barrier.
class Arrivals {
 public:
  explicit Arrivals(size_t groups) : counts_(groups) {}

  // A task brings a part of the whole. The last leaves the group ready to be used again.
  bool is_last(size_t group, int whole, int part = 1) {
    if (part == whole) return true;
    if (counts_[group].fetch_add(part, std::memory_order_acq_rel) + part < whole) return false;
    counts_[group].store(0, std::memory_order_relaxed);
    return true;
  }

 private:
  std::vector<std::atomic<int>> counts_;
};

}  // namespace forerun
