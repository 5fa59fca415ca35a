#include "thread_pool.h"

#include <chrono>
#include <stdexcept>

#include "os.h"

namespace forerun {
namespace {

// Some microseconds: longer than most gaps inside a step, shorter than a task.
constexpr int kSpins = 512;
// Longer than the gap between two steps, so that workers sleep only when the engine is idle.
constexpr auto kYieldTime = std::chrono::milliseconds(2);

// Spins, then yields; gives up after kYieldTime.
template <class Ready>
bool wait_briefly(Ready ready) {
  for (int spin = 0; spin < kSpins; ++spin) {
    if (ready()) return true;
    os::spin_pause();
  }
  const auto deadline = std::chrono::steady_clock::now() + kYieldTime;
  while (!ready()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// Takes the first or the last task of a range; -1 if it is empty.
int claim(std::atomic<uint64_t>& range, bool first) {
  for (uint64_t seen = range.load(std::memory_order_relaxed);;) {
    const uint32_t next = uint32_t(seen), end = uint32_t(seen >> 32);
    if (next == end) return -1;
    if (range.compare_exchange_weak(seen, first ? seen + 1 : seen - (uint64_t(1) << 32), std::memory_order_acquire,
                                    std::memory_order_relaxed))
      return int(first ? next : end - 1);
  }
}

size_t checked_count(int threads) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  return size_t(threads);
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(checked_count(threads)), process_(os::process_id()) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_->threads.emplace_back(&ThreadPool::work, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  // A forked child has no workers to join; there the caller has been doing every task itself.
  if (os::process_id() == process_) {
    stop();
  } else {
    static_cast<void>(workers_.release());
  }
}

void ThreadPool::stop() {
  {
    const std::lock_guard lock(workers_->mutex);
    stopping_ = true;
    ++job_;
  }
  workers_->wake.notify_all();
  for (std::thread& worker : workers_->threads) worker.join();
}

void ThreadPool::share_out(int tasks, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const auto boundary = [&](int thread) { return (uint64_t(tasks) * thread + size() - 1) / size(); };
  for (int thread = 0; thread < size(); ++thread)
    shares_[thread].range.store(boundary(thread) | boundary(thread + 1) << 32, std::memory_order_release);
  ++job_;
  if (sleepers_ > 0 && os::process_id() == process_) {
    const std::lock_guard lock(workers_->mutex);
    workers_->wake.notify_all();
  }
  drain(0);
  while (!wait_briefly([&] { return unfinished_.load(std::memory_order_acquire) == 0; }))
    std::this_thread::sleep_for(std::chrono::microseconds(50));
}

void ThreadPool::drain(int thread) {
  int done = 0;
  for (int offset = 0; offset < size(); ++offset) {
    auto& range = shares_[(thread + offset) % size()].range;
    for (int task; (task = claim(range, offset == 0)) >= 0; ++done) call_(body_, task, thread);
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  const os::FlushDenormals mode;
  for (uint32_t seen = 0;;) {
    const auto has_job = [&] { return job_ != seen; };
    if (!wait_briefly(has_job)) {
      std::unique_lock lock(workers_->mutex);
      ++sleepers_;
      workers_->wake.wait(lock, has_job);
      --sleepers_;
    }
    seen = job_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace forerun
