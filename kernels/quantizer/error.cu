// Each warp gives two sums over its share of the values: of the squared errors, and of the squared originals.
#include "../common/instructions.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) sum_squares(const Parameters p) {
    const u32 thread = blockIdx.x * THREADS + threadIdx.x;
    float errors = 0, originals = 0;
    for (u64 i = thread; i < p.count; i += gridDim.x * THREADS) {
        const float original = p.originals[i], error = p.results[i] - original;
        const float weight = p.weights ? p.weights[i / p.matrix_values * p.columns + i % p.columns] : 1;
        errors += weight * error * error;
        originals += weight * original * original;
    }
    for (int distance = WARP / 2; distance; distance /= 2) {
        errors += __shfl_xor_sync(ALL_LANES, errors, distance);
        originals += __shfl_xor_sync(ALL_LANES, originals, distance);
    }
    if (lane_id() != 0) return;
    p.sums[thread / WARP * 2] = errors;
    p.sums[thread / WARP * 2 + 1] = originals;
}
