// A convolution or a linear layer as one matrix product on the tensor cores, with its epilogue.
//
// A block of four or eight warps computes ROWS pixels by COLUMNS output channels. It walks along the depth (taps by
// channels) in steps of 128 bytes, with STAGES of them on their way to shared memory at once. The warps are arranged
// WARPS_DOWN by WARPS_ACROSS, and where that leaves some over, they split each step's depth, which keeps a small tile's
// warps busy.
//
// The weights are [out_channels, taps, tap_depth], with rows that start on 16 bytes. Without GATHERS, so do x's pixels,
// and its channels are neighbours. Floats are rounded to TF32, or with SPLITS are multiplied in three parts, which is
// about as exact as fp32.
//
// With IN_GROUPS, each four warps multiply their 64 rows by all columns at once, straight from shared memory.
#include "convolution.cuh"

constexpr int kLineBytes = 128, kChunkBytes = 16, kChunks = kLineBytes / kChunkBytes;
constexpr int kChunk = kChunkBytes / sizeof(ELEMENT), kStep = kChunks * kChunk;
constexpr int kLinesAtOnce = kThreads / kChunks, kStageBytes = (ROWS + COLUMNS) * kLineBytes;
constexpr int kWarpsDeep = kThreads / 32 / (WARPS_DOWN * WARPS_ACROSS);
constexpr int kWarpRows = ROWS / WARPS_DOWN, kWarpColumns = COLUMNS / WARPS_ACROSS;
// A row of sums in shared memory has the first half of each kWidth columns, and then the second. With the gaps, neither
// writing nor reading them meets a bank twice.
constexpr int kHalf = kWidth / 2, kSecondHalves = COLUMNS / 2 + 4, kSumsStride = COLUMNS + 8;
constexpr bool kIsLight = COLUMNS <= 64 && kThreads == 128 && !GATHERS && !SPLITS && __CUDA_ARCH__ >= 800;
constexpr int kResidentBlocks = COLUMNS > 128 ? 1 : kIsLight ? 3 : 2;  // which limits the registers of a thread

typedef float Sums[kWarpRows / 16][kWarpColumns / 8][4];

// The chunks of a line are permuted, so that one chunk of eight neighbouring lines covers all the banks.
__device__ inline char* chunk_in(char* stage, int line, int chunk) {
  return stage + line * kLineBytes + (chunk ^ line % kChunks) * kChunkBytes;
}

// A place along the depth.
struct Tap {
  int y = 0, x = 0, channel = 0;

  __device__ void advance(const Convolution& p, int elements) {
    for (channel += elements; channel >= p.tap_depth && y < p.taps_y; channel -= p.tap_depth) {
      if (++x == p.taps_x) x = 0, ++y;
    }
  }
  __device__ int channels_left(const Convolution& p) const { return y < p.taps_y ? p.channels - channel : 0; }
  __device__ int down(const Convolution& p) const { return y * p.dilation_y; }
  __device__ int right(const Convolution& p) const { return x * p.dilation_x; }
  __device__ int offset(const Convolution& p) const {
    return down(p) * p.row_stride + right(p) * p.pixel_stride + channel * p.channel_stride;
  }
};

// A thread's share of filling the stages: the same chunk of every kLinesAtOnce-th line.
struct Loader {
  static constexpr int kPixels = ROWS / kLinesAtOnce;
  const Convolution& p;
  const int chunk = threadIdx.x % kChunks, first_line = threadIdx.x / kChunks, first_column;
  int depth = chunk * kChunk;
  Tap tap;
  Corner corners[kPixels];

