// Replays a list of kernels, with the threads forked once. Nothing here is written to, so threads may share a graph.
#include <cstring>

#include "parallel.h"
#include "team.h"

// These mirror cpu/graphs/replay.py. A slot is a block of memory whose address differs from call to call.
struct Pointer {
  int64_t field;  // where it lies in its step's problem
  int64_t slot, offset;
};

struct Step {
  void (*kernel)(const void* problem, char* workspace, const Threads*);
  const char* problem;
  int64_t problem_bytes;
  const Pointer* pointers;
  int64_t pointer_count;
  int64_t workspace;  // its offset in the first slot, or -1
};

// For benchmarks: how long a step took, and how much of that was shared among the threads.
struct Timing {
  int64_t nanoseconds, shared_nanoseconds;
};

constexpr int64_t kLargestProblem = 512;

static void run_step(const Step& step, char* const* slots, const Threads& threads) {
  alignas(64) char problem[kLargestProblem];
  std::memcpy(problem, step.problem, step.problem_bytes);
  for (const Pointer* pointer = step.pointers; pointer < step.pointers + step.pointer_count; ++pointer) {
    const char* address = slots[pointer->slot] + pointer->offset;
    std::memcpy(problem + pointer->field, &address, sizeof(address));
  }
  step.kernel(problem, step.workspace < 0 ? nullptr : slots[0] + step.workspace, &threads);
}

// `timings` may be null.
extern "C" void run_steps(const Step* steps, int64_t count, char* const* slots, Timing* timings,
                          const Threads* threads) {
  Team team;
  const std::thread::id caller = std::this_thread::get_id();
  auto lead_or_help = [&] {
    if (std::this_thread::get_id() != caller) return team.help();
    const Threads forked = {nullptr, threads->count, &team};
    for (int64_t i = 0; i < count; ++i) {
      const int64_t start = timings ? nanoseconds_now() : 0;
      team.shared_nanoseconds = timings ? &timings[i].shared_nanoseconds : nullptr;
      run_step(steps[i], slots, forked);
      if (timings) timings[i].nanoseconds += nanoseconds_now() - start;
    }
    team.dismiss();
  };
  const auto call = [](void* work) { (*static_cast<decltype(lead_or_help)*>(work))(); };
  run_on_threads(*threads, threads->count, call, &lead_or_help);
}
