// Runs numbered tasks on torch's own threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

// Mirrors cpu/native.py.
struct Threads {
  // GOMP_parallel from the OpenMP runtime that torch loaded, or null. Linking a runtime of our own would start a second
  // pool, which would compete with torch's spinning threads.
  void (*fork_join)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int64_t count;
};

constexpr Threads kOneThread = {nullptr, 1};

constexpr int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

// Calls work(argument) on up to `threads.count` threads, of which `useful` would find something to do.
void run_on_threads(const Threads& threads, int64_t useful, void (*work)(void*), void* argument);

// Calls task(index, worker). Tasks that run at the same time have different workers, all below min(threads, tasks).
template <typename Task>
void parallel_for_workers(const Threads& threads, int64_t tasks, const Task& task) {
  std::atomic<int64_t> next{0}, workers{0};
  auto drain = [&] {
    int64_t worker = -1;
    for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      if (worker < 0) worker = workers.fetch_add(1, std::memory_order_relaxed);
      task(index, worker);
    }
  };
  run_on_threads(threads, tasks, [](void* work) { (*static_cast<decltype(drain)*>(work))(); }, &drain);
}

template <typename Task>
void parallel_for(const Threads& threads, int64_t tasks, const Task& task) {
  parallel_for_workers(threads, tasks, [&](int64_t index, int64_t) { task(index); });
}
