// Convolutions and linear layers on the matrix units.
//
// A tile's rows must be evenly spaced. So each worker first copies a band of the input, with its padding, into lines of
// one width. A tap of any 32 output pixels in a row is then two tiles, also where those run on into the next line. The
// few that fall into the padding on the way are computed, and not stored.
#pragma once

#include "amx.h"
#include "convolution.h"

#if defined(ACCEL_DETR_HAS_AMX)
namespace amx {

struct Scales {
  float step, low;
};

// A pointwise convolution has no use for lines, so each of its pixels is one.
inline Convolution flattened(Convolution c) {
  const bool keeps_size = c.out_height == c.height && c.out_width == c.width && !c.pad_y && !c.pad_x;
  if (keeps_size && c.taps_y * c.taps_x * c.stride_y * c.stride_x == 1 && c.depth == c.channels) {
    c.out_height = c.height = c.batch * c.height * c.width;
    c.batch = c.out_width = c.width = 1;
  }
  return c;
}

// How the work is divided, and where a band's pixels lie.
//
// With a stride, the input's lines are dealt out to as many planes, so that each tap finds its lines side by side.
template <typename Row>
struct Layout {
  // A band and a group of panels share the L2 cache. A band that is read once need not outlast its tiles.
  static constexpr int64_t kMostBandBytes = 384 * 1024, kMostPassingBytes = 128 * 1024, kMostGroupBytes = 512 * 1024;
  static constexpr int64_t kTasksPerThread = 4, kFewestProducts = 1 << 21;  // in a task

  int64_t column_step;  // from one packed pixel to the next, in the input's
  int64_t pixel_step;   // from one output pixel to the next, in packed ones
  int64_t width, pixel_bytes, planes, halo;
  int64_t lines, bands;  // a band's output lines, and an image's bands
  int64_t panels, panel_bytes, groups;

  Layout(const Convolution& c, const Threads& threads) {
    const bool shares_scales = Row::kPacksInput && convolution::packs_lines(c);
    const bool skips_columns = c.taps_x == 1 && !shares_scales;
    column_step = skips_columns ? c.stride_x : 1, pixel_step = c.stride_x / column_step;
    const int64_t tap_width = shares_scales ? c.depth / c.channels : 1;
    const int64_t reach = (c.out_width - 1) * pixel_step + (c.taps_x - 1) * c.dilation_x + tap_width;
    width = round_up(shares_scales ? std::max(reach, c.width + 2 * c.pad_x) : reach, pixel_step);
    pixel_bytes = shares_scales ? c.channels : Row::step_bytes(c.depth);
    if (!shares_scales && pixel_bytes % 512 == 0) pixel_bytes += kLineBytes;  // or a tile's rows share few cache sets
    planes = std::min(c.stride_y, (c.taps_y - 1) * c.dilation_y + 1), halo = (c.taps_y - 1) * c.dilation_y / c.stride_y;
    panels = divide_up(c.out_channels, kColumns), panel_bytes = c.taps_y * c.taps_x * Row::panel_bytes(c.depth);

    const int64_t line_bytes = planes * width * pixel_bytes, fewest_lines = divide_up(kRows, c.out_width);
    const int64_t pixels = c.batch * c.out_height * c.out_width;
    const int64_t tasks = std::min(kTasksPerThread * threads.count, pixels * panels * panel_bytes / kFewestProducts);
    groups = std::min(panels, divide_up(panels * panel_bytes, kMostGroupBytes));
    const int64_t most_bytes = halo || groups > 1 ? kMostBandBytes : kMostPassingBytes;
    bands = divide_up(c.out_height, std::max(most_bytes / line_bytes, fewest_lines));
    while (threads.count > 1 && c.batch * bands * groups < tasks) {  // a task reads one of each, so split the larger
      const bool may_split_bands = c.out_height / (bands + 1) >= fewest_lines;
      const bool is_band_larger = c.out_height / bands * line_bytes > panels / groups * panel_bytes;
      if (!may_split_bands && groups == panels) break;
      ++(may_split_bands && (is_band_larger || groups == panels) ? bands : groups);
    }
    lines = round_up(divide_up(c.out_height, bands), c.out_width == 1 ? kRows : 1);
    bands = divide_up(c.out_height, lines);
  }

