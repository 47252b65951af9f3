// Exact linear assignment by shortest augmenting paths, with one block for each problem.
//
// Rows are the shorter side. Each thread owns some columns. Costs are made finite first, so every search ends within
// as many steps as there are rows. Compiled with COST, float or double.

constexpr int kMaxThreads = 256, kSharedSide = 1024;
constexpr int kDoublesPerSide = 5;  // what `State` takes, per row or column of the longer side
constexpr unsigned kWarp = 0xffffffffu;
constexpr int kTaken = 1 << 30;
constexpr double kFar = 1e300;

// Mirrors cuda/assignment.py.
struct Problems {
  const COST* cost;         // [N,T,Q]
  const long long* counts;  // [N]
  long long* assignment;    // [N,T]
  double* workspace;        // [N, kDoublesPerSide * max(Q,T)], or null if that side fits in shared memory
  int queries, targets;
};

struct State {
  double *row_price, *column_price, *distance;
  int *column_of_row, *row_of_column, *previous_row, *settled;

  __device__ State(double* memory, long long side)
      : row_price(memory), column_price(memory + side), distance(memory + 2 * side),
        column_of_row(reinterpret_cast<int*>(memory + 3 * side)), row_of_column(column_of_row + side),
        previous_row(column_of_row + 2 * side), settled(column_of_row + 3 * side) {}
};

struct Candidate {
  double distance;
  int key;  // the column, plus kTaken if it has a row: among equals, a free column ends the search

  __device__ void keep_least(Candidate other) {
    if (other.distance < distance || (other.distance == distance && other.key < key)) *this = other;
  }
};

// Calls alternate between two buffers, so one barrier each is enough.
__device__ inline Candidate least_in_block(Candidate best, int& turn) {
  __shared__ Candidate of_warp[2][kMaxThreads / 32];
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    best.keep_least({__shfl_xor_sync(kWarp, best.distance, distance), __shfl_xor_sync(kWarp, best.key, distance)});
  }
  turn ^= 1;
  if (threadIdx.x % 32 == 0) of_warp[turn][threadIdx.x / 32] = best;
  __syncthreads();
  for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) best.keep_least(of_warp[turn][warp]);
  return best;
}

// Finite costs are scaled exactly into (-1, 1). The rest become dearer than any choice among those.
struct Costs {
  const COST* data;
  long long row_stride, column_stride;
  double scale, penalty;

  __device__ double operator()(int row, int column) const {
    const double cost = __ldg(data + row * row_stride + column * column_stride);
    return isfinite(cost) ? cost * scale : penalty;
  }
};

__device__ inline double scale_for(const COST* data, long long size, int& turn) {
  double largest = 0;
  for (long long i = threadIdx.x; i < size; i += blockDim.x) {
    const double cost = __ldg(data + i);
    if (isfinite(cost)) largest = fmax(largest, fabs(cost));
  }
  int exponent;
  frexp(-least_in_block({-largest, 0}, turn).distance, &exponent);
  return ldexp(1.0, -max(exponent, -1000));
}

// Dijkstra's search from a new row to the nearest free column.
__device__ inline Candidate search(const Costs& costs, const State& s, int start, int columns, int& turn) {
  for (int column = threadIdx.x; column < columns; column += blockDim.x) s.distance[column] = kFar, s.settled[column] = 0;
  Candidate nearest = {0, 0};
  for (int step = 0, row = start; step <= start; ++step) {
    const double so_far = nearest.distance - s.row_price[row];
    Candidate best = {kFar, 2 * (kTaken - 1)};
    for (int column = threadIdx.x; column < columns; column += blockDim.x) {
      const double cost = costs(row, column);
      if (s.settled[column]) continue;
      const double distance = so_far + cost - s.column_price[column];
      if (distance < s.distance[column]) s.distance[column] = distance, s.previous_row[column] = row;
      best.keep_least({s.distance[column], s.row_of_column[column] < 0 ? column : column + kTaken});
    }
    nearest = least_in_block(best, turn);
    if (nearest.key < kTaken) break;
    const int column = nearest.key - kTaken;
    if (column % blockDim.x == threadIdx.x) s.settled[column] = 1;
    row = s.row_of_column[column];
  }
  return nearest;
}

__device__ inline void augment(const State& s, int start, int columns, Candidate end) {
  for (int column = threadIdx.x; column < columns; column += blockDim.x) {
    if (!s.settled[column]) continue;
    const double slack = end.distance - s.distance[column];
    s.column_price[column] -= slack;
    s.row_price[s.row_of_column[column]] += slack;
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    s.row_price[start] += end.distance;
    for (int step = 0, column = end.key; step <= start && column >= 0; ++step) {
      const int row = s.previous_row[column], released = s.column_of_row[row];
      s.row_of_column[column] = row;
      s.column_of_row[row] = column;
      column = released;
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kMaxThreads) solve(const __grid_constant__ Problems p) {
  __shared__ double shared[kDoublesPerSide * kSharedSide];
  const long long problem = blockIdx.x, side = max(p.queries, p.targets);
  const State s(p.workspace ? p.workspace + problem * kDoublesPerSide * side : shared, side);
  const int count = p.counts[problem] < 0 || p.counts[problem] > p.targets ? 0 : int(p.counts[problem]);
  const bool rows_are_targets = count <= p.queries;
  const int rows = min(count, p.queries), columns = max(count, p.queries);

  for (int i = threadIdx.x; i < columns; i += blockDim.x) {
    s.row_price[i] = s.column_price[i] = 0;
    s.column_of_row[i] = s.row_of_column[i] = -1;
  }
  int turn = 0;
  const COST* data = p.cost + problem * p.targets * p.queries;
  const double scale = scale_for(data, (long long)count * p.queries, turn);  // its barrier covers the loop above
  const Costs costs = {data, rows_are_targets ? p.queries : 1, rows_are_targets ? 1 : p.queries, scale, 2.0 * rows + 1};

  for (int row = 0; row < rows; ++row) augment(s, row, columns, search(costs, s, row, columns, turn));

  const int* query_of_target = rows_are_targets ? s.column_of_row : s.row_of_column;
  for (int target = threadIdx.x; target < p.targets; target += blockDim.x) {
    p.assignment[problem * p.targets + target] = target < count ? query_of_target[target] : -1;
  }
}