  __device__ Loader(const Convolution& p, int first_row, int first_column) : p(p), first_column(first_column) {
    tap.advance(p, depth);
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      // Rows past the end repeat the last one, and are not stored.
      corners[i] = Corner::of(p, min(first_row + first_line + i * kLinesAtOnce, p.pixels - 1));
    }
  }

  __device__ void fill_with_next_step(char* stage) {
#pragma unroll
    for (int i = 0; i < COLUMNS / kLinesAtOnce; ++i) {
      const int line = first_line + i * kLinesAtOnce, column = first_column + line;
      const bool exists = column < p.out_channels && depth < p.weight_stride;
      const ELEMENT* source = p.weight + (exists ? column * p.weight_stride + depth : 0);
      start_copy(chunk_in(stage, ROWS + line, chunk), source, exists ? kChunkBytes : 0);
    }
#if GATHERS
    gather_pixels(stage);
#else
    copy_pixels(stage);
#endif
    depth += kStep;
    tap.advance(p, kStep);
  }

  __device__ void copy_pixels(char* stage) const {
    const int bytes = max(0, min(tap.channels_left(p), kChunk)) * sizeof(INPUT), offset = tap.offset(p);
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      const bool exists = bytes && corners[i].sees(p, tap.down(p), tap.right(p));
      const INPUT* source = p.x + (exists ? corners[i].offset + offset : 0);
      start_copy(chunk_in(stage, first_line + i * kLinesAtOnce, chunk), source, exists ? bytes : 0);
    }
  }

  __device__ void gather_pixels(char* stage) const {
    INPUT loaded[kPixels][kChunk];
    Tap each = tap;
#pragma unroll
    for (int element = 0; element < kChunk; ++element, each.advance(p, 1)) {
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        const bool exists = each.channels_left(p) > 0 && corners[i].sees(p, each.down(p), each.right(p));
        loaded[i][element] = exists ? p.x[corners[i].offset + each.offset(p)] : INPUT{};
      }
    }
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      float values[kChunk];
#pragma unroll
      for (int element = 0; element < kChunk; ++element) values[element] = loaded[i][element].widen();
      char* target = chunk_in(stage, first_line + i * kLinesAtOnce, chunk);
      Pack<ELEMENT, kChunk>::store(reinterpret_cast<ELEMENT*>(target), values);
    }
  }
};

// Sixteen lines by two chunks, in the layout of the tensor cores.
struct Fragment {
  unsigned words[4], remainders[4];

  __device__ void load(char* stage, int first_line, int first_chunk) {
    const int lane = threadIdx.x % 32;
    load_matrices(words, chunk_in(stage, first_line + lane % 16, first_chunk + lane / 16));
    if constexpr (sizeof(ELEMENT) == 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float value = __uint_as_float(words[i]);
        if (SPLITS) remainders[i] = __float_as_uint(value - __uint_as_float(words[i] & 0xffffe000u));
        if (!SPLITS && value == value) words[i] += 0x1000u;  // half of the last place that counts
      }
    }
  }
};

// `half` chooses eight of b's sixteen lines.
__device__ inline void multiply_add(float (&sums)[4], const Fragment& a, const Fragment& b, int half, Float16) {
  multiply_add_f16(sums, a.words, b.words[half], b.words[half + 2]);
}

__device__ inline void multiply_add(float (&sums)[4], const Fragment& a, const Fragment& b, int half, BFloat16) {
  multiply_add_bf16(sums, a.words, b.words[half], b.words[half + 2]);
}

__device__ inline void multiply_add(float (&sums)[4], const Fragment& a, const Fragment& b, int half, Float32) {
  if (!SPLITS) return multiply_add_tf32(sums, a.words, b.words[half], b.words[half + 2]);
  float part[4] = {};  // apart from the sums, since tensor cores round those towards zero
  multiply_add_tf32(part, a.remainders, b.words[half], b.words[half + 2]);
  multiply_add_tf32(part, a.words, b.remainders[half], b.remainders[half + 2]);
  multiply_add_tf32(part, a.words, b.words[half], b.words[half + 2]);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += part[i];
}

#if IN_GROUPS
constexpr int kGroupColumns = COLUMNS < 128 ? COLUMNS : 128;

template <typename Sum>
__device__ inline void start_group_product(Sum* sums, const char* pixels, const char* weights, Float16) {
  start_group_product_f16<kGroupColumns>(sums, pixels, weights);
}

