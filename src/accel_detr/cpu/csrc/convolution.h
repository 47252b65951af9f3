// Convolutions and linear layers as one matrix product, whose rows are output pixels. No patches are copied out.
#pragma once

#include "problems.h"
#include "tile.h"

namespace convolution {

using simd::kLanes;
using simd::Wide;

constexpr int kMaxTaps = 49;                    // mirrored in cpu/dense.py
constexpr int64_t kWeightsPerTask = 64 * 1024;  // floats: half of a small L2 cache
constexpr int64_t kTasksPerThread = 16, kTilesPerTask = 32;
constexpr int64_t kFewRowsPerThread = 512;

// Where each tap of kRows output pixels reads. Rows past the end repeat the last pixel.
template <int kRows>
struct Sources {
  const float* rows[kMaxTaps][kRows];

  void point_at(const Convolution& c, int64_t first, int64_t count) {
    int64_t x = first % c.out_width, y = first / c.out_width % c.out_height, image = first / c.out_width / c.out_height;
    const int64_t top = y * c.stride_y - c.pad_y, left = x * c.stride_x - c.pad_x;
    const int64_t bottom = top + (c.taps_y - 1) * c.dilation_y;
    const int64_t right = left + (kRows - 1) * c.stride_x + (c.taps_x - 1) * c.dilation_x;
    if (x + kRows <= c.out_width && top >= 0 && left >= 0 && bottom < c.height && right < c.width) {  // as most are
      const int64_t step = c.stride_x * c.channels;
      for (int64_t i = 0, tap = 0; i < c.taps_y; ++i) {
        for (int64_t j = 0; j < c.taps_x; ++j, ++tap) {
          const float* start = c.pixel(image, top + i * c.dilation_y, left + j * c.dilation_x);
          UNROLLED for (int r = 0; r < kRows; ++r) rows[tap][r] = start + r * step;
        }
      }
      return;
    }
    for (int r = 0; r < kRows; ++r) {
      for (int64_t i = 0, tap = 0; i < c.taps_y; ++i) {
        const int64_t row = y * c.stride_y - c.pad_y + i * c.dilation_y;
        for (int64_t j = 0; j < c.taps_x; ++j, ++tap) {
          rows[tap][r] = c.pixel(image, row, x * c.stride_x - c.pad_x + j * c.dilation_x);
        }
      }
      if (r + 1 < count && ++x == c.out_width) {
        x = 0;
        if (++y == c.out_height) y = 0, ++image;
      }
    }
  }
};

// For tiles at the matrix's edges, and for activations that need more registers than a tile leaves.
template <int kColumns>
__attribute__((noinline)) void finish_slowly(const Convolution& c, const float* sums, int64_t at, int64_t rows,
                                             int64_t columns) {
  simd::with_activation(c.activation, [&](auto activate) {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t i = 0; i < columns; i += kLanes) {
        const int64_t place = at + r * c.out_channels + i;
        Wide y = simd::load(sums + r * kColumns + i);
        if (c.residual) y += simd::load_first(c.residual + place, columns - i);
        simd::store_first(c.output + place, activate(y), columns - i);
      }
    }
  });
}

template <typename Row>
__attribute__((noinline)) void compute_tile(const Convolution& c, const Sources<Row::kRows>& sources, int64_t first,
                                            int64_t rows, int64_t panel, const float* weights, Ahead ahead) {
  constexpr int kRows = Row::kRows, kVectors = Row::kVectors, kColumns = Row::kColumns;
  const int64_t taps = c.taps_y * c.taps_x, depth = c.depth, stride = c.out_channels;
  const int64_t at = first * stride + panel * kColumns;
  const int64_t columns = std::min<int64_t>(kColumns, stride - panel * kColumns);
  UNROLLED for (int r = 0; r < kRows; ++r) {
    for (int i = 0; i < kColumns; i += kLine) {
      Ahead(c.output, at + (r + kRows) * stride + i).fetch();
      if (c.residual && c.residual != c.output) Ahead(c.residual, at + (r + kRows) * stride + i).fetch();
    }
  }

  Row tile;
  UNROLLED for (int v = 0; v < kVectors; ++v) {
    const int64_t left = columns - v * kLanes;
    const Wide bias = c.bias && left > 0 ? simd::load_first(c.bias + panel * kColumns + v * kLanes, left) : Wide{};
    UNROLLED for (int r = 0; r < kRows; ++r) tile.sums[r][v] = bias;
  }
  for (int64_t tap = 0; tap < taps; ++tap, weights += depth * kColumns) {
    tile.add_product(sources.rows[tap], weights, depth, ahead);
  }

  if (rows < kRows || columns < kColumns || c.activation > kRelu) {
    alignas(64) float sums[kRows * kColumns];
    tile.store(sums, kColumns);
    return finish_slowly<kColumns>(c, sums, at, rows, columns);
  }
  if (c.residual) {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      const float* residual = c.residual + at + r * stride;
      UNROLLED for (int v = 0; v < kVectors; ++v) tile.sums[r][v] += simd::load(residual + v * kLanes);
    }
  }
  if (c.activation == kRelu) {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) tile.sums[r][v] = simd::at_least(tile.sums[r][v], Wide{});
    }
  }
  tile.store(c.output + at, stride);
}

