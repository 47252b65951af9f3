// Runs numbered tasks on torch's own threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

class Team;

// Mirrors cpu/native.py.
struct Threads {
  // GOMP_parallel from the OpenMP runtime that torch loaded, or null. Linking a runtime of our own would start a second
  // pool, which would compete with torch's spinning threads.
  void (*fork_join)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
  int64_t count;
  Team* team;  // threads that a graph has forked already, or null
};

constexpr Threads kOneThread = {nullptr, 1, nullptr};

constexpr int64_t divide_up(int64_t total, int64_t part) { return (total + part - 1) / part; }

// Calls work(argument) on up to `threads.count` threads, of which `useful` would find something to do.
void run_on_threads(const Threads& threads, int64_t useful, void (*work)(void*), void* argument);

// The tasks that one worker has left. It takes them from the front, and others from the back.
class alignas(64) Share {
 public:
  void assign(int64_t begin, int64_t end) { ends_.store(uint64_t(end) << 32 | begin, std::memory_order_relaxed); }

  // Returns a task, or -1.
  int64_t take(bool is_own) {
    for (uint64_t ends = ends_.load(std::memory_order_relaxed);;) {
      const uint64_t begin = uint32_t(ends), end = ends >> 32;
      if (begin == end) return -1;
      const uint64_t rest = is_own ? ends + 1 : ends - (uint64_t(1) << 32);
      if (ends_.compare_exchange_weak(ends, rest, std::memory_order_relaxed)) return is_own ? begin : end - 1;
    }
  }

 private:
  std::atomic<uint64_t> ends_;
};

constexpr int64_t kMostWorkers = 256;

// Calls task(index, worker). Tasks that run at the same time have different workers, all below min(threads, tasks).
//
// Each worker goes through neighbouring tasks, which find each other's operands in its cache, and then helps the rest.
template <typename Task>
void parallel_for_workers(const Threads& threads, int64_t tasks, const Task& task) {
  const int64_t workers = std::min({threads.count, tasks, kMostWorkers});
  Share shares[kMostWorkers];
  for (int64_t i = 0; i < workers; ++i) shares[i].assign(i * tasks / workers, (i + 1) * tasks / workers);
  std::atomic<int64_t> arrivals{0};
  auto drain = [&] {
    const int64_t worker = arrivals.fetch_add(1, std::memory_order_relaxed);
    for (int64_t i = 0; worker < workers && i < workers; ++i) {
      Share& share = shares[(worker + i) % workers];
      for (int64_t index; (index = share.take(i == 0)) >= 0;) task(index, worker);
    }
  };
  run_on_threads(threads, tasks, [](void* work) { (*static_cast<decltype(drain)*>(work))(); }, &drain);
}

template <typename Task>
void parallel_for(const Threads& threads, int64_t tasks, const Task& task) {
  parallel_for_workers(threads, tasks, [&](int64_t index, int64_t) { task(index); });
}

// Calls task(begin, end) on parts of `count` items that each touch about `numbers` numbers.
template <typename Task>
void parallel_for_ranges(const Threads& threads, int64_t count, int64_t numbers, const Task& task) {
  constexpr int64_t kFewestNumbers = 4096;  // for less, handing a task over costs as much as doing it
  const int64_t tasks = std::min({count, 16 * threads.count, divide_up(count * numbers, kFewestNumbers)});
  parallel_for(threads, tasks, [&](int64_t index) { task(index * count / tasks, (index + 1) * count / tasks); });
}
