// Convolutions and linear layers as one matrix product, whose rows are output pixels. No patches are copied out.
#pragma once

#include "problems.h"
#include "tile.h"

namespace convolution {

using simd::kLanes;
using simd::Wide;

constexpr int kMaxTaps = 49;                 // mirrored in cpu/bindings.py
constexpr int64_t kGroupBytes = 256 * 1024;  // of weights: half of a small L2 cache
constexpr int64_t kTasksPerThread = 64, kTilesPerTask = 32;
constexpr int64_t kFewestProducts = 1 << 18;   // in a task: for less, handing it over costs more than it evens out
constexpr int64_t kStretchBytes = 1024 * 1024;  // of input, which all groups read before the next stretch's turn
constexpr int64_t kFewRowsPerThread = 512;
constexpr int64_t kFewestSkippable = 32, kMostSkippable = 9 * 512;  // words in a tap, and in all taps
constexpr int64_t kDenseTiles = 15;  // after a tile with too few zeros, so many are not searched for any
constexpr float kNoBias[4 * kLanes] = {};

// Where each tap of kRows output pixels reads. Rows past the end repeat the last pixel.
template <int kRows>
struct Sources {
  const char* rows[kMaxTaps][kRows];
  int64_t lefts[kRows];      // the column of each one's first tap
  int64_t to_scales[kRows];  // in int8, from a tap's bytes to their scales
  Needed needed[kMaxTaps];
  uint32_t lists[kMostSkippable + kLanes];

  // Returns whether there are enough zeros. With 0 words, it only forgets those of the last tile.
  bool find_zeros(int64_t taps, int64_t words) {
    int64_t total = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      needed[tap] = words ? find_needed<kRows>(rows[tap], words, lists + total) : Needed{};
      total += needed[tap].count;
    }
    return 16 * total <= 15 * taps * words;
  }

  // Moves on to the tile that starts at the pixel `first`, and has `count` pixels.
  void point_at(const Convolution& c, const Pixels& pixels, int64_t first, int64_t count) {
    const int64_t taps = c.taps_y * c.taps_x;
    if (first == next_ && tiles_in_reach_ > 0) {  // as most are: all taps move along their lines
      const int64_t step = kRows * c.stride_x;
      for (int64_t tap = 0; tap < taps; ++tap) {
        UNROLLED for (int r = 0; r < kRows; ++r) rows[tap][r] += step * pixels.bytes;
      }
      UNROLLED for (int r = 0; r < kRows; ++r) lefts[r] += step;
      next_ += kRows, --tiles_in_reach_;
      return;
    }
    next_ = first + kRows, tiles_in_reach_ = 0;
    int64_t x = first % c.out_width, y = first / c.out_width % c.out_height, image = first / c.out_width / c.out_height;
    const int64_t top = y * c.stride_y - c.pad_y, left = x * c.stride_x - c.pad_x;
    const int64_t bottom = top + (c.taps_y - 1) * c.dilation_y;
    const int64_t right = left + (kRows - 1) * c.stride_x + (c.taps_x - 1) * c.dilation_x;
    if (x + kRows <= c.out_width && top >= 0 && left >= 0 && bottom < c.height && right < c.width) {
      tiles_in_reach_ = std::min((c.out_width - x) / kRows - 1, (c.width - 1 - right) / (kRows * c.stride_x));
      const int64_t step = c.stride_x * pixels.bytes;
      for (int64_t i = 0, tap = 0; i < c.taps_y; ++i) {
        for (int64_t j = 0; j < c.taps_x; ++j, ++tap) {
          const char* start = pixels.at(c, image, top + i * c.dilation_y, left + j * c.dilation_x);
          UNROLLED for (int r = 0; r < kRows; ++r) rows[tap][r] = start + r * step;
        }
      }
      UNROLLED for (int r = 0; r < kRows; ++r) lefts[r] = left + r * c.stride_x;
      return;
    }
    for (int r = 0; r < kRows; ++r) {
      lefts[r] = x * c.stride_x - c.pad_x;
      for (int64_t i = 0, tap = 0; i < c.taps_y; ++i) {
        const int64_t row = y * c.stride_y - c.pad_y + i * c.dilation_y;
        for (int64_t j = 0; j < c.taps_x; ++j, ++tap) {
          rows[tap][r] = pixels.at(c, image, row, x * c.stride_x - c.pad_x + j * c.dilation_x);
        }
      }
      if (r + 1 < count && ++x == c.out_width) {
        x = 0;
        if (++y == c.out_height) y = 0, ++image;
      }
    }
  }

