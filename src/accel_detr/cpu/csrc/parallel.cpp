#include "parallel.h"

#include <thread>
#include <vector>

#include "team.h"

void run_on_threads(const Threads& threads, int64_t useful, void (*work)(void*), void* argument) {
  if (threads.count <= 1 || useful <= 1) return work(argument);
  if (threads.team) return threads.team->share(work, argument);
  // Always the whole team: libgomp ends the threads that a smaller team leaves out.
  if (threads.fork_join) return threads.fork_join(work, argument, static_cast<unsigned>(threads.count), 0);
  std::vector<std::thread> helpers;
  try {
    for (int64_t i = 1; i < std::min(threads.count, useful); ++i) helpers.emplace_back(work, argument);
  } catch (...) {  // out of threads: those that started share the work
  }
  work(argument);
  for (std::thread& helper : helpers) helper.join();
}
