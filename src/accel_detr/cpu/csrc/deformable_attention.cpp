// Multi-scale deformable attention, forward and backward. reference/deformable.py states the maths.
#include <limits>
#include <type_traits>
#include <vector>

#include "parallel.h"
#include "simd.h"

// Mirrors cpu/deformable.py. All tensors are contiguous.
struct Problem {
  int64_t batch, pixels, heads, channels, queries, points;  // B, S, H, D, Q and P, summed over the levels
  int64_t value_type;                                       // 0 float32, 1 bfloat16, 2 float16
  int64_t discrete;
  const int32_t *widths, *heights, *starts;  // [P]: the size and first pixel of each point's level
  const void* value;                         // [B,S,H,D]
  const float* locations;                    // [B,Q,H,P,2]
  const float* weights;                      // [B,Q,H,P]
  float* output;                             // [B,Q,H,D], for the forward
};

struct Gradients {
  const float* output;  // [B,Q,H,D]
  float* value;         // zeroed by the caller
  float* locations;
  float* weights;
};

namespace {

using simd::Floats;
using simd::kLanes;

constexpr int kGroup = 16;           // points whose coordinates are worked out together
constexpr int kQueriesPerTask = 16;  // neighbouring queries read neighbouring pixels
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Where a group of points falls. Corners run top left, top right, bottom left, bottom right.
struct Footprints {
  int32_t pixel[4][kGroup];           // -1 outside the map
  float right[kGroup], down[kGroup];  // shares of the right and the lower corners; NaN for a NaN location
};

// Keeps the conversion to an integer defined. NaN gives `low`.
inline float clamp(float x, float low, float high) {
  x = x > low ? x : low;
  return x < high ? x : high;
}

// Free of branches, so that the compiler vectorises it across the points.
inline void locate(const Problem& p, const float* __restrict xy, int64_t first, int count, Footprints& __restrict f) {
  const int32_t *__restrict widths = p.widths + first, *__restrict heights = p.heights + first;
  const int32_t* __restrict starts = p.starts + first;
  if (p.discrete) {
    for (int i = 0; i < count; ++i) {
      const int32_t width = widths[i], height = heights[i];
      const float x = xy[2 * i] * width + 0.5f, y = xy[2 * i + 1] * height + 0.5f;
      const int32_t column = std::min(int32_t(clamp(x, 0, width)), width - 1);
      const int32_t row = std::min(int32_t(clamp(y, 0, height)), height - 1);
      const bool is_number = (x == x) & (y == y);
      f.pixel[0][i] = is_number & (column >= 0) & (row >= 0) ? starts[i] + row * width + column : -1;
      f.pixel[1][i] = f.pixel[2][i] = f.pixel[3][i] = -1;
      f.right[i] = f.down[i] = is_number ? 0.0f : kNaN;
    }
    return;
  }
  for (int i = 0; i < count; ++i) {
    const int32_t width = widths[i], height = heights[i];
    const float raw_x = xy[2 * i] * width - 0.5f, raw_y = xy[2 * i + 1] * height - 0.5f;
    const float x = clamp(raw_x, -2, width), y = clamp(raw_y, -2, height);
    const int32_t column = int32_t(x) - (float(int32_t(x)) > x), row = int32_t(y) - (float(int32_t(y)) > y);
    const bool left = uint32_t(column) < uint32_t(width), right = uint32_t(column + 1) < uint32_t(width);
    const bool top = uint32_t(row) < uint32_t(height), bottom = uint32_t(row + 1) < uint32_t(height);
    const int32_t pixel = starts[i] + row * width + column;
    f.pixel[0][i] = top & left ? pixel : -1;
    f.pixel[1][i] = top & right ? pixel + 1 : -1;
    f.pixel[2][i] = bottom & left ? pixel + width : -1;
    f.pixel[3][i] = bottom & right ? pixel + width + 1 : -1;
    f.right[i] = raw_x == raw_x ? x - column : kNaN;
    f.down[i] = raw_y == raw_y ? y - row : kNaN;
  }
}

// Calls visit(first point, count, footprints) for each group of one query and head.
template <typename Visit>
inline void for_each_group(const Problem& p, int64_t row, const Visit& visit) {
  Footprints f;
  for (int64_t first = 0; first < p.points; first += kGroup) {
    const int count = int(std::min<int64_t>(kGroup, p.points - first));
    locate(p, p.locations + 2 * (row * p.points + first), first, count, f);
    visit(first, count, f);
  }
}

// Rows of one head are too far apart for the hardware's prefetcher.
inline void prefetch_row(const Problem& p, int64_t row, const float* output) {
  if (row >= p.batch * p.queries * p.heads) return;
  constexpr int kLine = 16;
  for (int64_t i = 0; i < 2 * p.points; i += kLine) __builtin_prefetch(p.locations + 2 * row * p.points + i);
  for (int64_t i = 0; i < p.points; i += kLine) __builtin_prefetch(p.weights + row * p.points + i);
  for (int64_t i = 0; i < p.channels; i += kLine) __builtin_prefetch(output + row * p.channels + i);
}

template <int N>
using Constant = std::integral_constant<int, N>;

// Covers any number of channels with calls of visit(first channel, lanes, vectors), widest first.
template <typename Visit>
inline void for_each_block(int64_t channels, const Visit& visit) {
  int64_t c = 0;
  for (; c + 2 * kLanes <= channels; c += 2 * kLanes) visit(c, Constant<kLanes>{}, Constant<2>{});
  for (; c + kLanes <= channels; c += kLanes) visit(c, Constant<kLanes>{}, Constant<1>{});
  for (; c + 4 <= channels; c += 4) visit(c, Constant<4>{}, Constant<1>{});
  for (; c < channels; ++c) visit(c, Constant<1>{}, Constant<1>{});
}

// Corners outside the map read zeros, and not a clamped pixel: zero times an infinite value would be NaN.
template <typename T>
inline const T* pixel_or_zeros(const T* head, int32_t pixel, int64_t stride) {
  alignas(64) static const T zeros[2 * kLanes] = {};
  return pixel < 0 ? zeros : head + pixel * stride;
}

template <typename T>
inline void forward_row(const Problem& p, const T* head, int64_t stride, int64_t row, float* out) {
  std::fill_n(out, p.channels, 0.0f);
  for_each_group(p, row, [&](int64_t first, int count, const Footprints& f) {
    const float* weights = p.weights + row * p.points + first;
    float share[4][kGroup];
    for (int i = 0; i < count; ++i) {
      const float lower = weights[i] * f.down[i], upper = weights[i] - lower;
      share[1][i] = upper * f.right[i];
      share[0][i] = upper - share[1][i];
      share[3][i] = lower * f.right[i];
      share[2][i] = lower - share[3][i];
    }
    for_each_block(p.channels, [&](int64_t c, auto lanes, auto vectors) {
      constexpr int N = decltype(lanes)::value, V = decltype(vectors)::value;
      Floats<N> sums[4][V] = {};  // one per corner, so that the multiply-adds do not wait for each other
      for (int i = 0; i < count; ++i) {
        for (int k = 0; k < 4; ++k) {
          const T* source = pixel_or_zeros(head + c, f.pixel[k][i], stride);
          for (int v = 0; v < V; ++v) sums[k][v] += share[k][i] * simd::load<N>(source + v * N);
        }
      }
      for (int v = 0; v < V; ++v) {
        float* target = out + c + v * N;
        simd::store<N>(target, simd::load<N>(target) + ((sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v])));
      }
    });
  });
}

