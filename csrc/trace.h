// A record of how work was cut into tasks, which benchmarks/cores.py replays on more cores.
#pragma once

#include <chrono>
#include <utility>
#include <vector>

namespace forerun {

// The tasks between two barriers. Times are in seconds.
struct Stage {
  double serial;  // on the calling thread, since the stage before
  size_t bytes;   // of weights and caches, which the tasks read from memory
  std::vector<double> tasks;
};

class Trace {
 public:
  // Runs the tasks one after another, and times each.
  template <class Body>
  void run(int tasks, size_t bytes, const Body& body) {
    Stage stage{lap(), bytes, std::vector<double>(tasks)};
    lap();
    for (int task = 0; task < tasks; ++task) {
      body(task, 0);
      stage.tasks[task] = lap();
    }
    stages_.push_back(std::move(stage));
    lap();
  }

  // The last stage has no tasks: it holds the serial time that came after them all.
  std::vector<Stage> finish() {
    stages_.push_back({lap(), 0, {}});
    return std::move(stages_);
  }

 private:
  using Clock = std::chrono::steady_clock;

  double lap() {
    const auto start = std::exchange(last_, Clock::now());
    return std::chrono::duration<double>(last_ - start).count();
  }

  std::vector<Stage> stages_;
  Clock::time_point last_ = Clock::now();
};

}  // namespace forerun
