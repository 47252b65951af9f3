// Asks the CPU itself what it can run. /proc/cpuinfo exists on Linux alone, and under an emulator describes the host.
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>

namespace {

enum Register { kEax, kEbx, kEcx };
// The registers that the system must save when it switches threads, as bits of XCR0.
constexpr unsigned kYmm = 0x06, kZmm = 0xe6;

constexpr struct {
  const char* name;
  unsigned leaf, subleaf, answer, bit, state;
} kExtensions[] = {
    {"fma", 1, 0, kEcx, 12, kYmm},        {"f16c", 1, 0, kEcx, 29, kYmm},      {"bmi", 7, 0, kEbx, 3, kYmm},
    {"avx2", 7, 0, kEbx, 5, kYmm},        {"bmi2", 7, 0, kEbx, 8, kYmm},       {"avx512f", 7, 0, kEbx, 16, kZmm},
    {"avx512dq", 7, 0, kEbx, 17, kZmm},   {"avx512bw", 7, 0, kEbx, 30, kZmm},  {"avx512vl", 7, 0, kEbx, 31, kZmm},
    {"avx512vnni", 7, 0, kEcx, 11, kZmm}, {"avxvnni", 7, 1, kEax, 4, kYmm},    {"avx512bf16", 7, 1, kEax, 5, kZmm},
};

bool is_set(unsigned leaf, unsigned subleaf, unsigned answer, unsigned bit) {
  unsigned r[4];
  return __get_cpuid_count(leaf, subleaf, r, r + 1, r + 2, r + 3) && (r[answer] >> bit & 1);
}

bool is_saved(unsigned state) {
  if (!is_set(1, 0, kEcx, 27)) return false;  // no XGETBV
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return (low & state) == state;
}

}  // namespace
#endif

extern "C" int has_extension([[maybe_unused]] const char* name) {
#if defined(__x86_64__)
  for (const auto& one : kExtensions) {
    if (!std::strcmp(name, one.name)) return is_saved(one.state) && is_set(one.leaf, one.subleaf, one.answer, one.bit);
  }
#endif
  return false;
}