  // For a caller that has changed `rows`.
  void forget_place() { next_ = -1; }

 private:
  int64_t next_ = -1, tiles_in_reach_ = 0;  // how many more tiles of this line touch no padding
};

// For activations that need more registers than a tile leaves. Unrolled, the vectors' long chains overlap.
template <int kRows, int kColumns>
__attribute__((noinline)) void finish_whole_tile(const Convolution& c, const float* sums, int64_t first,
                                                 int64_t channel) {
  with_epilogue(c, [=](const auto finish) {
    _Pragma("GCC unroll 2") for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int i = 0; i < kColumns; i += kLanes) {
        finish(simd::load(sums + r * kColumns + i), first + r, channel + i);
      }
    }
  });
}

// For tiles at the matrix's edges.
inline __attribute__((noinline)) void finish_part(const Convolution& c, const float* sums, int64_t stride,
                                                  int64_t first, int64_t channel, int64_t rows, int64_t columns) {
  with_epilogue(c, [=](const auto finish) {
    for (int64_t r = 0; r < rows; ++r) {
      for (int64_t i = 0; i < columns; i += kLanes) {
        finish(simd::load(sums + r * stride + i), first + r, channel + i, columns - i);
      }
    }
  });
}

template <typename Row>
__attribute__((noinline)) void compute_tile(const Convolution& c, const Sources<Row::kRows>& sources, int64_t first,
                                            int64_t rows, int64_t panel, const char* weights, Ahead ahead) {
  constexpr int kRows = Row::kRows, kVectors = Row::kVectors, kColumns = Row::kColumns;
  const int64_t taps = c.taps_y * c.taps_x, depth = c.depth, channel = panel * kColumns;
  const int64_t columns = std::min<int64_t>(kColumns, c.out_channels - channel);
  const auto fetch_next_tile = [&](const Numbers& map) ALWAYS_INLINE {
    map.typed([&](const auto* numbers) ALWAYS_INLINE {
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const Ahead row(numbers, (first + r + kRows) * map.pitch + channel);
        for (size_t byte = 0; byte < kColumns * sizeof(*numbers); byte += kLineBytes) row.fetch(byte);
      }
    });
  };
  fetch_next_tile(c.output);
  if (c.residual.data && c.residual.data != c.output.data) fetch_next_tile(c.residual);

  Row tile;
  float last_bias[kColumns];
  const float* bias = c.bias ? c.bias + channel : kNoBias;
  if (columns < kColumns) {
    for (int i = 0; i < kColumns; ++i) last_bias[i] = i < columns ? bias[i] : 0;
    bias = last_bias;
  }
  alignas(64) float sums[kRows * kColumns];
  if constexpr (Row::kPacksInput) {  // its integers take the registers, so between taps the float sums are in memory
    for (int64_t tap = 0;; ++tap, weights += Row::panel_bytes(depth)) {
      const char* const* inputs = sources.rows[tap];
      const auto scales = [&](int r) ALWAYS_INLINE {
        return inputs[r] == c.zeros ? c.zeros : inputs[r] + sources.to_scales[r];
      };
      const float* start = tap ? sums : bias;
      tile.set_product(inputs, scales, weights, depth, ahead, sources.needed[tap], start, tap ? kColumns : 0);
      if (tap + 1 == taps) break;
      tile.store(sums, kColumns);
    }
  } else {
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      UNROLLED for (int r = 0; r < kRows; ++r) tile.sums[r][v] = simd::load(bias + v * kLanes);
    }
    for (int64_t tap = 0; tap < taps; ++tap, weights += Row::panel_bytes(depth)) {
      tile.add_product(sources.rows[tap], weights, depth, ahead, sources.needed[tap]);
    }
  }

  if (rows < kRows || columns < kColumns || c.activation > kRelu) {
    tile.store(sums, kColumns);
    if (rows == kRows && columns == kColumns) return finish_whole_tile<kRows, kColumns>(c, sums, first, channel);
    return finish_part(c, sums, kColumns, first, channel, rows, columns);
  }
  const auto add_residual = [&](const auto* residual) ALWAYS_INLINE {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      const auto* row = residual + (first + r) * c.residual.pitch + channel;
      UNROLLED for (int v = 0; v < kVectors; ++v) tile.sums[r][v] += simd::load(row + v * kLanes);
    }
  };
  if (c.residual.data && !c.adds_last) c.residual.typed(add_residual);
  if (c.activation == kRelu) {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) tile.sums[r][v] = simd::at_least(tile.sums[r][v], Wide{});
    }
  }
  if (c.scale != 1 || c.shift != 0) {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) tile.sums[r][v] = tile.sums[r][v] * c.scale + c.shift;
    }
  }
  if (c.residual.data && c.adds_last) c.residual.typed(add_residual);
  const int64_t pitch = c.output.pitch;
  c.output.typed([&](auto* output) ALWAYS_INLINE { tile.store(output + first * pitch + channel, pitch); });
}

