// Multi-scale deformable attention. reference/deformable.py and placement.py state the maths.
//
// A row is one query and head. LANES neighbouring threads form a group, in which each thread covers WIDTH channels.
// Each locates one of the row's points, and then they visit those points together. Where rows are too few to fill the
// GPU, several groups ("slices") share a row's points.
//
// Compiled with VALUE (the type), WIDTH (1, or 16 bytes of channels) and LANES (a power of two).
#include "packs.cuh"

constexpr int kThreads = 128, kMaxLevels = 32;
constexpr unsigned kWarp = 0xffffffffu;

// Asking for no more than four blocks on a multiprocessor leaves registers for many loads in flight, and none spill.
#define KERNEL extern "C" __global__ void __launch_bounds__(kThreads, 4)

typedef VALUE Value;
typedef Pack<Value, WIDTH> Channels;

struct Level {
  int width, height, first_pixel, end_point;
};

// One corner of one sample, in the list of those that read the same pixel and head.
struct alignas(8) Link {
  int next;  // -1 at the end
  float share;
};

// Mirrors cuda/deformable.py. Tensors are contiguous and start on 16 bytes.
struct Problem {
  const Value* value;      // [B,S,H,D]
  const float* locations;  // [B,Q,H,P,2]
  const float* weights;    // [B,Q,H,P]
  const Value* upstream;   // [B,Q,H,D]: the output's gradient
  Value* output;           // [B,Q,H,D]; for `gather`, the value's gradient [B,S,H,D]
  float* grad_locations;
  float* grad_weights;
  float* sums;             // [B,S,H,D], zeroed: the value's gradient, for `backward_atomic`
  Link* links;             // [B,Q,H,P,4]
  int* first_links;        // [B,S,H], filled with -1
  int* slots;              // [B,Q,H,P,4]: which of [B,S,H] each corner reads, or -1
  const long long* order;  // the corners, sorted by slot
  // `forward_around` reads these in place of locations and weights.
  const float* references;       // [B,Q,reference_levels,reference_size]
  const Value* offsets;          // [B*Q,H,P,2], with offset_stride between queries
  const Value* scores;           // [B*Q,H,P], with score_stride
  const float* spread;           // [P], or null
  const unsigned char* visible;  // [B,S], or null
  float* kept_weights;           // [B,Q,H,P]: written, unless null
  int batch, pixels, heads, channels, queries, points, slices, discrete;
  int reference_levels, reference_size, offset_stride, score_stride;
  float scale;
  Level levels[kMaxLevels];
};

// Corners run top left, top right, bottom left, bottom right.
struct Sample {
  int top_left, width;
  unsigned inside;    // a bit for each corner that is on the map
  float right, down;  // shares of the right and the lower corners; NaN for a NaN location
  float weight;

  __device__ bool has(int corner) const { return inside >> corner & 1; }
  __device__ int pixel(int corner) const { return top_left + (corner & 1) + (corner >> 1) * width; }
  __device__ float share(int corner) const {
    return weight * (corner & 1 ? right : 1 - right) * (corner >> 1 ? down : 1 - down);
  }

  // The sample of another thread in the group.
  __device__ Sample of(int lane) const {
    const unsigned both = __shfl_sync(kWarp, unsigned(width) << 4 | inside, lane, LANES);
    return {__shfl_sync(kWarp, top_left, lane, LANES), int(both >> 4), both & 15,
            __shfl_sync(kWarp, right, lane, LANES), __shfl_sync(kWarp, down, lane, LANES),
            __shfl_sync(kWarp, weight, lane, LANES)};
  }
};

// What a thread works on. Those past the last row stay, because shuffles need the whole warp.
struct Place {
  long long row;
  long long first_slot;  // of the row's image and head in [B,S,H]
  int member;            // among the row's threads
  bool active;

  __device__ explicit Place(const Problem& p) {
    const unsigned team = LANES * p.slices;
    const unsigned index = blockIdx.x * (kThreads / team) + threadIdx.x / team;
    row = index;
    first_slot = (long long)(index / p.heads / p.queries) * p.pixels * p.heads + index % p.heads;
    member = threadIdx.x % team;
    active = row < (long long)p.batch * p.queries * p.heads;
  }

