// The kurtosis of each column of a stack of matrices. A block has a warp's width of columns, and its warps take turns
// with the rows. The arithmetic is exact and its order fixed, since a file's bytes depend on it.
#include "../quantize/real.cuh"

struct Moments {
    Real squares, fourths;

    DEVICE Moments operator+(Moments other) const { return {squares + other.squares, fourths + other.fourths}; }
};

extern "C" __global__ void __launch_bounds__(WARPS * WARP) kurtosis(const Parameters p) {
    __shared__ Moments shares[WARPS][WARP];
    const u32 warp = threadIdx.x / WARP, place = blockIdx.x * WARP + lane_id();
    const float* column = p.values + u64(place / p.columns) * p.rows * p.columns + place % p.columns;
    Moments sum = {0, 0};
    for (u32 row = warp; row < p.rows; row += WARPS) {
        const Real value = column[u64(row) * p.columns], square = value * value;
        sum = sum + Moments{square, square * square};
    }
    shares[warp][lane_id()] = sum;
    __syncthreads();
    if (warp != 0) return;
    for (int other = 1; other < WARPS; ++other) sum = sum + shares[other][lane_id()];
    // Every kurtosis lies in this range. A column of zeros, or one whose sums overflow, gets an end of it.
    const Real rows = float(p.rows);
    p.out[place] = clamped(sum.fourths / sum.squares / sum.squares * rows, 1, rows).value;
}
