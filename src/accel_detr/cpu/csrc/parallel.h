// Runs numbered tasks on torch's own threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

// Mirrors cpu/native.py.
struct Threads {
  // GOMP_parallel from the OpenMP runtime that torch loaded, or null. Linking a runtime of our own would start a second
  // pool, which would compete with torch's spinning threads.
  void (*fork_join)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int64_t count;
};

template <typename Task>
void parallel_for(const Threads& threads, int64_t tasks, const Task& task) {
  std::atomic<int64_t> next{0};
  auto drain = [&] {
    for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) task(index);
  };
  if (threads.count <= 1 || tasks <= 1) return drain();
  if (threads.fork_join) {
    // Always the whole team: libgomp ends the threads that a smaller team leaves out.
    return threads.fork_join([](void* work) { (*static_cast<decltype(drain)*>(work))(); }, &drain,
                             static_cast<unsigned>(threads.count), 0);
  }
  std::vector<std::thread> helpers;
  try {
    for (int64_t i = 1; i < std::min(threads.count, tasks); ++i) helpers.emplace_back(drain);
  } catch (...) {  // out of threads: those that started share the work
  }
  drain();
  for (std::thread& helper : helpers) helper.join();
}
