// 3x3 convolutions with stride 1 by Winograd's F(4x4, 3x3): 36 multiplications for a patch of 16 outputs, not 144.
//
// Patches of 6x6 pixels and the weights are transformed, each of the 36 places is one matrix product over the channels,
// and the products are transformed back. See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
// Both channel counts are multiples of kColumns. The arithmetic is in fp32, whatever the tensors hold.
#include "floats.h"
#include "problems.h"

namespace {

using simd::kLanes;
using simd::Wide;

// The polynomials are evaluated at 0, ±kA, ±kB and infinity. These round less than the textbook's ±1 and ±2.
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
constexpr float kOverA = 1 / (2 * kAA * (kAA - kBB)), kOverB = 1 / (2 * kBB * (kBB - kAA));
constexpr int kPlaces = 36, kRows = UsualFloat32::kRows, kColumns = UsualFloat32::kColumns;

// The three transforms along one axis, in place, on vectors that lie `step` apart.
inline void transform_weights(Wide* g, int step) {
  const Wide g0 = g[0], g1 = g[step], g2 = g[2 * step];
  g[0] = g0 / (kAA * kBB);
  g[step] = (g0 + kAA * g2 + kA * g1) * kOverA;
  g[2 * step] = (g0 + kAA * g2 - kA * g1) * kOverA;
  g[3 * step] = (g0 + kBB * g2 + kB * g1) * kOverB;
  g[4 * step] = (g0 + kBB * g2 - kB * g1) * kOverB;
  g[5 * step] = g2;
}

inline void transform_input(Wide (&d)[6]) {
  const Wide even_a = d[4] - kBB * d[2], odd_a = d[3] - kBB * d[1];
  const Wide even_b = d[4] - kAA * d[2], odd_b = d[3] - kAA * d[1];
  d[0] = d[4] - (kAA + kBB) * d[2] + kAA * kBB * d[0];
  d[5] = d[5] - (kAA + kBB) * d[3] + kAA * kBB * d[1];
  d[1] = even_a + kA * odd_a;
  d[2] = even_a - kA * odd_a;
  d[3] = even_b + kB * odd_b;
  d[4] = even_b - kB * odd_b;
}

inline void transform_output(Wide (&m)[6]) {
  const Wide even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  m[0] += even_a + even_b;
  m[1] = kA * odd_a + kB * odd_b;
  m[2] = kAA * even_a + kBB * even_b;
  m[3] = m[5] + kAA * kA * odd_a + kBB * kB * odd_b;
}

// For the gradient of the weights, the transposes of two of them: 4 numbers become 6, and 6 become 3.
inline void transform_output_back(Wide (&y)[6]) {
  const Wide even_a = y[0] + kAA * y[2], odd_a = kA * (y[1] + kAA * y[3]);
  const Wide even_b = y[0] + kBB * y[2], odd_b = kB * (y[1] + kBB * y[3]);
  y[5] = y[3];
  y[1] = even_a + odd_a, y[2] = even_a - odd_a, y[3] = even_b + odd_b, y[4] = even_b - odd_b;
}

inline void transform_weights_back(Wide (&u)[6]) {
  const Wide even_a = (u[1] + u[2]) * kOverA, odd_a = (u[1] - u[2]) * kOverA;
  const Wide even_b = (u[3] + u[4]) * kOverB, odd_b = (u[3] - u[4]) * kOverB;
  u[0] = u[0] / (kAA * kBB) + even_a + even_b;
  u[1] = kA * odd_a + kB * odd_b;
  u[2] = kAA * even_a + kBB * even_b + u[5];
}

struct Patch {
  int64_t image, top, left;  // of its outputs

  Patch(const Convolution& c, int64_t index) {
    const int64_t across = divide_up(c.out_width, 4), down = divide_up(c.out_height, 4);
    image = index / across / down, top = index / across % down * 4, left = index % across * 4;
  }
};

// [36, patches, channels].
struct Spectra {
  float* data;
  int64_t channels, place_stride;