// A task keeps a group of panels in the L2 cache, and streams a band of pixels past them.
struct Division {
  int64_t pixels, tiles, panels, panel_size, groups, bands;

  Division(const Convolution& c, int rows, int columns) {
    pixels = c.batch * c.out_height * c.out_width, tiles = divide_up(pixels, rows);
    panels = divide_up(c.out_channels, columns), panel_size = c.taps_y * c.taps_x * c.depth * columns;
    groups = divide_up(panels, std::max<int64_t>(1, kWeightsPerTask / panel_size));
    bands = 1;
  }

  int64_t first_panel(int64_t group) const { return group * panels / groups; }
  int64_t first_tile(int64_t band) const { return band * tiles / bands; }
  int64_t group_size() const { return divide_up(panels, groups) * panel_size; }
};

template <typename Row>
void compute_task(const Convolution& c, const Division& d, int64_t band, int64_t group, const float* weights) {
  constexpr int kRows = Row::kRows;
  const int64_t begin = d.first_panel(group), count = d.first_panel(group + 1) - begin, end = d.first_tile(band + 1);
  Sources<kRows> sources;
  for (int64_t tile = d.first_tile(band); tile < end; ++tile) {
    const int64_t first = tile * kRows, rows = std::min<int64_t>(kRows, d.pixels - first);
    sources.point_at(c, first, rows);
    // The first panels between them fetch the next tile's pixels, on the one row that earlier tiles have not read.
    const int64_t span = kRows * c.stride_x * c.channels;
    const float* newest = sources.rows[(c.taps_y - 1) * c.taps_x + c.taps_x / 2][0];
    for (int64_t i = 0; i < count; ++i) {
      const int64_t fetched = i * Row::fetches(c.depth);
      compute_tile<Row>(c, sources, first, rows, begin + i, weights + i * d.panel_size,
                        fetched < span ? Ahead(newest, span + fetched) : Ahead(newest));
    }
  }
}

// For a linear layer. With few rows, each task packs its own weights, which then never leave its core's cache.
inline bool packs_in_tasks(Division& d, const Threads& threads) {
  if (d.pixels > kFewRowsPerThread * threads.count) return false;
  d.groups = std::max(d.groups, std::min(d.panels, 2 * threads.count));
  d.bands = std::min(d.tiles, divide_up(threads.count, d.groups));
  return true;
}

// [columns, depth] -> panels.
template <typename Row>
void pack(const float* matrix, int64_t columns, int64_t depth, float* panels, const Threads* threads) {
  const int64_t count = divide_up(columns, Row::kColumns), tasks = std::min(count, 2 * threads->count);
  parallel_for(*threads, tasks, [&](int64_t task) {
    for (int64_t panel = task * count / tasks; panel < (task + 1) * count / tasks; ++panel) {
      const int64_t first = panel * Row::kColumns;
      Row::pack_panel(matrix + first * depth, depth, columns - first, depth, panels + first * depth);
    }
  });
}

template <typename Row>
void convolve(const Convolution* c, const Threads* threads) {
  Division d(*c, Row::kRows, Row::kColumns);
  d.bands = std::min(d.tiles, std::max(divide_up(threads->count * kTasksPerThread, d.groups), d.tiles / kTilesPerTask));
  parallel_for(*threads, d.bands * d.groups, [&](int64_t task) {
    const int64_t group = task % d.groups;
    compute_task<Row>(*c, d, task / d.groups, group, c->weights + d.first_panel(group) * d.panel_size);
  });
}

template <typename Row>
int64_t linear_workspace(const Convolution* c, const Threads* threads) {
  Division d(*c, Row::kRows, Row::kColumns);
  return sizeof(float) * (packs_in_tasks(d, *threads) ? threads->count * d.group_size() : d.panels * d.panel_size);
}

// A 1x1 convolution whose weights are a plain [out_channels, depth] matrix.
template <typename Row>
void linear(const Convolution* problem, float* workspace, const Threads* threads) {
  Convolution c = *problem;
  Division d(c, Row::kRows, Row::kColumns);
  if (!packs_in_tasks(d, *threads)) {
    pack<Row>(c.weights, c.out_channels, c.depth, workspace, threads);
    c.weights = workspace;
    return convolve<Row>(&c, threads);
  }
  parallel_for_workers(*threads, d.bands * d.groups, [&](int64_t task, int64_t worker) {
    const int64_t group = task % d.groups, first = d.first_panel(group) * Row::kColumns;
    const int64_t end = std::min(c.out_channels, d.first_panel(group + 1) * Row::kColumns);
    float* weights = workspace + worker * d.group_size();
    pack<Row>(c.weights + first * c.depth, end - first, c.depth, weights, &kOneThread);
    compute_task<Row>(c, d, task / d.groups, group, weights);
  });
}

}  // namespace convolution
