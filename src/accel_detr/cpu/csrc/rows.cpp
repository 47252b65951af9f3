// Operations along the last axis of a matrix: softmax, the largest number, the largest few, and picking rows.
#include <utility>

#include "parallel.h"
#include "problems.h"
#include "softmax.h"

// The input is [rows, width], and the output [rows, kept]. The kernels say what differs.
struct Rows {
  int64_t rows, width, kept;
  Numbers input, output;
  int64_t* indices;  // [rows, kept]
};

static float widen(float x) { return x; }
static float widen(simd::BFloat16 x) {
  const uint32_t bits = uint32_t(x.bits) << 16;
  return simd::read<float>(&bits);
}

// Calls visit(the input's row, its number).
template <typename Visit>
static void for_each_row(const Rows& p, const Threads& threads, const Visit& visit) {
  p.input.typed([&](const auto* input) {
    parallel_for_ranges(threads, p.rows, p.width, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) visit(input + row * p.input.pitch, row);
    });
  });
}

// The output is in fp32.
extern "C" void softmax(const Rows* p, char*, const Threads* threads) {
  for_each_row(*p, *threads, [p](const auto* input, int64_t row) {
    simd::softmax(input, p->width, static_cast<float*>(p->output.data) + row * p->output.pitch);
  });
}

// The output is in fp32.
extern "C" void row_maximum(const Rows* p, char*, const Threads* threads) {
  for_each_row(*p, *threads, [p](const auto* input, int64_t row) {
    static_cast<float*>(p->output.data)[row * p->output.pitch] = simd::largest_of(input, p->width);
  });
}

// The output is in fp32, and the workspace has 16 bytes for each of the input's numbers. To order equal numbers as
// torch does, this uses the same algorithms of the standard library.
extern "C" void top_k(const Rows* p, char* workspace, const Threads* threads) {
  using Entry = std::pair<float, int64_t>;
  const auto comes_first = [](const Entry& a, const Entry& b) {
    return (a.first != a.first && b.first == b.first) || a.first > b.first;
  };
  for_each_row(*p, *threads, [&, width = p->width, kept = p->kept](const auto* input, int64_t row) {
    Entry* entries = reinterpret_cast<Entry*>(workspace) + row * width;
    for (int64_t i = 0; i < width; ++i) entries[i] = {widen(input[i]), i};
    if (kept * 64 <= width) {
      std::partial_sort(entries, entries + kept, entries + width, comes_first);
    } else {
      std::nth_element(entries, entries + kept - 1, entries + width, comes_first);
      std::sort(entries, entries + kept - 1, comes_first);
    }
    for (int64_t i = 0; i < kept; ++i) {
      static_cast<float*>(p->output.data)[row * p->output.pitch + i] = entries[i].first;
      p->indices[row * kept + i] = entries[i].second;
    }
  });
}

// output[b, k] = input[b, indices[b, k]], for rows of any type. The indices are known to be in range.
struct Picking {
  int64_t batch, kept, row_bytes;
  int64_t image_stride, row_stride;  // of the input, in bytes
  const char* input;
  const int64_t* indices;
  char* output;
};

extern "C" void pick_rows(const Picking* p, char*, const Threads* threads) {
  parallel_for_ranges(*threads, p->batch * p->kept, p->row_bytes / 4 + 1, [p](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const char* row = p->input + i / p->kept * p->image_stride + p->indices[i] * p->row_stride;
      std::memcpy(p->output + i * p->row_bytes, row, p->row_bytes);
    }
  });
}