  float* at(int64_t place, int64_t patch) const { return data + place * place_stride + patch * channels; }
};

template <typename T>
void read_patch(const Convolution& c, const T*, const Patch& patch, float* target, int64_t stride) {
  const Pixels input(c);
  const T* pixels[6][6];
  for (int i = 0; i < 6; ++i) {
    for (int j = 0; j < 6; ++j) {
      const char* pixel = input.at(c, patch.image, patch.top - c.pad_y + i, patch.left - c.pad_x + j);
      pixels[i][j] = reinterpret_cast<const T*>(pixel);
    }
  }
  const int64_t channels = c.channels;
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    Wide half[6][6], line[6];
    UNROLLED for (int i = 0; i < 6; ++i) {
      UNROLLED for (int j = 0; j < 6; ++j) line[j] = simd::load(pixels[i][j] + channel);
      if (channel % kLine == 0) {  // what the next patch adds
        UNROLLED for (int j = 2; j < 6; ++j) Ahead(pixels[i][j], channel + 4 * c.input.pitch).fetch();
      }
      transform_input(line);
      UNROLLED for (int j = 0; j < 6; ++j) half[j][i] = line[j];
    }
    UNROLLED for (int j = 0; j < 6; ++j) {
      transform_input(half[j]);
      UNROLLED for (int i = 0; i < 6; ++i) simd::store(target + (i * 6 + j) * stride + channel, half[j][i]);
    }
  }
}

template <typename Finish>
void write_patch(const Convolution& c, const Patch& patch, const float* source, int64_t stride, const Finish finish) {
  const int64_t rows = std::min<int64_t>(4, c.out_height - patch.top), channels = c.out_channels;
  const int64_t columns = std::min<int64_t>(4, c.out_width - patch.left), width = c.out_width;
  const int64_t corner = (patch.image * c.out_height + patch.top) * width + patch.left;
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    Wide half[4][6], line[6];
    UNROLLED for (int j = 0; j < 6; ++j) {
      UNROLLED for (int i = 0; i < 6; ++i) line[i] = simd::load(source + (i * 6 + j) * stride + channel);
      transform_output(line);
      UNROLLED for (int i = 0; i < 4; ++i) half[i][j] = line[i];
    }
    const Wide bias = c.bias ? simd::load(c.bias + channel) : Wide{};
    for (int64_t i = 0; i < rows; ++i) {
      UNROLLED for (int j = 0; j < 6; ++j) line[j] = half[i][j];
      transform_output(line);
      UNROLLED for (int j = 0; j < 4; ++j) {
        if (j >= columns) break;
        const int64_t pixel = corner + i * width + j;
        if (channel % kLine == 0) Ahead(finish.output, (pixel + 4) * finish.pitch + channel).fetch();
        finish(line[j] + bias, pixel, channel);
      }
    }
  }
}

// `c.output` holds the gradient of the result.
void read_gradient_patch(const Convolution& c, const Patch& patch, float* target, int64_t stride) {
  const int64_t channels = c.out_channels, row_stride = c.out_width * channels;
  const float* corner = static_cast<const float*>(c.output.data) +
                        (patch.image * c.out_height + patch.top) * row_stride + patch.left * channels;
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    Wide half[6][6], line[6];
    UNROLLED for (int i = 0; i < 4; ++i) {
      UNROLLED for (int j = 0; j < 4; ++j) {
        const bool inside = patch.top + i < c.out_height && patch.left + j < c.out_width;
        line[j] = inside ? simd::load(corner + i * row_stride + j * channels + channel) : Wide{};
      }
      transform_output_back(line);
      UNROLLED for (int j = 0; j < 6; ++j) half[j][i] = line[j];
    }
    UNROLLED for (int j = 0; j < 6; ++j) {
      transform_output_back(half[j]);
      UNROLLED for (int i = 0; i < 6; ++i) simd::store(target + (i * 6 + j) * stride + channel, half[j][i]);
    }
  }
}

template <int kTileRows>
__attribute__((noinline)) void multiply_tile(const float* inputs, int64_t patches, int64_t depth, const char* panel,
                                             Ahead ahead, float* products, int64_t stride) {
  const char* rows[kTileRows];
  UNROLLED for (int r = 0; r < kTileRows; ++r) {
    rows[r] = reinterpret_cast<const char*>(inputs + std::min<int64_t>(r, patches - 1) * depth);
    for (int line = 0; line < kColumns; line += kLine) Ahead(products, r * stride + line).fetch();
  }
  Float32<kTileRows, UsualFloat32::kVectors> tile = {};
  tile.add_product(rows, panel, depth, ahead);
  tile.store(products, stride);
}

