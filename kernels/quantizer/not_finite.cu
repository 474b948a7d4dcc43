// Finds the first value that is NaN or Inf. The host sets `first` to the largest index beforehand.
#include "../quantize/real.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) find_not_finite(const Parameters p) {
    for (u64 i = blockIdx.x * THREADS + threadIdx.x; i < p.count; i += gridDim.x * THREADS) {
        if (!is_finite(p.values[i])) {
            atomicMin(p.first, i);
            return;
        }
    }
}