template <typename Sum>
__device__ inline void start_group_product(Sum* sums, const char* pixels, const char* weights, BFloat16) {
  start_group_product_bf16<kGroupColumns>(sums, pixels, weights);
}
#endif

// A warp's place in the block.
struct Warp {
  const int index = threadIdx.x / 32;
  const int first_row = index % WARPS_DOWN * kWarpRows;
  const int first_column = index / WARPS_DOWN % WARPS_ACROSS * kWarpColumns;
  const int layer = index / (WARPS_DOWN * WARPS_ACROSS);

#if IN_GROUPS
  // The sums are ready after wait_for_group_products.
  __device__ void start_step(Sums& sums, const char* stage) const {
    const char *pixels = stage + index / 4 * 64 * kLineBytes, *weights = stage + ROWS * kLineBytes;
    begin_group_products();
#pragma unroll
    for (int byte = 0; byte < kLineBytes; byte += 2 * kChunkBytes) {
#pragma unroll
      for (int column = 0; column < COLUMNS; column += kGroupColumns) {
        start_group_product(sums[0] + column / 8, pixels + byte, weights + column * kLineBytes + byte, ELEMENT{});
      }
    }
    end_group_products();
  }
#endif

  __device__ void add_step(Sums& sums, char* stage) const {
#pragma unroll
    for (int round = 0; round < kChunks / 2 / kWarpsDeep; ++round) {
      const int chunk = 2 * (round * kWarpsDeep + layer);
      Fragment pixels[kWarpRows / 16], weights[kWarpColumns / 16];
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) pixels[i].load(stage, first_row + 16 * i, chunk);
#pragma unroll
      for (int j = 0; j < kWarpColumns / 16; ++j) weights[j].load(stage, ROWS + first_column + 16 * j, chunk);
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) {
#pragma unroll
        for (int j = 0; j < kWarpColumns / 8; ++j) multiply_add(sums[i][j], pixels[i], weights[j / 2], j % 2, ELEMENT{});
      }
    }
  }

  // `all` is [kWarpsDeep, ROWS, kSumsStride].
  __device__ void share(const Sums& sums, float* all) const {
    const int lane = threadIdx.x % 32;
    const int in_row = lane % 4 / 2 * kSecondHalves + first_column / 2 + lane % 2 * 2;
    float* own = all + (layer * ROWS + first_row + lane / 4) * kSumsStride + in_row;
#pragma unroll
    for (int i = 0; i < kWarpRows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpColumns / 8; ++j) {
        float* pair = own + 16 * i * kSumsStride + kHalf * j;
        *reinterpret_cast<float2*>(pair) = {sums[i][j][0], sums[i][j][1]};
        *reinterpret_cast<float2*>(pair + 8 * kSumsStride) = {sums[i][j][2], sums[i][j][3]};
      }
    }
  }
};

// The blocks with the same columns share this work. It needs nothing of the kernel before, which may still be running.
__device__ inline void prefetch_weights(const Convolution& p, int first_row, int first_column) {
  const int elements = min(COLUMNS, p.out_channels - first_column) * p.weight_stride;
  const int sharers = (p.pixels + ROWS - 1) / ROWS * kThreads;
  for (int line = first_row / ROWS * kThreads + threadIdx.x; line < elements / kStep; line += sharers) {
    prefetch(p.weight + first_column * p.weight_stride + line * kStep);
  }
  const int channel = first_column + threadIdx.x;
  if (first_row || threadIdx.x >= COLUMNS || channel >= p.out_channels) return;
  if (p.bias) prefetch(p.bias + channel);
  if (p.gain) prefetch(p.gain + channel);
  if (p.shift) prefetch(p.shift + channel);
}

// A thread finishes kWidth channels of every kRowsApart-th row, kBatch rows at a time.
constexpr int kThreadsAcross = COLUMNS / kWidth, kRowsApart = kThreads / kThreadsAcross;
constexpr int kLargestBatch = 8 / sizeof(OUTPUT);
constexpr int kBatch = ROWS / kRowsApart < kLargestBatch ? ROWS / kRowsApart : kLargestBatch;
typedef Epilogue<kBatch, kRowsApart> Finisher;

