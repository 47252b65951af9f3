// A CUDA driver with two GPUs that runs kernels on the host. NVIDIA's real Python bindings load it as libcuda.so.1.
//
// A module's image is the path of a library that was compiled with device.h. Two workers take blocks in turn, and each
// CUDA thread is a fiber. This file is never instrumented: ThreadSanitizer is told of barriers and of nothing else, so
// it sees every race that CUDA allows, whatever order the fibers happen to run in.
#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

extern "C" {
[[gnu::weak]] void *__tsan_create_fiber(unsigned), *__tsan_get_current_fiber();
[[gnu::weak]] void __tsan_destroy_fiber(void*), __tsan_switch_to_fiber(void*, unsigned);
[[gnu::weak]] void __tsan_acquire(void*), __tsan_release(void*);
}

namespace {

constexpr int kWorkers = 2, kMaxThreads = 1024, kStackBytes = 64 << 10;
enum Status { kOk = 0, kInvalidValue = 1, kNotInitialized = 3, kInvalidDevice = 101, kInvalidImage = 200,
              kInvalidContext = 201, kInvalidHandle = 400, kNotFound = 500, kLaunchFailed = 719 };

struct Context { int device; } contexts[2] = {{0}, {1}};
struct Module { void* library; Context* context; };
struct Function { void (*entry)(void**); Context* context; unsigned most_shared_bytes = 48 << 10; };
struct Words { unsigned at[8]; };
bool initialized = false;
thread_local std::vector<Context*> stack;
Context* current() { return stack.empty() ? nullptr : stack.back(); }

struct Fiber {
  void *jump[5], *sanitizer;
  enum { kReady, kAtExchange, kAtBarrier, kDone } state;
  unsigned barriers;
  Words sent;
};

struct Worker {
  Function* function;
  void** parameters;
  unsigned block, size, thread;
  char* shared;
  Words exchanged[32];  // by the warp that is running
  Fiber scheduler;
  std::vector<Fiber> fibers;
  char block_start, block_end, barrier[2];  // only their addresses matter, to ThreadSanitizer
};
thread_local Worker* worker;

void acquire(void* event) { if (__tsan_acquire) __tsan_acquire(event); }
void release(void* event) { if (__tsan_release) __tsan_release(event); }

[[gnu::noinline]] void enter(Fiber& to) {
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.sanitizer, 1);  // 1: this orders no memory
  __builtin_longjmp(to.jump, 1);
}
[[gnu::noinline]] void hand_over(Fiber& from, Fiber& to) {
  if (!__builtin_setjmp(from.jump)) enter(to);
}
Fiber& wait_as(decltype(Fiber::state) state) {
  Fiber& self = worker->fibers[worker->thread];
  self.state = state;
  hand_over(self, worker->scheduler);
  return self;
}

void fiber_main() {
  for (;;) {
    wait_as(Fiber::kDone);
    acquire(&worker->block_start);
    worker->function->entry(worker->parameters);
    release(&worker->block_end);
  }
}

[[gnu::noinline]] void start_fiber(char* memory) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {memory, 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(worker->fibers[worker->thread].sanitizer, 1);
  setcontext(&context);
}

// False if threads wait for others that have left, or that wait for something else.
bool run_block(Worker& w) {
  for (Fiber& fiber : w.fibers) fiber.state = Fiber::kReady, fiber.barriers = 0;
  for (;;) {
    unsigned done = 0;
    for (unsigned first = 0; first < w.size; first += 32) {
      Fiber* warp = &w.fibers[first];
      for (;;) {
        for (w.thread = first; w.thread < first + 32; ++w.thread) hand_over(w.scheduler, w.fibers[w.thread]);
        for (int lane = 0; lane < 32; ++lane) if (warp[lane].state != warp->state) return false;
        if (warp->state != Fiber::kAtExchange) break;
        for (int lane = 0; lane < 32; ++lane) w.exchanged[lane] = warp[lane].sent;
      }
      done += warp->state == Fiber::kDone ? 32 : 0;
    }
    if (done) return done == w.size;
  }
}

void work(Function* function, void** parameters, unsigned first, unsigned blocks, unsigned size, unsigned shared_bytes,
          bool* failed) {
  Worker w{function, parameters, 0, size};
  worker = &w;
  if (posix_memalign((void**)&w.shared, 1024, shared_bytes)) abort();
  w.fibers.resize(size);
  char* stacks = (char*)mmap(nullptr, size_t(size) * kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (__tsan_get_current_fiber) w.scheduler.sanitizer = __tsan_get_current_fiber();
  for (w.thread = 0; w.thread < size; ++w.thread) {
    if (__tsan_create_fiber) w.fibers[w.thread].sanitizer = __tsan_create_fiber(0);
    if (!__builtin_setjmp(w.scheduler.jump)) start_fiber(stacks + size_t(w.thread) * kStackBytes);
  }
  // Blocks of one worker follow each other, because they reuse its shared memory. Neighbours never do.
  for (w.block = first; w.block < blocks && !*failed; w.block += kWorkers) {
    release(&w.block_start);
    *failed = !run_block(w);
    acquire(&w.block_end);
  }
  if (__tsan_destroy_fiber) for (Fiber& fiber : w.fibers) __tsan_destroy_fiber(fiber.sanitizer);
  free(w.shared);
  munmap(stacks, size_t(size) * kStackBytes);
}

}  // namespace