template <typename T>
void forward(const Problem& p, const Threads& threads, float* output) {
  const int64_t chunks = divide_up(p.queries, kQueriesPerTask);
  parallel_for(threads, p.batch * chunks, [&](int64_t task) {
    const int64_t b = task / chunks, begin = task % chunks * kQueriesPerTask;
    const T* image = static_cast<const T*>(p.value) + b * p.pixels * p.heads * p.channels;
    for (int64_t q = begin; q < std::min(begin + kQueriesPerTask, p.queries); ++q) {
      for (int64_t h = 0; h < p.heads; ++h) {
        const int64_t row = (b * p.queries + q) * p.heads + h;
        forward_row(p, image + h * p.channels, p.heads * p.channels, row, output + row * p.channels);
      }
    }
  });
}

// For encoders, which read each pixel many times. One head's pixels lie so far apart that they compete for a few of the
// cache's sets; copied side by side into `packed` [S,D], most of them stay in L2.
template <typename T>
void forward_by_head(const Problem& p, const Threads& threads, T* packed, float* output) {
  constexpr int64_t kChunk = 256;
  for (int64_t b = 0; b < p.batch; ++b) {
    for (int64_t h = 0; h < p.heads; ++h) {
      const T* head = static_cast<const T*>(p.value) + (b * p.pixels * p.heads + h) * p.channels;
      parallel_for(threads, divide_up(p.pixels, kChunk), [&](int64_t task) {
        for (int64_t s = task * kChunk; s < std::min((task + 1) * kChunk, p.pixels); ++s) {
          std::copy_n(head + s * p.heads * p.channels, p.channels, packed + s * p.channels);
        }
      });
      parallel_for(threads, divide_up(p.queries, kChunk), [&](int64_t task) {
        for (int64_t q = task * kChunk; q < std::min((task + 1) * kChunk, p.queries); ++q) {
          const int64_t row = (b * p.queries + q) * p.heads + h;
          prefetch_row(p, row + 4 * p.heads, output);
          forward_row<T>(p, packed, p.channels, row, output + row * p.channels);
        }
      });
    }
  }
}