// A task keeps a group of panels in the L2 cache, and streams a band of pixels past them.
template <typename Row>
struct Division {
  int64_t pixels, tiles, panels, panel_bytes, groups, bands, stretches;
  // Whether each task packs its own band of the input, and takes it through all groups. Otherwise, as where taps
  // share their pixels, all of the input is packed first.
  bool packs_bands = false;

  Division(const Convolution& c, const Threads& threads) {
    pixels = c.batch * c.out_height * c.out_width, tiles = divide_up(pixels, Row::kRows);
    panels = divide_up(c.out_channels, Row::kColumns), panel_bytes = c.taps_y * c.taps_x * Row::panel_bytes(c.depth);
    groups = divide_up(panels, std::max<int64_t>(1, kGroupBytes / panel_bytes));
    const int64_t products = pixels * c.out_channels * c.taps_y * c.taps_x * c.depth;
    const int64_t tasks = std::clamp(products / kFewestProducts, threads.count, threads.count * kTasksPerThread);
    bands = std::min(tiles, std::max(divide_up(tasks, groups), tiles / kTilesPerTask));
    stretches = std::clamp<int64_t>(pixels * c.channels * c.input.size() / kStretchBytes, 1, bands);
    // Threads that keep to their own pixels from layer to layer pass little between their caches.
    const int64_t own_numbers = pixels * (c.channels + c.out_channels) / threads.count;
    if (4 * own_numbers >= c.out_channels * c.taps_y * c.taps_x * c.depth && bands >= threads.count) {
      stretches = std::max(threads.count, stretches - stretches % threads.count);
    }
    bands -= bands % stretches;
    const bool reads_one_pixel = c.taps_y * c.taps_x == 1 && c.depth == c.channels;
    if (Row::kPacksInput && reads_one_pixel && tiles >= kTilesPerTask * threads.count) {
      packs_bands = true;
      bands = std::max<int64_t>(4, tiles / (kTilesPerTask * threads.count)) * threads.count;
    }
  }

  int64_t first_panel(int64_t group) const { return group * panels / groups; }
  int64_t first_tile(int64_t band) const { return band * tiles / bands; }
  // A residual block's layers read the same large tensor in turns. Each starts at the end that is still in the cache.
  int64_t band(const Convolution& c, int64_t turn) const { return c.residual.data ? bands - 1 - turn : turn; }
  int64_t group_bytes() const { return divide_up(panels, groups) * panel_bytes; }
  int64_t band_bytes(const Convolution& c) const {
    return divide_up(tiles, bands) * Row::kRows * Row::row_bytes(c.depth);
  }
};

// `count` pixels, of which `pixel(i)` gives each one's address, to rows side by side.
template <typename Row, typename Address>
__attribute__((noinline)) void pack_pixels(const Convolution& c, int64_t count, Address pixel, char* target) {
  const float *centre = c.centre, *gains = c.gains;
  const int64_t depth = c.depth;
  c.input.typed([&](const auto* type) ALWAYS_INLINE {
    for (int64_t i = 0; i < count; ++i, target += Row::row_bytes(depth)) {
      const auto* numbers = reinterpret_cast<decltype(type)>(pixel(i));
      char* scales = target + Row::padded(depth);
      centre ? Row::template pack_row<true>(numbers, 1, 0, centre, gains, depth, target, scales)
             : Row::template pack_row<false>(numbers, 1, 0, centre, gains, depth, target, scales);
    }
  });
}