extern "C" {

struct Index { unsigned x; };
Index emulated_thread() { return {worker->thread}; }
Index emulated_block() { return {worker->block}; }
Index emulated_block_size() { return {worker->size}; }

void __syncthreads() {
  void* event = &worker->barrier[worker->fibers[worker->thread].barriers++ % 2];
  release(event);
  wait_as(Fiber::kAtBarrier);
  acquire(event);
}

char* emulated_shared_memory() { return worker->shared; }

const Words* emulated_exchange(Words sent) {
  worker->fibers[worker->thread].sent = sent;
  wait_as(Fiber::kAtExchange);
  return worker->exchanged;
}

uintptr_t last_stream;
int last_device, launches, overlapping_launches;

int cuInit(unsigned flags) { return flags ? kInvalidValue : (initialized = true, kOk); }
int cuDriverGetVersion(int* version) { return *version = 13000, kOk; }
int cuDeviceGet(int* device, int ordinal) {
  return !initialized ? kNotInitialized : ordinal < 0 || ordinal > 1 ? kInvalidDevice : (*device = ordinal, kOk);
}
int cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int kMajorVersion = 75, kMostSharedBytes = 97;
  if (attribute != kMajorVersion && attribute != kMostSharedBytes) return kInvalidValue;
  return *value = attribute == kMajorVersion ? 9 : 227 << 10, kOk;
}
int cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int kMostDynamicSharedBytes = 8;
  if (attribute != kMostDynamicSharedBytes || value > 227 << 10) return kInvalidValue;
  return function->most_shared_bytes = value, kOk;
}
int cuDevicePrimaryCtxRetain(Context** context, int device) { return *context = &contexts[device], kOk; }
int cuCtxGetCurrent(Context** context) { return initialized ? (*context = current(), kOk) : kNotInitialized; }
int cuCtxPushCurrent(Context* context) { return context ? (stack.push_back(context), kOk) : kInvalidValue; }
int cuCtxPopCurrent(Context** context) { return current() ? (*context = current(), stack.pop_back(), kOk) : kInvalidContext; }

int cuModuleLoadData(Module** module, const char* image) {
  if (!current()) return kInvalidContext;
  void* library = dlopen(image, RTLD_NOW);
  return library ? (*module = new Module{library, current()}, kOk) : kInvalidImage;
}

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  if (module->context != current()) return kInvalidContext;
  void* entry = dlsym(module->library, ("emulated_" + std::string(name)).c_str());
  return entry ? (*function = new Function{(void (*)(void**))entry, current()}, kOk) : kNotFound;
}

// Streams are numbered by the tests: 0 is the default one, and the others of GPU n run from 1000 n + 1.
int cuLaunchKernel(Function* function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, uintptr_t stream, void** parameters,
                   void** extra) {
  if (!current()) return kInvalidContext;
  if (function->context != current() || (stream && int(stream / 1000) != current()->device)) return kInvalidHandle;
  if (!blocks || blocks >> 31 || !threads || threads > kMaxThreads || !parameters || extra) return kInvalidValue;
  if (grid_y * grid_z * block_y * block_z != 1 || threads % 32) return kInvalidValue;  // not emulated
  if (shared_bytes > function->most_shared_bytes) return kInvalidValue;
  last_stream = stream, last_device = current()->device, ++launches;
  bool failed[kWorkers] = {};
  std::vector<std::thread> workers;
  for (unsigned i = 0; i < kWorkers && i < blocks; ++i) {
    workers.emplace_back(work, function, parameters, i, blocks, threads, shared_bytes, failed + i);
  }
  for (std::thread& thread : workers) thread.join();
  return failed[0] || failed[1] ? kLaunchFailed : kOk;
}

struct LaunchConfig { unsigned grid[3], block[3], shared_bytes; uintptr_t stream; int* attributes; unsigned count; };

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** parameters, void** extra) {
  constexpr int kProgrammaticStreamSerialization = 6;
  if (config->count != 1 || config->attributes[0] != kProgrammaticStreamSerialization) return kInvalidValue;
  overlapping_launches += config->attributes[2];  // the value follows the id and its padding
  const unsigned *grid = config->grid, *block = config->block;
  return cuLaunchKernel(function, grid[0], grid[1], grid[2], block[0], block[1], block[2], config->shared_bytes,
                        config->stream, parameters, extra);
}

int cuGetExportTable(const void**, const void*) { return kNotFound; }  // NVRTC asks for the driver's cache

int cuGetProcAddress_v2(const char* name, void** address, int, uint64_t, int* found) {
  *address = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  if (found) *found = *address ? 0 : 1;
  return kOk;
}

}  // extern "C"
