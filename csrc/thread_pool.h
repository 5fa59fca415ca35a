#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace forerun {

// Persistent workers, joined by the caller. Each thread starts on a contiguous share of the tasks,
// so that its memory streams run on, then takes leftovers from the far end of the others' shares.
// The caller waits for tasks, not for threads: a descheduled idle worker delays nobody.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(shares_.size()); }

  // Held around run(), which serves one caller at a time.
  std::mutex& owner() { return owner_; }

  // Calls body(task, thread) for each task below `tasks`. The body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1 || size() == 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
    } else if (tasks > 0) {
      share_out(tasks, &body,
                [](const void* f, int task, int thread) { (*static_cast<const Body*>(f))(task, thread); });
    }
  }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // the next task in the low half, the end in the high half
  };

  struct Workers {
    std::vector<std::thread> threads;
    std::mutex mutex;
    std::condition_variable wake;
  };

  void share_out(int tasks, const void* body, Call call);
  void drain(int thread);
  void work(int thread);
  void stop();

  std::vector<Share> shares_;
  std::mutex owner_;
  std::unique_ptr<Workers> workers_ = std::make_unique<Workers>();
  const int process_;
  std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0};

  // Read only by a thread that holds a task, while the job cannot end.
  alignas(128) const void* body_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint32_t> job_{0};
  alignas(128) std::atomic<int> unfinished_{0};
};

}  // namespace forerun
