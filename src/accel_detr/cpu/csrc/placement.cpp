// Where deformable attention samples, and with which weights. reference/placement.py states the maths.
#include "parallel.h"
#include "problems.h"
#include "softmax.h"

using simd::kLanes;
using simd::Wide;

// The offsets are [rows, H*P*2], and the scores [rows, H*P]. A row is one query of one image.
struct Placement {
  int64_t rows, heads, points;
  int64_t reference_size;        // 2 for a point, and 4 for a box
  int64_t reference_pitch;       // the numbers from one row's references to the next's
  const int32_t* reference_of;   // [P]: where each point's reference starts among its row's
  const float* pixel_steps;      // [P,2]: one over the width and the height of each point's level
  const float* references;
  const float* spread;           // [P], or null
  Numbers offsets, scores;
  float *locations, *weights;    // [rows,H,P,2] and [rows,H,P]
  float scale;
};

constexpr int64_t kMostPoints = 64;  // mirrored in cpu/deformable.py

template <typename T>
static void place(const Placement& p, const T* all_offsets, const T* all_scores, int64_t row) {
  const int64_t points = p.points;
  alignas(64) float centres[2 * kMostPoints + kLanes], steps[2 * kMostPoints + kLanes];
  for (int64_t i = 0; i < points; ++i) {
    const float* reference = p.references + row * p.reference_pitch + p.reference_of[i];
    const float scale = p.spread ? p.scale * p.spread[i] : p.scale;
    for (int axis = 0; axis < 2; ++axis) {
      centres[2 * i + axis] = reference[axis];
      steps[2 * i + axis] = p.reference_size == 4 ? reference[2 + axis] * scale : p.pixel_steps[2 * i + axis];
    }
  }
  simd::store(centres + 2 * points, Wide{}), simd::store(steps + 2 * points, Wide{});

  for (int64_t head = 0; head < p.heads; ++head) {
    const T* offsets = all_offsets + row * p.offsets.pitch + head * points * 2;
    float* locations = p.locations + (row * p.heads + head) * points * 2;
    for (int64_t i = 0; i < 2 * points; i += kLanes) {
      const Wide offset = simd::load_first(offsets + i, 2 * points - i);
      simd::store_first(locations + i, simd::load(centres + i) + offset * simd::load(steps + i), 2 * points - i);
    }
    simd::softmax(all_scores + row * p.scores.pitch + head * points, points, p.weights + (row * p.heads + head) * points);
  }
}

// The offsets and the scores have one type.
extern "C" void place_samples(const Placement* problem, char*, const Threads* threads) {
  const Placement& p = *problem;
  p.offsets.typed([&](const auto* offsets) {
    const auto* scores = static_cast<decltype(offsets)>(p.scores.data);
    parallel_for_ranges(*threads, p.rows, 3 * p.heads * p.points, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) place(p, offsets, scores, row);
    });
  });
}