// Where a tap takes in the pixels on its right, a line of the image shares its scales. It is packed with its padding,
// and one more pixel that holds them. The channels are whole blocks.
inline bool packs_lines(const Convolution& c) { return c.depth > c.channels; }
inline int64_t packed_width(const Convolution& c) { return c.width + 2 * c.pad_x + 1; }

template <typename Row>
void pack_line(const Convolution& c, int64_t line, char* lines) {
  const int64_t channels = c.channels, margin = c.pad_x * channels, size = c.width * channels;
  char* target = lines + line * packed_width(c) * channels;
  c.input.typed([&](const auto* input) {
    const char zero = Row::template pack_row<false>(input + line * c.width * c.input.pitch, c.width, c.input.pitch,
                                                    nullptr, c.gains, channels, target + margin,
                                                    target + size + 2 * margin);
    std::memset(target, zero, margin), std::memset(target + margin + size, zero, margin);
  });
}

// With `packed`, the task reads its band from there, and the first group puts it there.
template <typename Row>
void compute_task(const Convolution& c, const Division<Row>& d, const Pixels& pixels, int64_t band, int64_t group,
                  const char* weights, char* packed = nullptr) {
  constexpr int kRows = Row::kRows;
  const int64_t begin = d.first_panel(group), count = d.first_panel(group + 1) - begin, end = d.first_tile(band + 1);
  const int64_t taps = c.taps_y * c.taps_x, words = Row::skippable_words(c.depth);
  const bool may_skip = words >= kFewestSkippable && taps * words <= kMostSkippable;
  int64_t next_search = 1;  // the first tile multiplies all weights, so that a NaN among them always shows
  bool has_searched = false;
  Sources<kRows> sources;
  for (int64_t tile = d.first_tile(band); tile < end; ++tile) {
    const int64_t first = tile * kRows, rows = std::min<int64_t>(kRows, d.pixels - first);
    sources.point_at(c, pixels, first, rows);
    // The first panels between them fetch the next tile's pixels, on the one row that earlier tiles have not read.
    int64_t span = kRows * c.stride_x * pixels.bytes;
    const char* newest = sources.rows[(c.taps_y - 1) * c.taps_x + c.taps_x / 2][0];
    if constexpr (Row::kPacksInput) {
      if (packed && group == 0) pack_pixels<Row>(c, kRows, [&](int64_t r) { return sources.rows[0][r]; }, packed);
      for (int r = 0; packed && r < kRows; ++r) sources.rows[0][r] = packed + r * Row::row_bytes(c.depth);
      if (packed) sources.forget_place();
      for (int r = 0; r < kRows; ++r) {
        sources.to_scales[r] = packs_lines(c) ? (c.width - 1 - sources.lefts[r]) * c.channels : Row::padded(c.depth);
      }
      if (packed && group) newest = packed, span = kRows * Row::row_bytes(c.depth);
      if (packed && d.groups > 1) packed += kRows * Row::row_bytes(c.depth);
    }
    const bool searches = may_skip && tile >= next_search;
    if (searches || has_searched) {
      if (!sources.find_zeros(taps, searches ? words : 0)) next_search = tile + 1 + kDenseTiles;
      has_searched = searches;
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t fetched = i * Row::fetched_bytes(c.depth);
      compute_tile<Row>(c, sources, first, rows, begin + i, weights + i * d.panel_bytes,
                        fetched < span ? Ahead(newest, span + fetched) : Ahead(newest));
    }
  }
}

// [columns, taps, depth] -> [panels, taps] of the row's panels.
template <typename Row>
void pack(const void* matrix, int64_t columns, int64_t taps, int64_t depth, char* panels, const Threads* threads) {
  const int64_t count = divide_up(columns, Row::kColumns) * taps, tasks = std::min(count, 2 * threads->count);
  parallel_for(*threads, tasks, [&](int64_t task) {
    for (int64_t i = task * count / tasks; i < (task + 1) * count / tasks; ++i) {
      const int64_t first = i / taps * Row::kColumns;
      const auto* source = static_cast<const typename Row::Number*>(matrix) + (first * taps + i % taps) * depth;
      Row::pack_panel(source, taps * depth, columns - first, depth, panels + i * Row::panel_bytes(depth));
    }
  });
}

