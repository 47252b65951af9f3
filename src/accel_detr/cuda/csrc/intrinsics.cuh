// All the inline PTX. It spares cuda_fp16.h, whose location depends on how CUDA was installed.
#pragma once

__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// From sm_90, a kernel may be launched while the one before it still runs. This waits until that one's results are
// there, and lets the next one start likewise. Before it, a kernel must neither read nor write memory.
__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The shared memory whose size was given at the launch.
__device__ inline char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];  // as products in groups need it
  return memory;
}

__device__ inline unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// Starts to fill 16 bytes of shared memory: `bytes` of them from `source`, and the rest with zeros.
__device__ inline void start_copy(void* target, const void* source, int bytes) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source), "r"(bytes)
               : "memory");
#else
  *static_cast<uint4*>(target) = bytes == 16 ? *static_cast<const uint4*>(source) : uint4{};
#pragma unroll 1
  for (int i = 0; i < bytes % 16; ++i) static_cast<char*>(target)[i] = static_cast<const char*>(source)[i];
#endif
}

__device__ inline void end_group_of_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int Groups>
__device__ inline void wait_for_copies_but_the_last() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Groups) : "memory");
#endif
}

// Each lane names 16 bytes of shared memory. Lane l gets word l % 4 of those that lane 8 i + l / 4 has named.
__device__ inline void load_matrices(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// A warp adds a [16, 32 bytes] times an [8, 32 bytes] transposed to its [16, 8] sums, on the tensor cores.
#define MULTIPLY_ADD(shape_and_types)                                                                          \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

__device__ inline void multiply_add_f16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  MULTIPLY_ADD("m16n8k16.row.col.f32.f16.f16.f32");
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
}

__device__ inline void multiply_add_bf16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  MULTIPLY_ADD("m16n8k16.row.col.f32.bf16.bf16.f32");
}

// It ignores the last 13 bits of each float.
__device__ inline void multiply_add_tf32(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  MULTIPLY_ADD("m16n8k8.row.col.f32.tf32.tf32.f32");
}

// Products in groups, on sm_90a alone: four warps multiply lines of 128 bytes where they lie in shared memory, while
// their threads go on. A line's chunks of 16 bytes are permuted by the line's number modulo 8.

// Lets such products see what this thread has put into shared memory, after the next barrier.
__device__ inline void publish_to_groups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void begin_group_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void end_group_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Eights>
__device__ inline void wait_for_group_products(float (&sums)[Eights][4]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int i = 0; i < 4 * Eights; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4]));  // keeps their readers after the wait
}

__device__ inline unsigned long long descriptor_of(const char* first_line) {
  constexpr unsigned long long kPermutesLines = 1ull << 62, kEightLinesApart = (1024ull / 16) << 32, kUnused = 1 << 16;
  return kPermutesLines | kEightLinesApart | kUnused | shared_address(first_line) % (1 << 18) / 16;
}

#define SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 1), SUMS_8(i + 2), SUMS_8(i + 3)
#define NAMES_32 "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define NAMES_64 NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define NAMES_128                                                                             \
  NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49" \
           ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define GROUP_PRODUCT(columns, types, ...)                                                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16." types " {" NAMES_##columns "}, %0, %1, 1, 1, 1, 0, 0;" \
               : "+l"(of_a), "+l"(of_b), __VA_ARGS__)
#define GROUP_PRODUCT_IN(types)                                                     \
  unsigned long long of_a = descriptor_of(a), of_b = descriptor_of(b);              \
  if constexpr (Columns == 32) GROUP_PRODUCT(32, types, SUMS_32(0));                \
  if constexpr (Columns == 64) GROUP_PRODUCT(64, types, SUMS_32(0), SUMS_32(4));    \
  if constexpr (Columns == 128) GROUP_PRODUCT(128, types, SUMS_32(0), SUMS_32(4), SUMS_32(8), SUMS_32(12))

// Starts to add 32 bytes of 64 lines at `a` times those of Columns lines at `b`. Each warp has the sums of 16 of a's.
template <int Columns>
__device__ inline void start_group_product_f16(float (*sums)[4], const char* a, const char* b) {
  GROUP_PRODUCT_IN("f32.f16.f16");
}

template <int Columns>
__device__ inline void start_group_product_bf16(float (*sums)[4], const char* a, const char* b) {
  GROUP_PRODUCT_IN("f32.bf16.bf16");
}