  int64_t plane_pixels() const { return (lines + halo) * width; }
  // The last tile reads on past the end.
  int64_t band_bytes() const {
    return round_up((planes * plane_pixels() + width + kRows * pixel_step) * pixel_bytes + kStepBytes, kLineBytes);
  }
  int64_t worker_bytes() const { return band_bytes() + round_up(planes * plane_pixels() * sizeof(Scales), kLineBytes); }

  // The packed pixel that a tap of the band's first output pixel reads.
  int64_t first_pixel_of(const Convolution& c, int64_t tap) const {
    const int64_t down = tap / c.taps_x * c.dilation_y;
    return down % c.stride_y * plane_pixels() + down / c.stride_y * width + tap % c.taps_x * c.dilation_x;
  }
};

struct Band {
  int64_t image, first_line, lines;
  char* pixels;
  Scales* scales;  // of each pixel, in int8
};

// Packs one line of the input, or for null one of padding. In int8, scales of zero make a pixel count for nothing.
template <typename Row, typename T>
INLINED void pack_line(const Convolution& c, const Layout<Row>& layout, const T* line, char* target, Scales* scales) {
  if constexpr (Row::kPacksInput) {
    if (line && convolution::packs_lines(c)) {
      Scales shared;
      const int64_t margin = c.pad_x * c.channels, end = margin + c.width * c.channels;
      const char zero = Row::template pack_row<false>(line, c.width, c.input.pitch, nullptr, c.gains, c.channels,
                                                      target + margin, reinterpret_cast<char*>(&shared));
      std::memset(target, zero, margin), std::memset(target + end, zero, layout.width * c.channels - end);
      std::fill_n(scales, layout.width, shared);
      return;
    }
  }
  [[maybe_unused]] const int64_t bytes = c.depth * sizeof(T);
  for (int64_t i = 0; i < layout.width; ++i, target += layout.pixel_bytes) {
    const int64_t x = i * layout.column_step - c.pad_x;
    const T* pixel = line && uint64_t(x) < uint64_t(c.width) ? line + x * c.input.pitch : nullptr;
    if constexpr (Row::kPacksInput) {
      char* own = reinterpret_cast<char*>(scales + i);
      if (!pixel) {
        scales[i] = {};
      } else if (c.centre) {
        Row::template pack_row<true>(pixel, 1, 0, c.centre, c.gains, c.depth, target, own);
      } else {
        Row::template pack_row<false>(pixel, 1, 0, nullptr, c.gains, c.depth, target, own);
      }
    } else {
      const char* source = reinterpret_cast<const char*>(pixel);
      for (int64_t byte = 0; byte < bytes; byte += kStepBytes) {
        if (pixel) {
          simd::copy_line(target + byte, source + byte, bytes - byte);
        } else {
          std::memset(target + byte, 0, kStepBytes);
        }
      }
    }
  }
}

template <typename Row>
__attribute__((noinline)) void pack_band(const Convolution c, const Layout<Row> layout, const Band band) {
  c.input.typed([&](const auto* input) ALWAYS_INLINE {
    for (int64_t plane = 0; plane < layout.planes; ++plane) {
      for (int64_t i = 0; i < band.lines + layout.halo; ++i) {
        const int64_t y = (band.first_line + i) * c.stride_y + plane - c.pad_y;
        const bool is_inside = uint64_t(y) < uint64_t(c.height);
        const auto* line = is_inside ? input + (band.image * c.height + y) * c.width * c.input.pitch : nullptr;
        const int64_t first = plane * layout.plane_pixels() + i * layout.width;
        pack_line(c, layout, line, band.pixels + first * layout.pixel_bytes, band.scales + first);
      }
    }
  });
}

// The rows of a tile that are stored.
struct Rows {
  int64_t first_packed = 0, count = 0;
  int64_t places[kRows], pixels[kRows];  // in the tile, and in the output

  // `first` counts the band's output pixels as if its lines were as wide as the packed ones.
  template <typename Row>
  INLINED void move_to(const Convolution& c, const Layout<Row>& layout, const Band& band, int64_t first) {
    first_packed = first * layout.pixel_step, count = 0;
    const int64_t width = layout.width / layout.pixel_step;
    const int64_t first_pixel = (band.image * c.out_height + band.first_line) * c.out_width;
    for (int64_t r = 0, line = first / width, x = first % width; r < kRows && line < band.lines; ++r) {
      if (x < c.out_width) places[count] = r, pixels[count++] = first_pixel + line * c.out_width + x;
      if (++x == width) x = 0, ++line;
    }
  }
};

struct Span {
  const char* first = nullptr;
  int64_t bytes = 0;
};

// Memory that is fetched a few lines at a time, between other work.
struct Stream {
  uintptr_t next, end;
  int64_t lines_at_once;

