// Reading the caller's floats, and reporting those that cannot be quantized.
#pragma once
#include "real.cuh"

// The host learns the first index at which each kind of fault occurs.
DEVICE void report_fault(const Parameters& params, Fault fault, u64 index) { atomicMin(params.faults + fault, index); }

DEVICE Real widened(u16 bits, FloatType type) {
    return type == FLOAT16 ? half_to_float(bits) : bfloat16_to_float(bits);
}

// `array` is aligned to 16 bytes, and `first` is a multiple of 8.
template <int COUNT>
DEVICE void load_floats(const void* array, FloatType type, u64 first, Real (&values)[COUNT]) {
    if (type == FLOAT32) {
        const float4* vectors = static_cast<const float4*>(array) + first / 4;
#pragma unroll
        for (int i = 0; i < COUNT; i += 4) {
            const auto [x, y, z, w] = vectors[i / 4];
            values[i] = x, values[i + 1] = y, values[i + 2] = z, values[i + 3] = w;
        }
        return;
    }
    const uint4* vectors = static_cast<const uint4*>(array) + first / 8;
#pragma unroll
    for (int i = 0; i < COUNT; i += 8) {
        const auto [x, y, z, w] = vectors[i / 8];
        const u32 pairs[] = {x, y, z, w};
#pragma unroll
        for (int j = 0; j < 8; ++j) values[i + j] = widened(pairs[j / 2] >> j % 2 * 16, type);
    }
}