// One panel stays in the L1 cache for all the patches, while the next one is fetched.
void multiply_panel(const float* inputs, int64_t patches, int64_t depth, const char* panel, float* products,
                    int64_t stride) {
  const int64_t bytes = UsualFloat32::panel_bytes(depth);
  for (int64_t first = 0; first < patches; first += kRows) {
    const int64_t fetched = first / kRows * UsualFloat32::fetched_bytes(depth), left = patches - first;
    const auto multiply = left <= kRows / 3       ? multiply_tile<kRows / 3>
                          : left <= 2 * kRows / 3 ? multiply_tile<2 * kRows / 3>
                                                  : multiply_tile<kRows>;
    multiply(inputs + first * depth, left, depth, panel, Ahead(panel, fetched < bytes ? bytes + fetched : 0),
             products + first * stride, stride);
  }
}

// Patches go through all three steps in blocks, so that their spectra stay in the cache.
struct Blocking {
  int64_t patches, tiles, blocks, place_stride;
  bool shared;  // with too few blocks to go round, all threads work on the same one

  Blocking(const Convolution& c, const Threads& threads) {
    patches = c.batch * divide_up(c.out_height, 4) * divide_up(c.out_width, 4);
    tiles = divide_up(patches, kRows);
    // Each block reads all the weights, so larger weights need larger blocks.
    blocks = divide_up(patches, (c.channels * c.out_channels <= 256 * 256 ? 4 : 8) * kRows);
    shared = blocks < 4 * threads.count;
    blocks = shared ? divide_up(patches, 8 * kRows * threads.count) : divide_up(blocks, threads.count) * threads.count;
    blocks = std::min(blocks, tiles);
    // A cache line out of step, or all 36 places would compete for one set of the cache.
    place_stride = divide_up(tiles, blocks) * kRows * std::max(c.channels, c.out_channels) + kLine;
  }

  // How many places the inputs start after the products. A lone thread writes over the inputs that it has used up.
  int64_t lead() const { return shared ? kPlaces : 1; }
  int64_t size() const { return (lead() + kPlaces) * place_stride; }
};

void convolve_block(const Convolution& c, int64_t first, int64_t count, const Spectra& inputs, const Spectra& products,
                    const Threads& threads) {
  const auto for_each_patch = [&](const auto& visit) {
    const int64_t tasks = std::min(count, 4 * threads.count);
    parallel_for(threads, tasks, [&](int64_t task) {
      for (int64_t i = task * count / tasks; i < (task + 1) * count / tasks; ++i) visit(i, Patch(c, first + i));
    });
  };
  for_each_patch([&](int64_t i, const Patch& patch) {
    c.input.typed([&](const auto* input) { read_patch(c, input, patch, inputs.at(0, i), inputs.place_stride); });
  });
  const int64_t panels = c.out_channels / kColumns, parts = std::min(panels, divide_up(4 * threads.count, kPlaces));
  parallel_for(threads, kPlaces * parts, [&](int64_t task) {
    const int64_t place = task / parts, part = task % parts;
    for (int64_t panel = part * panels / parts; panel < (part + 1) * panels / parts; ++panel) {
      const char* weights = c.weights + (place * panels + panel) * UsualFloat32::panel_bytes(c.channels);
      float* target = products.at(place, 0) + panel * kColumns;
      multiply_panel(inputs.at(place, 0), count, c.channels, weights, target, c.out_channels);
    }
  });
  for_each_patch([&](int64_t i, const Patch& patch) {
    with_epilogue(c, [&](auto finish) { write_patch(c, patch, products.at(0, i), products.place_stride, finish); });
  });
}

}  // namespace

