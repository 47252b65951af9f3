// The heart of every dense kernel: a tile of a matrix product that stays in registers.
//
// The left matrix is read through a pointer to each row. The right one is packed into panels of kColumns columns, with
// zeros after the last column. A number format derives from Tile, and says how to pack and multiply them:
//
//   Number, kPacksInput   what its unpacked operands hold, and whether rows go through its pack_row first
//   skippable_words       how many words of a depth it can leave out if they are zero
//   panel_bytes, pack_panel, add_product
#pragma once

#include "parallel.h"
#include "simd.h"
#include "zeros.h"

constexpr int kLine = 16, kLineBytes = 64;  // a cache line, in floats and in bytes
constexpr int kPageBytes = 4096;            // the CPU's own prefetching stops at the end of one

// Memory that will be wanted soon. It may lie outside any array, which a pointer may not.
struct Ahead {
  uintptr_t address;

  template <typename T>
  explicit Ahead(const T* base, int64_t offset = 0) : address(uintptr_t(base) + offset * sizeof(T)) {}

  // GCC drops calls of this as having no effect, unless they are inlined first.
  INLINED void fetch(int64_t bytes = 0) const {
    __builtin_prefetch(reinterpret_cast<const void*>(address + bytes), 0, 2);
  }
};

template <int Rows, int Vectors>
struct Tile {
  static constexpr int kRows = Rows, kVectors = Vectors, kColumns = Vectors * simd::kLanes;

  simd::Wide sums[kRows][kVectors];

  template <typename T>
  INLINED void store(T* target, int64_t stride) const {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) simd::store(target + r * stride + v * simd::kLanes, sums[r][v]);
    }
  }

  // Every format multiplies words of 32 bits: one fp32, two bf16 or four int8. A panel is [words, kColumns] of them.
  template <typename Sum, typename MultiplyAdd>
  static INLINED void step(Sum (&totals)[kRows][kVectors], const char* const* rows, const char* panel, int64_t word,
                           MultiplyAdd multiply_add) {
    simd::Bits right[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      right[v] = simd::read<simd::Bits>(panel + 4 * (word * kColumns + v * simd::kLanes));
    }
    UNROLLED for (int r = 0; r < kRows; ++r) {
      const simd::Bits left = simd::read<uint32_t>(rows[r] + 4 * word) + simd::Bits{};
      UNROLLED for (int v = 0; v < kVectors; ++v) multiply_add(totals[r][v], left, right[v]);
    }
  }

  // Meanwhile asks for 16 bytes a word from `ahead` on: a line at a time, they hide behind the arithmetic.
  template <typename Sum, typename MultiplyAdd>
  static INLINED void steps(Sum (&totals)[kRows][kVectors], const char* const* rows, const char* panel, int64_t words,
                            Ahead ahead, MultiplyAdd multiply_add) {
    int64_t word = 0;
    for (; word + 4 <= words; word += 4) {
      ahead.fetch(16 * word);
      UNROLLED for (int i = 0; i < 4; ++i) step(totals, rows, panel, word + i, multiply_add);
    }
    for (int64_t i = 0; i < words % 4; ++i) step(totals, rows, panel, word + i, multiply_add);
  }

  // Asks for `kFetched` bytes a word, also for most of those that it leaves out.
  template <int kFetched, typename Sum, typename MultiplyAdd>
  static INLINED void some_steps(Sum (&totals)[kRows][kVectors], const char* const* rows, const char* panel,
                                 Needed needed, Ahead ahead, MultiplyAdd multiply_add) {
    for (const uint32_t* next = needed.words; next < needed.words + needed.count; ++next) {
      const int64_t word = *next;
      ahead.fetch(kFetched * word);
      step(totals, rows, panel, word, multiply_add);
    }
  }
};