template <typename T>
inline void backward_row(const Problem& p, const Gradients& g, int64_t head_offset, int64_t row, int64_t begin,
                         int64_t end) {
  const int64_t stride = p.heads * p.channels;
  const T* head = static_cast<const T*>(p.value) + head_offset;
  float* grad_head = g.value + head_offset;
  // Whole groups are worked out even for a part of them, so that each point always meets the same instructions.
  for_each_group(p, row, [&](int64_t first, int count, const Footprints& f) {
    const int from = int(std::max<int64_t>(begin - first, 0)), to = int(std::min<int64_t>(end - first, count));
    const int64_t sample = row * p.points + first;
    float dots[4][kGroup] = {};  // of the output's gradient with each corner
    for_each_block(p.channels, [&](int64_t c, auto lanes, auto vectors) {
      constexpr int N = decltype(lanes)::value, V = decltype(vectors)::value;
      Floats<N> upstream[V];
      for (int v = 0; v < V; ++v) upstream[v] = simd::load<N>(g.output + row * p.channels + c + v * N);
      for (int i = from; i < to; ++i) {
        const float weight = p.weights[sample + i], lower = weight * f.down[i], upper = weight - lower;
        const float right = f.right[i];
        const float share[4] = {upper - upper * right, upper * right, lower - lower * right, lower * right};
        for (int k = 0; k < 4; ++k) {
          if (f.pixel[k][i] < 0) continue;
          const int64_t at = f.pixel[k][i] * stride + c;
          Floats<N> dot = {};
          for (int v = 0; v < V; ++v) {
            float* target = grad_head + at + v * N;
            dot += upstream[v] * simd::load<N>(head + at + v * N);
            simd::store<N>(target, simd::load<N>(target) + share[k] * upstream[v]);
          }
          dots[k][i] += simd::sum<N>(dot);
        }
      }
    });
    float by_weight[kGroup], by_x[kGroup], by_y[kGroup];
    for (int i = 0; i < count; ++i) {
      const float upper_slope = dots[1][i] - dots[0][i], lower_slope = dots[3][i] - dots[2][i];
      const float upper = dots[0][i] + f.right[i] * upper_slope, lower = dots[2][i] + f.right[i] * lower_slope;
      const float weight = p.weights[sample + i];
      by_weight[i] = upper + f.down[i] * (lower - upper);
      by_x[i] = weight * p.widths[first + i] * (upper_slope + f.down[i] * (lower_slope - upper_slope));
      by_y[i] = weight * p.heights[first + i] * (lower - upper);
    }
    for (int i = from; i < to; ++i) {
      g.weights[sample + i] = by_weight[i];
      g.locations[2 * (sample + i)] = p.discrete ? 0.0f : by_x[i];
      g.locations[2 * (sample + i) + 1] = p.discrete ? 0.0f : by_y[i];
    }
  });
}

// A task owns every gradient that it adds to, and adds in query order. So there are no atomics, and the result is the
// same for any number of threads.
template <typename T>
void backward(const Problem& p, const Threads& threads, const Gradients& g) {
  std::vector<int64_t> cuts = {0};
  if (p.batch * p.heads < threads.count) {  // levels are independent too, but splitting them repeats work
    for (int64_t i = 1; i < p.points; ++i) {
      if (p.starts[i] != p.starts[i - 1]) cuts.push_back(i);
    }
  }
  const int64_t parts = cuts.size();
  cuts.push_back(p.points);
  parallel_for(threads, p.batch * p.heads * parts, [&](int64_t task) {
    const int64_t part = task % parts, h = task / parts % p.heads, b = task / parts / p.heads;
    const int64_t head_offset = (b * p.pixels * p.heads + h) * p.channels;
    for (int64_t q = 0; q < p.queries; ++q) {
      backward_row<T>(p, g, head_offset, (b * p.queries + q) * p.heads + h, cuts[part], cuts[part + 1]);
    }
  });
}

template <typename Visit>
void with_value_type(const Problem& p, const Visit& visit) {
  if (p.value_type == 0) visit(float{});
  if (p.value_type == 1) visit(simd::BFloat16{});
  if (p.value_type == 2) visit(simd::Float16{});
}

}  // namespace

// `packed` is null, or room for one head of one image.
extern "C" void deformable_attention_forward(const Problem* p, char* packed, const Threads* threads) {
  with_value_type(*p, [&](auto element) {
    using T = decltype(element);
    if (packed) return forward_by_head(*p, *threads, reinterpret_cast<T*>(packed), p->output);
    forward<T>(*p, *threads, p->output);
  });
}

extern "C" void deformable_attention_backward(const Problem* p, const Threads* threads, const Gradients* g) {
  with_value_type(*p, [&](auto element) { backward<decltype(element)>(*p, *threads, *g); });
}