  Stream(Span span, int64_t turns)
      : next(uintptr_t(span.first)), end(next + span.bytes), lines_at_once(divide_up(span.bytes, turns * kLineBytes)) {}

  INLINED void fetch_some() {
    for (int64_t i = 0; i < lines_at_once && next < end; ++i, next += kLineBytes) {
      Ahead(reinterpret_cast<const char*>(next)).fetch();
    }
  }
};

// What the tiles have summed at once: in int8 one tap, since each has scales of its own, and in bf16 all taps.
struct Product {
  const Rows* rows;
  int64_t channel;
  const float* header;   // in int8, of the tap's weights
  const Scales* scales;  // and of its pixels
  bool is_first, is_last;
  Wide bias[kColumns / kLanes];
};

// Takes some of a product's rows from `totals` to the output, or to `sums` if more taps follow.
template <typename Row, typename Store>
INLINED void finish_rows(const Convolution& c, const Store& store, const Product& product, int64_t pixel_step,
                         int64_t begin, int64_t end, const uint32_t* totals, float* sums) {
  const auto sum_of = [&](int64_t r, int column) ALWAYS_INLINE {
    const auto total = simd::read<simd::Bits>(totals + r * kColumns + column);
    if constexpr (Row::kPacksInput) {
      const auto [step, low] = product.scales[r * pixel_step];
      const Wide start = product.is_first ? product.bias[column / kLanes] : simd::load(sums + r * kColumns + column);
      return Row::template scaled_back<true>(start, total, step, low, product.header + column);
    } else {
      return (Wide)total + product.bias[column / kLanes];
    }
  };
  const int64_t columns = c.out_channels - product.channel;
  for (int64_t i = begin; i < end; ++i) {
    const int64_t r = product.rows->places[i], pixel = product.rows->pixels[i];
    const Wide left = sum_of(r, 0), right = sum_of(r, kLanes);
    if (!product.is_last) {
      simd::store(sums + r * kColumns, left), simd::store(sums + r * kColumns + kLanes, right);
      continue;
    }
    store.fetch(pixel + kRows, product.channel, kColumns);
    if (columns >= kColumns) {
      store(left, pixel, product.channel), store(right, pixel, product.channel + kLanes);
    } else {
      store(left, pixel, product.channel, columns);
      if (columns > kLanes) store(right, pixel, product.channel + kLanes, columns - kLanes);
    }
  }
}

// Multiplies a band by some panels. The matrix units and the vector units can work at the same time, so the rows of
// each product are finished between the steps of the next. The `upcoming` input is fetched meanwhile.
template <typename Row, typename Store>
__attribute__((noinline)) void compute(const Convolution c, const Layout<Row> layout, const Band band, const Store store,
                                       int64_t first_panel, int64_t end_panel, const Span upcoming) {
  const int64_t taps = c.taps_y * c.taps_x, bytes = Row::step_bytes(c.depth);
  const int64_t stride = layout.pixel_step * layout.pixel_bytes;
  const int64_t taps_at_once = Row::kPacksInput ? 1 : taps, header_bytes = Row::panel_bytes(0);
  const int64_t rows_per_step = divide_up(kRows, taps_at_once * bytes / kStepBytes);
  const int64_t end = (band.lines - 1) * (layout.width / layout.pixel_step) + c.out_width;
  const int64_t panels = end_panel - first_panel, steps_per_tile = panels * taps * bytes / kStepBytes;
  const char* first_weights = c.weights + first_panel * layout.panel_bytes;
  Stream next_input(upcoming, divide_up(end, kRows) * steps_per_tile);
  // Only the first tile finds the weights outside the cache.
  Stream next_weights({first_weights, panels * layout.panel_bytes}, steps_per_tile);
  next_weights.next += kPageBytes;
  int64_t tap_pixels[convolution::kMaxTaps];
  for (int64_t tap = 0; tap < taps; ++tap) tap_pixels[tap] = layout.first_pixel_of(c, tap);

  alignas(64) uint32_t totals[kRows * kColumns];
  alignas(64) float sums[kRows * kColumns];
  Rows both[2];
  Product last = {both + 1};
  const auto finish = [&](int64_t from, int64_t to) ALWAYS_INLINE {
    finish_rows<Row>(c, store, last, layout.pixel_step, from, std::min(to, last.rows->count), totals, sums);
  };
  const Tiles tiles;
  for (int64_t first = 0; first < end; first += kRows) {
    Rows& rows = both[first / kRows % 2];
    rows.move_to(c, layout, band, first);
    const char* weights = first_weights;
    for (int64_t channel = first_panel * kColumns; channel < end_panel * kColumns; channel += kColumns) {
      for (int64_t first_tap = 0; first_tap < taps; first_tap += taps_at_once) {
        const float* header = reinterpret_cast<const float*>(weights);
        int64_t done = 0;
        clear_sums();
        for (int64_t tap = first_tap; tap < first_tap + taps_at_once; ++tap) {
          const char* pixels = band.pixels + (rows.first_packed + tap_pixels[tap]) * layout.pixel_bytes;
          weights += header_bytes;
          for (int64_t byte = 0; byte < bytes; byte += kStepBytes, weights += kPanelStepBytes, done += rows_per_step) {
            add_step<Row::kPacksInput>(pixels + byte, stride, weights);
            next_input.fetch_some(), next_weights.fetch_some();
            finish(done, done + rows_per_step);
          }
        }
        store_sums(totals, kColumns);
        last = {&rows, channel, header, band.scales + rows.first_packed + tap_pixels[first_tap], first_tap == 0,
                first_tap + taps_at_once == taps};
        UNROLLED for (int column = 0; column < kColumns; column += kLanes) {
          const int64_t count = c.bias ? c.out_channels - channel - column : 0;
          if (count > 0) last.bias[column / kLanes] = simd::load_first(c.bias + channel + column, count);
        }
      }
    }
  }
  finish(0, kRows);
}

// A group's share of the input lines that the next band adds, if that band reads most of their memory.
template <typename Row>
Span upcoming_input(const Convolution& c, const Layout<Row>& layout, const Band& band, int64_t group) {
  const int64_t first_line = (band.first_line + band.lines + layout.halo) * c.stride_y - c.pad_y;
  const int64_t lines = std::min(c.height - first_line, layout.lines * c.stride_y);
  const bool is_dense = layout.planes == c.stride_y && c.input.pitch < 2 * c.channels;
  if (!is_dense || first_line < 0 || lines <= 0) return {};
  const int64_t line_bytes = c.width * c.input.pitch * c.input.size(), share = lines * line_bytes / layout.groups;
  return {c.input.bytes() + (band.image * c.height + first_line) * line_bytes + group * share, share};
}

template <typename Row>
int64_t workspace(const Convolution* problem, const Threads* threads) {
  return std::min(threads->count, kMostWorkers) * Layout<Row>(flattened(*problem), *threads).worker_bytes();
}

template <typename Row>
void convolve(const Convolution* problem, char* workspace, const Threads* threads) {
  const Convolution c = flattened(*problem);
  const Layout<Row> layout(c, *threads);
  int64_t packed_bands[kMostWorkers];  // which one each worker holds
  std::fill_n(packed_bands, std::min(threads->count, kMostWorkers), -1);

  parallel_for_workers(*threads, c.batch * layout.bands * layout.groups, [&](int64_t task, int64_t worker) {
    const int64_t index = task / layout.groups, group = task % layout.groups;
    const int64_t first_line = index % layout.bands * layout.lines;
    char* memory = workspace + worker * layout.worker_bytes();
    const Band band = {index / layout.bands, first_line, std::min(layout.lines, c.out_height - first_line), memory,
                       reinterpret_cast<Scales*>(memory + layout.band_bytes())};
    if (packed_bands[worker] != index) pack_band(c, layout, band);
    packed_bands[worker] = index;

    const Span upcoming = upcoming_input(c, layout, band, group);
    const int64_t first_panel = group * layout.panels / layout.groups;
    const int64_t end_panel = (group + 1) * layout.panels / layout.groups;
    with_epilogue(c, [&](const auto store) { compute(c, layout, band, store, first_panel, end_panel, upcoming); });
  });
}

}  // namespace amx
#endif