// The input is panels of [out_channels, 3 * 3 * channels], and the output 36 times those of [out_channels, channels].
extern "C" void winograd_weights(const Convolution* c, char*, const Threads* threads) {
  const int64_t out_channels = c->out_channels, channels = c->channels;
  float* spectra = static_cast<float*>(c->output.data);
  // The places lie a power of two apart and would compete for one set of the cache, so each is written a run at a time.
  constexpr int64_t kRun = 8 * kLine;
  const int64_t tap_size = channels * kColumns;
  c->input.typed([&](const auto* taps) {
    parallel_for(*threads, out_channels / kColumns, [&](int64_t panel) {
      for (int64_t start = 0; start < tap_size; start += kRun) {
        constexpr int kVectors = kRun / kLanes;
        const int64_t count = std::min(kRun, tap_size - start);
        Wide runs[kPlaces * kVectors];
        for (int v = 0; v < count / kLanes; ++v) {
          Wide* g = runs + v;
          UNROLLED for (int i = 0; i < 3; ++i) {
            UNROLLED for (int j = 0; j < 3; ++j) {
              g[(i * 6 + j) * kVectors] = simd::load(taps + (panel * 9 + i * 3 + j) * tap_size + start + v * kLanes);
            }
            transform_weights(g + i * 6 * kVectors, kVectors);
          }
          UNROLLED for (int j = 0; j < 6; ++j) transform_weights(g + j * kVectors, 6 * kVectors);
        }
        for (int place = 0; place < kPlaces; ++place) {
          float* target = spectra + place * out_channels * channels + panel * tap_size + start;
          for (int v = 0; v < count / kLanes; ++v) simd::store(target + v * kLanes, runs[place * kVectors + v]);
        }
      }
    });
  });
}

extern "C" int64_t convolve_winograd_workspace(const Convolution* c, const Threads* threads) {
  const Blocking b(*c, *threads);
  return sizeof(float) * b.size() * (b.shared ? 1 : threads->count);
}

extern "C" void convolve_winograd(const Convolution* problem, char* memory, const Threads* threads) {
  const Convolution& c = *problem;
  float* workspace = reinterpret_cast<float*>(memory);
  const Blocking b(c, *threads);
  parallel_for_workers(b.shared ? kOneThread : *threads, b.blocks, [&](int64_t block, int64_t worker) {
    const Spectra products = {workspace + worker * b.size(), c.out_channels, b.place_stride};
    const Spectra inputs = {products.at(b.lead(), 0), c.channels, b.place_stride};
    const int64_t first = block * b.tiles / b.blocks * kRows;
    const int64_t end = std::min(b.patches, (block + 1) * b.tiles / b.blocks * kRows);
    convolve_block(c, first, end - first, inputs, products, b.shared ? *threads : kOneThread);
  });
}

// Transforms `count` patches of the input and of the result's gradient. Each is [36, count + 1, its channels]: the spare
// row keeps the places out of step in the cache. Their products, summed over all patches, are the weights' spectra.
extern "C" void winograd_gradient_patches(const Convolution* problem, int64_t first, int64_t count, float* inputs,
                                          float* gradients, const Threads* threads) {
  const Convolution& c = *problem;
  const int64_t tasks = std::min(count, 4 * threads->count);
  parallel_for(*threads, tasks, [&](int64_t task) {
    for (int64_t i = task * count / tasks; i < (task + 1) * count / tasks; ++i) {
      const Patch patch(c, first + i);
      read_patch<float>(c, nullptr, patch, inputs + i * c.channels, (count + 1) * c.channels);
      read_gradient_patch(c, patch, gradients + i * c.out_channels, (count + 1) * c.out_channels);
    }
  });
}

// [36, rows, channels] -> [9, rows, channels].
extern "C" void winograd_gradient_taps(const float* spectra, int64_t rows, int64_t channels, float* taps,
                                       const Threads* threads) {
  const int64_t size = rows * channels;
  parallel_for(*threads, rows, [&](int64_t row) {
    for (int64_t at = row * channels; at < (row + 1) * channels; at += kLanes) {
      Wide half[3][6], line[6];
      UNROLLED for (int i = 0; i < 6; ++i) {
        UNROLLED for (int j = 0; j < 6; ++j) line[j] = simd::load(spectra + (i * 6 + j) * size + at);
        transform_weights_back(line);
        UNROLLED for (int j = 0; j < 3; ++j) half[j][i] = line[j];
      }
      UNROLLED for (int j = 0; j < 3; ++j) {
        transform_weights_back(half[j]);
        UNROLLED for (int i = 0; i < 3; ++i) simd::store(taps + (i * 3 + j) * size + at, half[j][i]);
      }
    }
  });
}
