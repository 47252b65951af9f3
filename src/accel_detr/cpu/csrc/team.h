// Threads that stay together for a whole graph. One leads, and hands each parallel loop to those of the others that are
// ready. It never waits for a thread that the system has put aside between two loops.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

inline int64_t nanoseconds_now() { return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

class Team {
 public:
  // Where `share` adds the time that it takes, or null.
  int64_t* shared_nanoseconds = nullptr;

  // For the leader: calls work(argument), and lets the others call it too. It must finish whatever they leave.
  void share(void (*work)(void*), void* argument) {
    const int64_t start = shared_nanoseconds ? nanoseconds_now() : 0;
    work_ = work, argument_ = argument;
    state_.fetch_add(kNextLoop + kOpen, std::memory_order_release);
    work(argument);
    state_.fetch_sub(kOpen, std::memory_order_relaxed);
    for (int64_t spins = 0; state_.load(std::memory_order_acquire) & kHelpers; ++spins) wait(spins);
    if (shared_nanoseconds) *shared_nanoseconds += nanoseconds_now() - start;
  }

  void dismiss() { state_.fetch_add(kDismissed, std::memory_order_release); }

  // For the others: joins each loop once, until the team is dismissed.
  void help() {
    uint64_t last_loop = 0;
    for (int64_t spins = 0;; ++spins) {
      uint64_t state = state_.load(std::memory_order_relaxed);
      if (state & kDismissed) return;
      if (!(state & kOpen) || state / kNextLoop == last_loop) {
        wait(spins);
      } else if (state_.compare_exchange_weak(state, state + 1, std::memory_order_acquire)) {
        work_(argument_);
        state_.fetch_sub(1, std::memory_order_release);
        last_loop = state / kNextLoop, spins = 0;
      }
    }
  }

 private:
  // The parts of the state: how many helpers are inside a loop, two flags, and the loop's number.
  static constexpr uint64_t kHelpers = (1 << 20) - 1, kOpen = 1 << 20, kDismissed = 1 << 21, kNextLoop = 1 << 22;

  // With more threads than cores, the one that is waited for may need this core.
  static void wait(int64_t spins) {
    if (spins > 1000) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  alignas(64) std::atomic<uint64_t> state_{0};
  void (*work_)(void*) = nullptr;
  void* argument_ = nullptr;
};
