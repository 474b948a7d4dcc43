// Arithmetic that the model's kernels share. The approximate instructions are good to about 1e-6.
#pragma once
#include "../common/dependent.cuh"

constexpr float LN_2 = 0.693147181f;

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

DEVICE float exponential(float x) { return power_of_two(x * LOG2_E); }

DEVICE float logarithm(float x) { return __log2f(x) * LN_2; }

DEVICE float reciprocal(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

DEVICE float reciprocal_root(float x) { return rsqrtf(x); }

DEVICE float sigmoid(float x) { return reciprocal(1 + exponential(-x)); }

DEVICE float silu(float x) { return x * sigmoid(x); }

// (1 + tanh u) / 2 is the sigmoid of 2u.
DEVICE float gelu_tanh(float x) {
    constexpr float CUBIC = 0.044715f, ROOT_OF_TWO_OVER_PI = 0.797884561f;
    return x * sigmoid(2 * ROOT_OF_TWO_OVER_PI * x * (1 + CUBIC * x * x));
}

// Every lane gets the result, with the same bits.
template <typename T, typename Combine>
DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

DEVICE float warp_sum(float value) { return warp_reduce(value, [](float a, float b) { return a + b; }); }

// Every thread gets the result, with the same bits. `neutral` is what `combine` ignores.
template <int BLOCK_THREADS, typename T, typename Combine>
DEVICE T block_reduce(T value, T neutral, Combine combine) {
    __shared__ T of_warps[WARP];
    value = warp_reduce(value, combine);
    if (lane_id() == 0) of_warps[threadIdx.x / WARP] = value;
    __syncthreads();
    value = warp_reduce(lane_id() < BLOCK_THREADS / WARP ? of_warps[lane_id()] : neutral, combine);
    __syncthreads();  // the next call writes them again
    return value;
}

template <int BLOCK_THREADS>
DEVICE float block_sum(float value) {
    return block_reduce<BLOCK_THREADS>(value, 0.0f, [](float a, float b) { return a + b; });
}

// An integer that orders as the float does.
DEVICE u32 rank_of(float value) {
    const u32 bits = __float_as_uint(value);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float value_of_rank(u32 rank) { return __uint_as_float(rank >> 31 ? rank & 0x7fffffff : ~rank); }