  __device__ long long slot(const Problem& p, int pixel) const { return first_slot + (long long)pixel * p.heads; }
};

__device__ inline const Level& level_of(const Problem& p, int point) {
  int level = 0;
  while (level < kMaxLevels - 1 && point >= p.levels[level].end_point) ++level;
  return p.levels[level];
}

// Keeps the conversion to an integer exact. NaN gives `low`.
__device__ inline float clamp(float x, float low, float high) { return fminf(fmaxf(x, low), high); }

__device__ inline Sample sample_at(const Problem& p, const Level& level, float2 xy, float weight) {
  const int width = level.width, height = level.height;
  const bool is_number = xy.x == xy.x && xy.y == xy.y;
  const float zero_or_nan = is_number ? 0.0f : xy.x + xy.y;

  if (p.discrete) {
    // Rounded twice, as PyTorch does: a fused multiply-add would pick another pixel now and then.
    const int column = min(int(clamp(__fmul_rn(xy.x, width) + 0.5f, 0, width)), width - 1);
    const int row = min(int(clamp(__fmul_rn(xy.y, height) + 0.5f, 0, height)), height - 1);
    return {level.first_pixel + row * width + column, width, is_number && width > 0, zero_or_nan, zero_or_nan, weight};
  }
  const float x = clamp(xy.x * width - 0.5f, -2, width), y = clamp(xy.y * height - 0.5f, -2, height);
  const int column = int(floorf(x)), row = int(floorf(y));
  const unsigned columns = (unsigned(column) < unsigned(width)) | (unsigned(column + 1) < unsigned(width)) << 1;
  const unsigned rows = (unsigned(row) < unsigned(height)) | (unsigned(row + 1) < unsigned(height)) << 2;
  return {level.first_pixel + row * width + column, width, columns * rows,
          x - column + zero_or_nan, y - row + zero_or_nan, weight};
}

__device__ inline Sample locate(const Problem& p, const Place& place, int point) {
  if (!place.active || point >= p.points) return {};
  const long long index = place.row * p.points + point;
  const float2 xy = __ldg(reinterpret_cast<const float2*>(p.locations) + index);
  return sample_at(p, level_of(p, point), xy, __ldg(p.weights + index));
}

// Finds a row's samples from its offsets and scores. All of the warp's threads must construct it.
struct Around {
  long long query;
  int first_point;  // of the row's head, among all of the query's
  float largest, total;

  __device__ Around(const Problem& p, const Place& place) {
    query = unsigned(place.row) / p.heads;
    first_point = unsigned(place.row) % p.heads * p.points;
    const int team = LANES * p.slices, end = place.active ? p.points : 0;
    largest = -3.4028235e38f, total = 0;
    for (int point = place.member; point < end; point += team) largest = fmaxf(largest, score(p, point));
    for (int distance = 1; distance < team; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kWarp, largest, distance));
    }
    for (int point = place.member; point < end; point += team) total += expf(score(p, point) - largest);
    for (int distance = 1; distance < team; distance *= 2) total += __shfl_xor_sync(kWarp, total, distance);
  }

  __device__ float score(const Problem& p, int point) const {
    return Pack<Value, 1>::load(p.scores, query * p.score_stride + first_point + point, true)[0];
  }

  __device__ Sample locate(const Problem& p, const Place& place, int point) const {
    if (point >= p.points || !place.active) return {};
    const Level& level = level_of(p, point);
    const int own_level = p.reference_levels > 1 ? int(&level - p.levels) : 0;
    const float* reference = p.references + (query * p.reference_levels + own_level) * p.reference_size;
    const float scale = p.spread ? p.scale * __ldg(p.spread + point) : p.scale;
    const float2 step = p.reference_size == 4 ? float2{__ldg(reference + 2) * scale, __ldg(reference + 3) * scale}
                                              : float2{1.0f / level.width, 1.0f / level.height};
    const long long offset = query * p.offset_stride + 2 * (first_point + point);
    const float2 xy = {__ldg(reference) + Pack<Value, 1>::load(p.offsets, offset, true)[0] * step.x,
                       __ldg(reference + 1) + Pack<Value, 1>::load(p.offsets, offset + 1, true)[0] * step.y};
    Sample sample = sample_at(p, level, xy, expf(score(p, point) - largest) / total);
    if (p.kept_weights) p.kept_weights[place.row * p.points + point] = sample.weight;
    if (p.visible) {
      const unsigned char* image = p.visible + (long long)(unsigned(query) / p.queries) * p.pixels;
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) {
        if (sample.has(corner) && !__ldg(image + sample.pixel(corner))) sample.inside ^= 1 << corner;
      }
    }
    return sample;
  }
};

