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
struct Layout {
  int64_t padded_keys, keys_size, head_size, scores_start, scores_size;

  Layout(const Attention& a, int rows, int columns) {
    padded_keys = divide_up(a.keys, columns) * columns;
    keys_size = padded_keys * a.depth;
    head_size = keys_size + padded_keys * divide_up(a.width, columns) * columns;
    scores_start = a.batch * a.heads * head_size;
    scores_size = rows * padded_keys;
  }
};

template <typename Row>
void pack_head(const Attention& a, const Layout& layout, int64_t batch, int64_t head, float* packed) {
  constexpr int kColumns = Row::kColumns;
  for (int64_t first = 0; first < a.keys; first += kColumns) {
    Row::pack_panel(a.key.row(batch, head, first), a.key.row_stride, a.keys - first, a.depth, packed + first * a.depth);
  }
  float* target = packed + layout.keys_size;
  for (int64_t first = 0; first < a.width; first += kColumns) {
    for (int64_t key = 0; key < a.keys; ++key) {
      const float* source = a.value.row(batch, head, key);
      for (int64_t i = first; i < first + kColumns; i += kLanes, target += kLanes) {
        simd::store(target, i < a.width ? simd::load_first(source + i, a.width - i) : Wide{});
      }
    }
  }
}

// Turns one query's products into unnormalised weights, and returns the factor that normalises them.
inline float softmax(const Attention& a, float* scores, const float* mask) {
  const int64_t keys = a.keys, whole = keys / kLanes * kLanes, padded = divide_up(keys, kLanes) * kLanes;
  const float scale = a.scale;
  Wide peaks = simd::splat(-kInfinity);
  for (int64_t i = 0; i < whole; i += kLanes) {
    Wide score = simd::load(scores + i) * scale;
    if (mask) score += simd::load(mask + i);
    simd::store(scores + i, score);
    peaks = simd::at_least(peaks, score);
  }
  float peak = -kInfinity;
  for (int i = 0; i < kLanes; ++i) peak = std::max(peak, peaks[i]);
  for (int64_t i = whole; i < padded; ++i) {
    scores[i] = i < keys ? scores[i] * scale + (mask ? mask[i] : 0.0f) : -kInfinity;
    peak = std::max(peak, scores[i]);
  }
  if (peak == -kInfinity) peak = 0;  // as in torch, a query that sees nothing gets zeros

  Wide totals = {};
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Wide weight = simd::exp_of_negative(simd::load(scores + i) - peak);
    simd::store(scores + i, weight);
    totals += weight;
  }
  const float total = simd::sum<kLanes>(totals);
  return total == 0 ? 0 : 1 / total;
}

template <typename Row>
__attribute__((noinline)) void multiply(const float* const* rows, const float* panel, int64_t depth, float* target,
                                        int64_t stride) {
  Row tile = {};
  tile.add_product(rows, panel, depth, Ahead(panel, depth * Row::kColumns));
  tile.store(target, stride);
}

template <typename Row>
void attend(const Attention& a, const Layout& layout, int64_t batch, int64_t head, int64_t first, const float* packed,
            float* scores) {
  constexpr int kRows = Row::kRows, kColumns = Row::kColumns;
  const int64_t count = std::min<int64_t>(kRows, a.queries - first);
  const float* rows[kRows];
  for (int64_t r = 0; r < kRows; ++r) rows[r] = a.query.row(batch, head, first + std::min(r, count - 1));
  for (int64_t key = 0; key < a.keys; key += kColumns) {
    multiply<Row>(rows, packed + key * a.depth, a.depth, scores + key, layout.padded_keys);
  }

  float factors[kRows];
  for (int64_t r = 0; r < count; ++r) {
    const float* mask = a.mask.data ? a.mask.row(batch, head, first + r) : nullptr;
    factors[r] = softmax(a, scores + r * layout.padded_keys, mask);
  }

  for (int64_t r = 0; r < kRows; ++r) rows[r] = scores + std::min(r, count - 1) * layout.padded_keys;
  for (int64_t column = 0; column < a.width; column += kColumns) {
    alignas(64) float sums[kRows * kColumns];
    multiply<Row>(rows, packed + layout.keys_size + column * a.keys, a.keys, sums, kColumns);
    for (int64_t r = 0; r < count; ++r) {
      float* target = a.output + ((batch * a.queries + first + r) * a.heads + head) * a.width + column;
      for (int64_t i = 0; i < std::min<int64_t>(kColumns, a.width - column); i += kLanes) {
        simd::store_first(target + i, simd::load(sums + r * kColumns + i) * factors[r], a.width - column - i);
      }
    }
  }
}

template <typename Row>
int64_t workspace(const Attention* a, const Threads* threads) {
  const Layout layout(*a, Row::kRows, Row::kColumns);
  return sizeof(float) * (layout.scores_start + threads->count * layout.scores_size);
}

template <typename Row>
void run(const Attention* problem, float* workspace, const Threads* threads) {
  const Attention& a = *problem;
  const Layout layout(a, Row::kRows, Row::kColumns);
  constexpr int64_t kQueriesPerTask = 8 * Row::kRows;
  parallel_for(*threads, a.batch * a.heads, [&](int64_t pair) {
    pack_head<Row>(a, layout, pair / a.heads, pair % a.heads, workspace + pair * layout.head_size);
  });
  const int64_t chunks = divide_up(a.queries, kQueriesPerTask);
  parallel_for_workers(*threads, a.batch * a.heads * chunks, [&](int64_t task, int64_t worker) {
    const int64_t pair = task / chunks, begin = task % chunks * kQueriesPerTask;
    float* scores = workspace + layout.scores_start + worker * layout.scores_size;
    for (int64_t first = begin; first < std::min(begin + kQueriesPerTask, a.queries); first += Row::kRows) {
      attend<Row>(a, layout, pair / a.heads, pair % a.heads, first, workspace + pair * layout.head_size, scores);
    }
  });
}

}  // namespace attention
