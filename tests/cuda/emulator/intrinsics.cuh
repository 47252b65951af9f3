// The PTX instructions of csrc/intrinsics.cuh, which this file shadows, as NVIDIA documents them.
#pragma once

inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

inline void wait_for_earlier_kernels() {}
inline void prefetch(const void* address) { *static_cast<const volatile char*>(address); }
inline char* shared_memory() { return emulated_shared_memory(); }

// A copy spoils its target at once, and arrives as late as it may.
struct Copies {
  struct { void* target; const void* source; int bytes; unsigned group; } ring[64];
  unsigned started, arrived, groups;

  static Copies& own() {
    static thread_local Copies all[256];
    return all[threadIdx.x];
  }
};

inline void start_copy(void* target, const void* source, int bytes) {
  Copies& copies = Copies::own();
  if (copies.started - copies.arrived == 64 || bytes < 0 || bytes > 16) __builtin_trap();
  *checked(static_cast<uint4*>(target)) = {~0u, ~0u, ~0u, ~0u};
  copies.ring[copies.started++ % 64] = {target, checked(static_cast<const uint4*>(source)), bytes, copies.groups};
}

inline void end_group_of_copies() { ++Copies::own().groups; }

template <int Groups>
void wait_for_copies_but_the_last() {
  Copies& copies = Copies::own();
  for (; copies.arrived < copies.started; ++copies.arrived) {
    const auto& copy = copies.ring[copies.arrived % 64];
    if (copy.group + Groups >= copies.groups) return;
    uint4 arriving = {};
    memcpy(&arriving, copy.source, copy.bytes);
    *static_cast<uint4*>(copy.target) = arriving;
  }
}

inline void load_matrices(unsigned (&words)[4], const void* row) {
  const uint4 own = *checked(static_cast<const uint4*>(row));
  const Words* rows = emulated_exchange({own.x, own.y, own.z, own.w});
  const unsigned lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) words[i] = rows[8 * i + lane / 4].at[lane % 4];
}

// Lane 4 g + t holds word t of each 16 bytes: of a's rows g and g + 8, and of b's row g. Its sums are those of the same
// rows of a with b's rows 2 t and 2 t + 1.
template <typename Dot>
void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, Dot dot) {
  const Words* lanes = emulated_exchange({a[0], a[1], a[2], a[3], b0, b1});
  const unsigned lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const Words *of_a = lanes + lane / 4 * 4, *of_b = lanes + (lane % 4 * 2 + i % 2) * 4;
    for (int word = 0; word < 8; ++word) sums[i] += dot(of_a[word % 4].at[word / 4 * 2 + i / 2], of_b[word % 4].at[4 + word / 4]);
  }
}

inline void multiply_add_f16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_add(sums, a, b0, b1, [](unsigned x, unsigned y) {
    return half_to_float(x) * half_to_float(y) + half_to_float(x >> 16) * half_to_float(y >> 16);
  });
}

inline void multiply_add_bf16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_add(sums, a, b0, b1, [](unsigned x, unsigned y) {
    return __uint_as_float(x << 16) * __uint_as_float(y << 16) + __uint_as_float(x >> 16 << 16) * __uint_as_float(y >> 16 << 16);
  });
}

inline void multiply_add_tf32(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_add(sums, a, b0, b1, [](unsigned x, unsigned y) { return __uint_as_float(x >> 13 << 13) * __uint_as_float(y >> 13 << 13); });
}

// Products in groups are done at once. A thread has the same sums as in multiply_add, for each eight of b's lines.
inline void publish_to_groups() {}
inline void begin_group_products() {}
inline void end_group_products() {}
template <int Eights>
void wait_for_group_products(float (&)[Eights][4]) {}

// The permutation acts on the bits of an address.
template <typename Widen>
void read_line(const char* first_line, int line, float (&numbers)[16], Widen widen) {
  for (int chunk = 0; chunk < 2; ++chunk) {
    const unsigned long long address = reinterpret_cast<unsigned long long>(first_line + 128 * line + 16 * chunk);
    unsigned short bits[8];
    memcpy(bits, checked(reinterpret_cast<const uint4*>(address ^ (address >> 7 & 7) << 4)), 16);
    for (int i = 0; i < 8; ++i) numbers[8 * chunk + i] = widen(bits[i]);
  }
}

template <typename Widen>
void add_group_product(float (*sums)[4], int columns, const char* a, const char* b, Widen widen) {
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
  float rows[2][16], column[16];
  for (int half = 0; half < 2; ++half) read_line(a, 16 * warp + 8 * half + lane / 4, rows[half], widen);
  for (int i = 0; i < columns / 4; ++i) {
    read_line(b, i / 2 * 8 + lane % 4 * 2 + i % 2, column, widen);
    for (int k = 0; k < 32; ++k) sums[i / 2][k / 16 * 2 + i % 2] += rows[k / 16][k % 16] * column[k % 16];
  }
}

template <int Columns>
void start_group_product_f16(float (*sums)[4], const char* a, const char* b) {
  add_group_product(sums, Columns, a, b, half_to_float);
}

template <int Columns>
void start_group_product_bf16(float (*sums)[4], const char* a, const char* b) {
  add_group_product(sums, Columns, a, b, [](unsigned bits) { return __uint_as_float(bits << 16); });
}