__device__ inline Channels read(const Problem& p, const Place& place, const Sample& sample, int corner, int channel) {
  const long long offset = place.slot(p, sample.pixel(corner)) * p.channels + channel;
  return Channels::load(p.value, offset, sample.has(corner) && channel < p.channels);
}

template <typename Locate>
__device__ inline void sum_samples(const Problem& p, const Place& place, Locate locate_point) {
  const int team = LANES * p.slices;
  for (int first_channel = 0; first_channel < p.channels; first_channel += LANES * WIDTH) {
    const int channel = first_channel + place.member % LANES * WIDTH;
    float sums[WIDTH] = {};
    for (int first_point = 0; first_point < p.points; first_point += team) {
      const Sample own = locate_point(first_point + place.member);
#pragma unroll 4
      for (int lane = 0; lane < LANES; ++lane) {
        const Sample sample = own.of(lane);
        Channels corners[4];
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) corners[corner] = read(p, place, sample, corner, channel);
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
#pragma unroll
          for (int i = 0; i < WIDTH; ++i) sums[i] += sample.share(corner) * corners[corner][i];
        }
      }
    }
    for (int distance = LANES; distance < team; distance *= 2) {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) sums[i] += __shfl_xor_sync(kWarp, sums[i], distance);
    }
    if (place.active && place.member < LANES && channel < p.channels) {
      Channels::store(p.output + place.row * p.channels + channel, sums);
    }
  }
}

KERNEL forward(const __grid_constant__ Problem p) {
  const Place place(p);
  sum_samples(p, place, [&](int point) { return locate(p, place, point); });
}

KERNEL forward_around(const __grid_constant__ Problem p) {
  const Place place(p);
  const Around around(p, place);
  sum_samples(p, place, [&](int point) { return around.locate(p, place, point); });
}

__device__ inline float sum_over_group(float x) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) x += __shfl_xor_sync(kWarp, x, distance);
  return x;
}

// Four channels at a time whatever WIDTH is, so that each instruction of a group covers one stretch of memory.
__device__ inline void scatter(const Problem& p, const Place& place, const Sample& sample) {
  constexpr int kStep = WIDTH == 1 ? 1 : 4;
#pragma unroll 1
  for (int channel = place.member % LANES * kStep; channel < p.channels; channel += LANES * kStep) {
    const auto upstream = Pack<Value, kStep>::load(p.upstream, place.row * p.channels + channel, place.active);
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      if (!sample.has(corner)) continue;
      add_scaled(p.sums + place.slot(p, sample.pixel(corner)) * p.channels + channel, upstream, sample.share(corner));
    }
  }
}

// How the value's gradient is collected. The second leaves the sums to `gather`.
enum class Route { kAtomic, kSorted };

// Notes which pixel each corner reads, and its share. `link_sorted` then joins the corners into lists.
__device__ inline void note_corners(const Problem& p, const Place& place, const Sample& sample, long long index) {
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    p.slots[4 * index + corner] = sample.has(corner) ? int(place.slot(p, sample.pixel(corner))) : -1;
    p.links[4 * index + corner] = {-1, sample.share(corner)};
  }
}