// Adds up the layers of warps, for the kWidth sums whose first half is at `first`.
__device__ inline void read_sums(const float* first, float (&y)[kWidth]) {
#pragma unroll
  for (int layer = 0; layer < kWarpsDeep; ++layer) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 word = *reinterpret_cast<const float4*>(first + layer * ROWS * kSumsStride + half * kSecondHalves);
      const float sums[kHalf] = {word.x, word.y, word.z, word.w};
#pragma unroll
      for (int i = 0; i < kHalf; ++i) y[half * kHalf + i] = layer ? y[half * kHalf + i] + sums[i] : sums[i];
    }
  }
}

__device__ inline void finish(const Warp& warp, const Sums& sums, const Finisher& finisher, float* all, int first_row) {
  const int own_row = threadIdx.x / kThreadsAcross;
  __syncthreads();  // the sums take the stages' place
  warp.share(sums, all);
  Finisher::Residuals next = finisher.residuals_from(first_row + own_row);
  __syncthreads();
  if (finisher.count <= 0) return;
#pragma unroll 1
  for (int row = own_row; row < ROWS; row += kBatch * kRowsApart) {
    const Finisher::Residuals residuals = next;
    if (row + kBatch * kRowsApart < ROWS) next = finisher.residuals_from(first_row + row + kBatch * kRowsApart);
    Finisher::Values y;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      read_sums(all + (row + i * kRowsApart) * kSumsStride + threadIdx.x % kThreadsAcross * kHalf, y[i]);
    }
    finisher.finish(first_row + row, y, residuals);
  }
}

__device__ inline void prefetch_residual(const Convolution& p, int first_row, int first_column) {
  const int pixel = first_row + threadIdx.x;
  if (!p.residual || threadIdx.x >= ROWS || pixel >= p.pixels) return;
  const int end = min(first_column + COLUMNS, p.out_channels);
  for (int channel = first_column; channel < end; channel += 64 / sizeof(OUTPUT)) {
    prefetch(p.residual + pixel * p.residual_stride + channel);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks) convolve(const __grid_constant__ Convolution p) {
  const unsigned tiles_across = (p.out_channels + COLUMNS - 1) / COLUMNS;
  const int first_row = blockIdx.x / tiles_across * ROWS, first_column = blockIdx.x % tiles_across * COLUMNS;
  const int steps = (p.weight_stride + kStep - 1) / kStep;
  char* const stages = shared_memory();
  prefetch_weights(p, first_row, first_column);
  Loader loader(p, first_row, first_column);
  const Warp warp;
  Sums sums = {};
  wait_for_earlier_kernels();

#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < steps) loader.fill_with_next_step(stages + step * kStageBytes);
    end_group_of_copies();
  }
  prefetch_residual(p, first_row, first_column);
#pragma unroll 1
  for (int step = 0, stage = 0, free = STAGES - 1; step < steps; ++step) {
    wait_for_copies_but_the_last<STAGES - 2>();
#if IN_GROUPS
    publish_to_groups();
#endif
    __syncthreads();  // this step has arrived, and all have left the one before
#if IN_GROUPS
    warp.start_step(sums, stages + stage * kStageBytes);
#endif
    if (step + STAGES - 1 < steps) loader.fill_with_next_step(stages + free * kStageBytes);
    end_group_of_copies();
#if IN_GROUPS
    wait_for_group_products(sums[0]);
#else
    warp.add_step(sums, stages + stage * kStageBytes);
#endif
    free = stage;
    stage = stage + 1 < STAGES ? stage + 1 : 0;
  }

  const Finisher finisher(p, first_column + threadIdx.x % kThreadsAcross * kWidth);
  finish(warp, sums, finisher, reinterpret_cast<float*>(stages), first_row);
}
