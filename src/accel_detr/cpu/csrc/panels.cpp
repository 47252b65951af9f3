// Packs matrices into the panels that tile.h reads.
#include "parallel.h"
#include "tile.h"

namespace {

using Four = simd::Floats<4>;

// Compilers make shuffles of this.
inline void transpose_4x4(const float* source, int64_t stride, float* target) {
  const Four a = simd::load<4>(source), b = simd::load<4>(source + stride);
  const Four c = simd::load<4>(source + 2 * stride), d = simd::load<4>(source + 3 * stride);
  const Four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
  const Four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
  simd::store<4>(target, Four{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
  simd::store<4>(target + kColumns, Four{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
  simd::store<4>(target + 2 * kColumns, Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
  simd::store<4>(target + 3 * kColumns, Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
}

}  // namespace

void pack_panel(const float* source, int64_t stride, int64_t columns, int64_t depth, float* panel) {
  int64_t k = 0;
  for (; columns >= kColumns && k + kLine <= depth; k += kLine) {
    for (int i = 0; i < kColumns; ++i) Ahead(source, (kColumns + i) * stride + k).fetch();
    for (int i = 0; i < kColumns; i += 4) {
      UNROLLED for (int j = 0; j < kLine; j += 4) {
        transpose_4x4(source + i * stride + k + j, stride, panel + (k + j) * kColumns + i);
      }
    }
  }
  for (; k < depth; ++k) {
    for (int i = 0; i < kColumns; ++i) panel[k * kColumns + i] = i < columns ? source[i * stride + k] : 0.0f;
  }
}

extern "C" int panel_columns() { return kColumns; }

extern "C" void pack_panels(const float* matrix, int64_t columns, int64_t depth, float* panels,
                            const Threads* threads) {
  const int64_t count = divide_up(columns, kColumns), tasks = std::min(count, 2 * threads->count);
  parallel_for(*threads, tasks, [&](int64_t task) {
    for (int64_t panel = task * count / tasks; panel < (task + 1) * count / tasks; ++panel) {
      const int64_t first = panel * kColumns;
      pack_panel(matrix + first * depth, depth, columns - first, depth, panels + first * depth);
    }
  });
}