// The unused denoising queries of a batch get none. They all sample the same pixels, and would queue there to add zeros.
__device__ inline bool has_gradient(const Problem& p, const Place& place) {
  float magnitude = 0;
#pragma unroll 1
  for (int channel = place.member % LANES * WIDTH; channel < p.channels; channel += LANES * WIDTH) {
    const Channels upstream = Channels::load(p.upstream, place.row * p.channels + channel, place.active);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) magnitude += fabsf(upstream[i]);
  }
  return sum_over_group(magnitude) != 0;
}

template <Route route>
__device__ inline void backward(const Problem& p) {
  const Place place(p);
  const bool matters = has_gradient(p, place);
  for (int first_point = 0; first_point < p.points; first_point += LANES * p.slices) {
    const int point = first_point + place.member;
    Sample own = locate(p, place, point);
    if (!matters) own.inside = 0;
    float grad_weight = 0, along_x = 0, along_y = 0;
#pragma unroll 2
    for (int lane = 0; lane < LANES; ++lane) {
      const Sample sample = own.of(lane);
      float dots[4] = {};
#pragma unroll 1
      for (int channel = place.member % LANES * WIDTH; channel < p.channels; channel += LANES * WIDTH) {
        const Channels upstream = Channels::load(p.upstream, place.row * p.channels + channel, sample.inside);
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
          const Channels pixel = read(p, place, sample, corner, channel);
#pragma unroll
          for (int i = 0; i < WIDTH; ++i) dots[corner] += upstream[i] * pixel[i];
        }
      }
      if (route == Route::kAtomic) scatter(p, place, sample);
      const float left = 1 - sample.right, up = 1 - sample.down;
      const float top = left * dots[0] + sample.right * dots[1], bottom = left * dots[2] + sample.right * dots[3];
      const float level = sum_over_group(up * top + sample.down * bottom);
      const float slope_x = sum_over_group(up * (dots[1] - dots[0]) + sample.down * (dots[3] - dots[2]));
      const float slope_y = sum_over_group(bottom - top);
      if (lane == place.member % LANES) grad_weight = level, along_x = slope_x, along_y = slope_y;
    }
    if (!place.active || point >= p.points) continue;

    const long long index = place.row * p.points + point;
    const float2 slope = {own.weight * along_x * own.width, own.weight * along_y * level_of(p, point).height};
    reinterpret_cast<float2*>(p.grad_locations)[index] = p.discrete ? float2{} : slope;
    p.grad_weights[index] = grad_weight;
    if (route == Route::kSorted) note_corners(p, place, own, index);
  }
}

KERNEL backward_atomic(const __grid_constant__ Problem p) {
  backward<Route::kAtomic>(p);
}

KERNEL backward_sorted(const __grid_constant__ Problem p) {
  backward<Route::kSorted>(p);
}

// One thread for each corner. `slots` has been sorted, so the lists come out in a fixed order.
KERNEL link_sorted(const __grid_constant__ Problem p) {
  const long long i = (long long)blockIdx.x * kThreads + threadIdx.x;
  if (i >= 4LL * p.batch * p.queries * p.heads * p.points || p.slots[i] < 0) return;
  if (i > 0 && p.slots[i - 1] == p.slots[i]) {
    p.links[p.order[i - 1]].next = int(p.order[i]);
  } else {
    p.first_links[p.slots[i]] = int(p.order[i]);
  }
}

// One group for each pixel and head: sums its list in fp32, and writes its gradient once.
KERNEL gather(const __grid_constant__ Problem p) {
  const long long slot = (long long)blockIdx.x * (kThreads / LANES) + threadIdx.x / LANES;
  if (slot >= (long long)p.batch * p.pixels * p.heads) return;
  for (int channel = threadIdx.x % LANES * WIDTH; channel < p.channels; channel += LANES * WIDTH) {
    float sums[WIDTH] = {};
    for (int index = p.first_links[slot]; index >= 0;) {
      const Link link = p.links[index];
      const long long row = unsigned(index) / (4u * p.points);
      const Channels upstream = Channels::load(p.upstream, row * p.channels + channel, true);
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) sums[i] += link.share * upstream[i];
      index = link.next;
    }
    Channels::store(p.output + slot * p.channels + channel, sums);
  }
}
