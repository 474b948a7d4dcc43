// Adds the squares of a product's input rows to a sum for each column of each matrix, and counts the rows.
//
// A block takes 32 columns of one matrix, with a column to each lane. Its warps take runs of 32 rows in turn, and lane i
// first finds whether the run's row i meets that matrix.
#include "math.cuh"

DEVICE float value_at(const SquareParameters& given, u32 row, u32 column) {
    const u64 index = u64(row / given.x_repeat) * given.x_stride + column;
    if constexpr (IS_FLOAT16) return half_to_float(static_cast<const u16*>(given.x)[index]);
    return static_cast<const float*>(given.x)[index];
}

extern "C" __global__ void __launch_bounds__(WARPS * WARP) add_squares(const SquareParameters given) {
    __shared__ float warp_sums[WARPS][WARP];
    take_turn();
    const u32 matrix = blockIdx.y, warp = threadIdx.x / WARP, column = blockIdx.x * WARP + lane_id();
    float sum = 0;
    u32 count = 0;
    for (u32 first = warp * WARP; first < given.rows; first += WARPS * WARP) {
        const u32 row = first + lane_id();
        const bool meets = row < given.rows && (!given.ids || given.ids[row % given.id_count] == matrix);
        const u32 meeting = __ballot_sync(ALL_LANES, meets);
        count += __popc(meeting);
        if (!meeting || column >= given.columns) continue;
        float values[WARP];
#pragma unroll
        for (int i = 0; i < WARP; ++i) values[i] = meeting >> i & 1 ? value_at(given, first + i, column) : 0;
#pragma unroll
        for (int i = 0; i < WARP; ++i) sum += values[i] * values[i];
    }
    if (blockIdx.x == 0 && lane_id() == 0) atomicAdd(given.counts + matrix, count);
    warp_sums[warp][lane_id()] = sum;
    __syncthreads();
    if (warp != 0 || column >= given.columns) return;
    for (int other = 1; other < WARPS; ++other) sum += warp_sums[other][lane_id()];
    given.sums[u64(matrix) * given.columns + column] += sum;
}
