// Intel's matrix units, which multiply tiles of 16 rows by 64 bytes. The weights are the other rows' panels.
#pragma once

#include "floats.h"
#include "int8.h"

#if defined(ACCEL_DETR_HAS_AMX)
namespace amx {

using simd::kLanes;
using simd::Wide;

constexpr int kRows = 32, kColumns = 32, kStepBytes = 64;
constexpr int64_t kPanelRowBytes = 4 * kColumns, kPanelStepBytes = 16 * kPanelRowBytes;

constexpr int64_t round_up(int64_t count, int64_t multiple) { return divide_up(count, multiple) * multiple; }

// While it lives, this thread's eight tiles are 16 rows of 64 bytes. Releasing them keeps switching threads cheap.
struct Tiles {
  Tiles() {
    alignas(64) static constexpr struct {
      uint8_t palette = 1, unused[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    configure_tiles(&kShapes);
  }
  ~Tiles() { release_tiles(); }
};

// Tiles 0 to 3 are the sums of 32 rows and 32 columns, 4 and 5 hold the rows, and 6 and 7 the weights.
INLINED void clear_sums() { zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>(); }

template <bool kIntegers>
INLINED void add_step(const char* rows, int64_t stride, const char* panel) {
  load_tile<4>(rows, stride);
  stream_tile<6>(panel, kPanelRowBytes);
  multiply_tiles<kIntegers, 0, 4, 6>();
  stream_tile<7>(panel + kStepBytes, kPanelRowBytes);
  multiply_tiles<kIntegers, 1, 4, 7>();
  load_tile<5>(rows + 16 * stride, stride);
  multiply_tiles<kIntegers, 2, 5, 6>();
  multiply_tiles<kIntegers, 3, 5, 7>();
}

template <bool kIntegers>
INLINED void add_product(const char* rows, int64_t stride, const char* panel, int64_t bytes) {
  for (const char* end = rows + bytes; rows < end; rows += kStepBytes, panel += kPanelStepBytes) {
    add_step<kIntegers>(rows, stride, panel);
  }
}

// The stride counts words.
template <typename Word>
INLINED void store_sums(Word* target, int64_t stride) {
  store_tile<0>(target, 4 * stride), store_tile<1>(target + 16, 4 * stride);
  store_tile<2>(target + 16 * stride, 4 * stride), store_tile<3>(target + 16 * stride + 16, 4 * stride);
}

// A format with the panels of `Row`, whose depth is filled up with zeros to whole steps.
template <typename Row>
struct Format : Row {
  static constexpr int kRows = amx::kRows, kPerStep = 8 * kStepBytes / Row::kInputBits;
  static_assert(Row::kColumns == amx::kColumns);

  static constexpr int64_t step_bytes(int64_t depth) { return divide_up(depth, kPerStep) * kStepBytes; }
  static constexpr int64_t panel_bytes(int64_t depth) { return Row::panel_bytes(round_up(depth, kPerStep)); }

  static void pack_panel(const typename Row::Number* source, int64_t stride, int64_t columns, int64_t depth, char* panel) {
    std::memset(panel + Row::panel_bytes(depth), 0, panel_bytes(depth) - Row::panel_bytes(depth));
    Row::pack_panel(source, stride, columns, depth, panel);
  }
};
using Integers = Format<Int8<Vnni, 8, 2>>;
using Halves = Format<BFloat16<12, 2>>;

// The tiles' own loop, on every thread and within the L1 cache. Returns the number of operations.
template <typename Row>
double repeat_product(int64_t times, const Threads* threads) {
  constexpr int64_t kBytes = 512;
  parallel_for(*threads, threads->count, [&](int64_t) {
    alignas(64) const char zeros[kBytes * kColumns] = {};
    const Tiles tiles;
    clear_sums();
    for (int64_t i = 0; i < times; ++i) add_product<Row::kPacksInput>(zeros, kBytes, zeros, kBytes);
  });
  return 2.0 * kRows * kColumns * (kBytes / kStepBytes * Row::kPerStep) * times * threads->count;
}

}  // namespace amx
#endif
