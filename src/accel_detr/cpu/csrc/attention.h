// Dense attention. A few queries at a time are scored against all keys, so that the scores never leave the cache.
#pragma once

#include <limits>

#include "problems.h"
#include "tile.h"

namespace attention {

using simd::kLanes;
using simd::Wide;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The workspace holds each head's packed keys and values, then each worker's scores.
template <typename Row>
struct Layout {
  int64_t padded_keys, keys_bytes, head_bytes, scores_start, scores_bytes;

  explicit Layout(const Attention& a) {
    padded_keys = divide_up(a.keys, Row::kColumns) * Row::kColumns;
    keys_bytes = padded_keys / Row::kColumns * Row::panel_bytes(a.depth);
    head_bytes = keys_bytes + divide_up(a.width, Row::kColumns) * Row::panel_bytes(a.keys);
    scores_start = a.batch * a.heads * head_bytes;
    scores_bytes = Row::kRows * padded_keys * sizeof(float);
  }
};

template <typename Row, typename T = typename Row::Number>
void pack_head(const Attention& a, int64_t batch, int64_t head, char* packed) {
  for (int64_t first = 0; first < a.keys; first += Row::kColumns, packed += Row::panel_bytes(a.depth)) {
    Row::pack_panel(a.key.row<T>(batch, head, first), a.key.row_stride, a.keys - first, a.depth, packed);
  }
  for (int64_t first = 0; first < a.width; first += Row::kColumns, packed += Row::panel_bytes(a.keys)) {
    const T* values = a.value.row<T>(batch, head, 0) + first;
    Row::pack_panel_by_rows(values, a.value.row_stride, a.width - first, a.keys, packed);
  }
}

// Overwrites one query's products with unnormalised weights of type T, and returns the factor that normalises them.
template <typename T>
float softmax(const Attention& a, float* scores, const T* mask) {
  const int64_t keys = a.keys, padded = divide_up(keys, kLanes) * kLanes;
  const bool scales_first = mask || !(a.scale > 0);  // otherwise the search for the peak need not write
  const float first = scales_first ? a.scale : 1, last = simd::kLog2E * (scales_first ? 1 : a.scale);
  for (int64_t i = 0; scales_first && i < padded; i += kLanes) {
    simd::store(scores + i, simd::load(scores + i) * first + (mask ? simd::load_first(mask + i, keys - i) : Wide{}));
  }
  std::fill(scores + keys, scores + padded, -kInfinity);
  Wide peaks = simd::splat(-kInfinity);
  for (int64_t i = 0; i < padded; i += kLanes) peaks = simd::at_least(peaks, simd::load(scores + i));
  float peak = simd::largest<float, kLanes>(peaks);
  if (peak == -kInfinity) peak = 0;  // as in torch, a query that sees nothing gets zeros

  Wide totals = {};
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Wide weight = simd::exp2_of_negative<sizeof(T) == 2>((simd::load(scores + i) - peak) * last);
    simd::store(reinterpret_cast<T*>(scores) + i, weight);
    totals += weight;
  }
  const float total = simd::sum<kLanes>(totals);
  return total == 0 ? 0 : 1 / total;
}

template <typename Row>
__attribute__((noinline)) void multiply(const void* const* rows, const char* panel, int64_t depth, float* target,
                                        int64_t stride) {
  const char* starts[Row::kRows];
  UNROLLED for (int r = 0; r < Row::kRows; ++r) starts[r] = static_cast<const char*>(rows[r]);
  Row tile = {};
  tile.add_product(starts, panel, depth, Ahead(panel, Row::panel_bytes(depth)));
  tile.store(target, stride);
}

template <typename Row, typename T = typename Row::Number>
void attend(const Attention& a, const Layout<Row>& layout, int64_t batch, int64_t head, int64_t first,
            const char* packed, float* scores) {
  constexpr int kRows = Row::kRows, kColumns = Row::kColumns;
  const int64_t count = std::min<int64_t>(kRows, a.queries - first);
  const void* rows[kRows];
  for (int64_t r = 0; r < kRows; ++r) rows[r] = a.query.row<T>(batch, head, first + std::min(r, count - 1));
  for (int64_t key = 0; key < a.keys; key += kColumns, packed += Row::panel_bytes(a.depth)) {
    multiply<Row>(rows, packed, a.depth, scores + key, layout.padded_keys);
  }

  float factors[kRows];
  for (int64_t r = 0; r < count; ++r) {
    const T* mask = a.mask.data ? a.mask.row<T>(batch, head, first + r) : nullptr;
    factors[r] = softmax(a, scores + r * layout.padded_keys, mask);
  }

  for (int64_t r = 0; r < kRows; ++r) rows[r] = scores + std::min(r, count - 1) * layout.padded_keys;
  for (int64_t column = 0; column < a.width; column += kColumns, packed += Row::panel_bytes(a.keys)) {
    alignas(64) float sums[kRows * kColumns];
    multiply<Row>(rows, packed, a.keys, sums, kColumns);
    for (int64_t r = 0; r < count; ++r) {
      T* target = static_cast<T*>(a.output) + ((batch * a.queries + first + r) * a.heads + head) * a.width + column;
      for (int64_t i = 0; i < std::min<int64_t>(kColumns, a.width - column); i += kLanes) {
        simd::store_first(target + i, simd::load(sums + r * kColumns + i) * factors[r], a.width - column - i);
      }
    }
  }
}

template <typename Row>
int64_t workspace(const Attention* a, const Threads* threads) {
  const Layout<Row> layout(*a);
  return layout.scores_start + threads->count * layout.scores_bytes;
}

template <typename Row>
void run(const Attention* problem, char* workspace, const Threads* threads) {
  constexpr int64_t kQueriesPerTask = 8 * Row::kRows;
  const Attention& a = *problem;
  const Layout<Row> layout(a);
  parallel_for(*threads, a.batch * a.heads, [&](int64_t pair) {
    pack_head<Row>(a, pair / a.heads, pair % a.heads, workspace + pair * layout.head_bytes);
  });
  const int64_t chunks = divide_up(a.queries, kQueriesPerTask);
  parallel_for_workers(*threads, a.batch * a.heads * chunks, [&](int64_t task, int64_t worker) {
    const int64_t pair = task / chunks, begin = task % chunks * kQueriesPerTask;
    float* scores = reinterpret_cast<float*>(workspace + layout.scores_start + worker * layout.scores_bytes);
    for (int64_t first = begin; first < std::min(begin + kQueriesPerTask, a.queries); first += Row::kRows) {
      attend(a, layout, pair / a.heads, pair % a.heads, first, workspace + pair * layout.head_bytes, scores);
    }
  });
}

}  // namespace attention
