// F16 and BF16: each value is rounded to the nearest.
#include "inputs.cuh"

DEVICE u16 float_to_bfloat16(Real value) {
    const u32 bits = bits_of(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE Real load_float(const void* array, FloatType type, u32 at) {
    if (type == FLOAT32) return static_cast<const float*>(array)[at];
    return widened(static_cast<const u16*>(array)[at], type);
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize(const Parameters params) {
    constexpr FloatType TYPE = IS_BFLOAT16 ? BFLOAT16 : FLOAT16;
    constexpr u16 NOT_A_NUMBER = 0xffff;
#pragma unroll
    for (int i = 0; i < LANE_VALUES; ++i) {
        const u32 at = (blockIdx.x * LANE_VALUES + i) * THREADS + threadIdx.x;
        if (at >= params.blocks) return;
        const Real value = load_float(params.x, params.x_type, at);
        u16 bits = IS_BFLOAT16 ? float_to_bfloat16(value) : float_to_half(value.value);
        if (!is_finite(value) || !is_finite(widened(bits, TYPE))) {
            report_fault(params, is_finite(value) ? TOO_LARGE : NOT_FINITE, params.first_value + at);
            bits = NOT_A_NUMBER;
        }
        reinterpret_cast<u16*>(params.out)[at] = bits;
    }
}
