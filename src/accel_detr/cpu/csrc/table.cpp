// The table of dense kernels. A row is a number format on an instruction set; the drivers are the same for all.
#include "attention.h"
#include "convolution.h"
#include "fp32.h"

// Mirrors cpu/table.py. Workspaces are in bytes.
struct KernelRow {
  const char* format;
  const char* instructions;
  int64_t tile_rows, tile_columns;
  void (*pack)(const float* matrix, int64_t columns, int64_t depth, float* panels, const Threads*);
  void (*convolve)(const Convolution*, const Threads*);
  int64_t (*linear_workspace)(const Convolution*, const Threads*);
  void (*linear)(const Convolution*, float* workspace, const Threads*);
  int64_t (*attention_workspace)(const Attention*, const Threads*);
  void (*attention)(const Attention*, float* workspace, const Threads*);
};

template <typename Row>
constexpr KernelRow row(const char* format, const char* instructions) {
  using namespace convolution;
  return {format,        instructions,          Row::kRows,  Row::kColumns,             pack<Row>,
          convolve<Row>, linear_workspace<Row>, linear<Row>, attention::workspace<Row>, attention::run<Row>};
}

constexpr const char* kVectorSet = simd::kLanes == 16 ? "AVX-512" : simd::kLanes == 8 ? "AVX2" : "128-bit vectors";

// The best row of each format comes first, and an empty one last.
extern "C" const KernelRow kernel_table[] = {row<UsualFloat32>("fp32", kVectorSet), {}};