template <typename Row>
int64_t workspace(const Convolution* c, const Threads* threads) {
  if constexpr (Row::kPacksInput) {
    if (packs_lines(*c)) return c->batch * c->height * packed_width(*c) * c->channels;
    const Division<Row> d(*c, *threads);
    return d.packs_bands ? threads->count * d.band_bytes(*c)
                         : c->batch * c->height * c->width * Row::row_bytes(c->depth);
  }
  return 0;
}

template <typename Row>
void run(const Convolution* problem, char* workspace, const Threads* threads) {
  Convolution c = *problem;
  const Division<Row> d(c, *threads);
  const auto weights_of = [&](int64_t group) { return c.weights + d.first_panel(group) * d.panel_bytes; };
  Pixels pixels(c);
  if constexpr (Row::kPacksInput) {
    if (d.packs_bands) {
      return parallel_for_workers(*threads, d.bands, [&](int64_t band, int64_t worker) {
        for (int64_t group = 0; group < d.groups; ++group) {
          compute_task(c, d, pixels, d.band(c, band), group, weights_of(group), workspace + worker * d.band_bytes(c));
        }
      });
    }
    const int64_t count = c.batch * c.height * (packs_lines(c) ? 1 : c.width), tasks = 4 * threads->count;
    const int64_t bytes = packs_lines(c) ? c.channels : Row::row_bytes(c.depth);
    parallel_for(*threads, tasks, [&](int64_t task) {
      const int64_t first = task * count / tasks, end = (task + 1) * count / tasks;
      const auto pixel = [=](int64_t i) { return pixels.data + (first + i) * pixels.bytes; };
      if (!packs_lines(c)) return pack_pixels<Row>(c, end - first, pixel, workspace + first * bytes);
      for (int64_t line = first; line < end; ++line) pack_line<Row>(c, line, workspace);
    });
    if (packs_lines(c)) c.width = packed_width(c), c.pad_x = 0;
    pixels.data = workspace, pixels.bytes = bytes;
  }
  const int64_t bands = d.bands / d.stretches;  // of one stretch. They follow each other, and share their group
  parallel_for(*threads, d.bands * d.groups, [&](int64_t task) {
    const int64_t group = task / bands % d.groups, band = task / bands / d.groups * bands + task % bands;
    compute_task(c, d, pixels, d.band(c, band), group, weights_of(group));
  });
}

// With few rows, each task of a linear layer packs its own weights, which then never leave its core's cache.
template <typename Row>
bool packs_in_tasks(Division<Row>& d, const Threads& threads) {
  if (d.pixels > kFewRowsPerThread * threads.count) return false;
  d.groups = std::max(d.groups, std::min(d.panels, 2 * threads.count));
  d.bands = std::min(d.tiles, divide_up(threads.count, d.groups));
  return true;
}

template <typename Row>
int64_t linear_workspace(const Convolution* c, const Threads* threads) {
  Division<Row> d(*c, *threads);
  return packs_in_tasks(d, *threads) ? threads->count * d.group_bytes() : d.panels * d.panel_bytes;
}

// A 1x1 convolution whose weights are a plain [out_channels, depth] matrix.
template <typename Row>
void linear(const Convolution* problem, char* workspace, const Threads* threads) {
  Convolution c = *problem;
  Division<Row> d(c, *threads);
  const auto* matrix = reinterpret_cast<const typename Row::Number*>(c.weights);
  if (!packs_in_tasks(d, *threads)) {
    pack<Row>(matrix, c.out_channels, 1, c.depth, workspace, threads);
    c.weights = workspace;
    return run<Row>(&c, nullptr, threads);
  }
  parallel_for_workers(*threads, d.bands * d.groups, [&](int64_t task, int64_t worker) {
    const int64_t group = task % d.groups, first = d.first_panel(group) * Row::kColumns;
    const int64_t end = std::min(c.out_channels, d.first_panel(group + 1) * Row::kColumns);
    char* weights = workspace + worker * d.group_bytes();
    pack<Row>(matrix + first * c.depth, end - first, 1, c.depth, weights, &kOneThread);
    compute_task(c, d, Pixels(c), task / d.groups, group, weights);
  });
}

}  // namespace convolution
