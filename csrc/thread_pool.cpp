#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "os.h"

namespace forerun {
namespace {

// Some microseconds: longer than most gaps inside a step, shorter than a task.
constexpr int kSpins = 512;
// About as long as a running worker takes to start on its share.
constexpr int kSpinsBeforeSweep = 16;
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

ThreadPool::ThreadPool(int threads) : shares_(checked_count(threads)), process_(os::process_id()), active_(threads) {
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
  workers_->activate.notify_all();
  for (std::thread& worker : workers_->threads) worker.join();
}

void ThreadPool::set_active(int threads) {
  threads = std::clamp(threads, 1, size());
  const int before = active();
  if (threads == before) return;
  active_ = threads;
  if (threads > before && !trace_ && os::process_id() == process_) {
    const std::lock_guard lock(workers_->mutex);
    workers_->activate.notify_all();
  }
}

void ThreadPool::start_trace() {
  set_active(1);
  trace_.emplace();
}

std::vector<Stage> ThreadPool::finish_trace() {
  if (!trace_) throw std::invalid_argument("no trace has been started");
  set_active(1);  // those that the trace made active were never woken
  return std::exchange(trace_, std::nullopt)->finish();
}

void ThreadPool::share_out(int tasks, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const int threads = active();
  const auto boundary = [&](int thread) { return (uint64_t(tasks) * thread + threads - 1) / threads; };
  for (int thread = 0; thread < threads; ++thread)
    shares_[thread].range.store(boundary(thread) | boundary(thread + 1) << 32, std::memory_order_release);
  ++job_;
  if (sleepers_ > 0 && os::process_id() == process_) {
    const std::lock_guard lock(workers_->mutex);
    workers_->wake.notify_all();
  }
  drain(0);

  const auto is_finished = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
  for (int spin = 0; spin < kSpinsBeforeSweep && !is_finished(); ++spin) os::spin_pause();
  // A share is left over if its owner and all who steal from it are descheduled.
  for (int share = 1; share < threads && !is_finished(); ++share) report(take_from(share, 0));
  while (!wait_briefly(is_finished)) std::this_thread::sleep_for(std::chrono::microseconds(50));
}

int ThreadPool::take_from(int share, int thread) {
  int done = 0;
  for (int task; (task = claim(shares_[share].range, share == thread)) >= 0; ++done) call_(body_, task, thread);
  return done;
}

// A thread steals from those 1, 2, 4 and so on places further: near and far, but never from all.
void ThreadPool::drain(int thread) {
  const int threads = active();
  int done = take_from(thread, thread);
  for (int offset = 1; offset < threads; offset *= 2) done += take_from((thread + offset) % threads, thread);
  report(done);
}

void ThreadPool::report(int tasks) {
  if (tasks) unfinished_.fetch_sub(tasks, std::memory_order_release);
}

void ThreadPool::work(int thread) {
  const os::FlushDenormals mode;
  const auto is_needed = [&] { return thread < active_ || stopping_; };
  for (uint32_t seen = 0;;) {
    const auto has_news = [&] { return job_ != seen || !is_needed(); };
    if (!wait_briefly(has_news)) {
      std::unique_lock lock(workers_->mutex);
      ++sleepers_;
      workers_->wake.wait(lock, has_news);
      --sleepers_;
    }
    if (!is_needed()) {
      std::unique_lock lock(workers_->mutex);
      workers_->activate.wait(lock, is_needed);
    }
    seen = job_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace forerun
