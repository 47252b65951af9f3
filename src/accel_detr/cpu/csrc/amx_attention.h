// Dense attention in bf16 on the matrix units.
#pragma once

#include "amx.h"
#include "attention.h"

#if defined(ACCEL_DETR_HAS_AMX)
namespace amx {

// A worker has the packed keys and values of the head that it is at, then kRows queries, and then their scores.
struct HeadLayout : attention::Layout<Halves> {
  int64_t query_bytes, score_stride;

  explicit HeadLayout(const Attention& a) : attention::Layout<Halves>(a) {
    query_bytes = Halves::step_bytes(a.depth), score_stride = padded_keys + kLine;
    worker_bytes = head_bytes + kRows * (query_bytes + score_stride * sizeof(float));
  }
};

inline void attend(const Attention& a, const HeadLayout& layout, int64_t batch, int64_t head, int64_t first, char* packed) {
  using simd::BFloat16;
  const int64_t count = std::min<int64_t>(kRows, a.queries - first), stride = layout.score_stride;
  char* queries = packed + layout.head_bytes;
  float* scores = reinterpret_cast<float*>(queries + kRows * layout.query_bytes);
  std::memset(queries, 0, kRows * layout.query_bytes);
  for (int64_t r = 0; r < count; ++r) {
    std::memcpy(queries + r * layout.query_bytes, a.query.row<BFloat16>(batch, head, first + r), 2 * a.depth);
  }
  for (int64_t key = 0; key < a.keys; key += kColumns) {
    clear_sums();
    const char* panel = packed + key / kColumns * Halves::panel_bytes(a.depth);
    add_product<false>(queries, layout.query_bytes, panel, layout.query_bytes);
    store_sums(scores + key, stride);
  }

  float factors[kRows];
  for (int64_t r = 0; r < count; ++r) {
    const BFloat16* mask = a.mask.data ? a.mask.row<BFloat16>(batch, head, first + r) : nullptr;
    factors[r] = attention::softmax(a, scores + r * stride, mask);
    std::memset(reinterpret_cast<BFloat16*>(scores + r * stride) + a.keys, 0, 2 * (layout.padded_keys - a.keys));
  }

  // A tile also reads the values past the last key, which packing leaves as they were.
  const int64_t written = divide_up(a.keys, 2) * kPanelRowBytes;
  char* values = packed + layout.keys_bytes;
  for (int64_t column = 0; column < a.width; column += kColumns, values += Halves::panel_bytes(a.keys)) {
    std::memset(values + written, 0, Halves::panel_bytes(a.keys) - written);
    alignas(64) float sums[kRows * kColumns];
    clear_sums();
    add_product<false>(reinterpret_cast<const char*>(scores), 4 * stride, values, Halves::step_bytes(a.keys));
    store_sums(sums, kColumns);
    BFloat16* output = static_cast<BFloat16*>(a.output) + ((batch * a.queries + first) * a.heads + head) * a.width + column;
    for (int64_t r = 0; r < count; ++r, output += a.heads * a.width) {
      for (int64_t i = 0; i < std::min<int64_t>(kColumns, a.width - column); i += kLanes) {
        simd::store_first(output + i, simd::load(sums + r * kColumns + i) * factors[r], a.width - column - i);
      }
    }
  }
}

inline int64_t attention_workspace(const Attention* a, const Threads* threads) {
  return std::min(threads->count, kMostWorkers) * HeadLayout(*a).worker_bytes;
}

inline void attend_to_all(const Attention* problem, char* workspace, const Threads* threads) {
  const Attention& a = *problem;
  const HeadLayout layout(a);
  const auto task = [&](int64_t batch, int64_t head, int64_t first, char* packed) {
    const Tiles tiles;
    attend(a, layout, batch, head, first, packed);
  };
  attention::for_each_chunk<Halves>(a, layout, kRows, workspace, *threads, task);
}

}  // namespace amx
#endif
