// What is done to each value alone, and `linear` cannot do on its way out. The result may replace the values.
#include "math.cuh"

// gpt-oss's.
constexpr float CLAMP = 7.0f;
constexpr float CLAMPED_SLOPE = 1.702f;

DEVICE float load(const Strided& array, u32 head, u32 column) {
    const u64 at = u64(blockIdx.x) * array.row_stride + head * array.head_stride + column * array.column_stride;
    if (array.is_float16) return half_to_float(static_cast<const u16*>(array.data)[at]);
    return static_cast<const float*>(array.data)[at];
}

template <typename Function>
DEVICE void apply(const PointwiseParameters& given, Function function) {
    take_turn();
    const u32 first = blockIdx.y * THREADS * THREAD_VALUES + threadIdx.x;
    float results[THREAD_VALUES];
#pragma unroll
    for (int i = 0; i < THREAD_VALUES; ++i) {
        const u32 at = first + i * THREADS, head = at / given.head_width, column = at % given.head_width;
        if (at < given.width) results[i] = function(load(given.values, head, column), load(given.gates, head, column));
    }
#pragma unroll
    for (int i = 0; i < THREAD_VALUES; ++i) {
        if (first + i * THREADS >= given.width) return;
        const u64 at = u64(blockIdx.x) * given.width + first + i * THREADS;
        if (given.values.is_float16) static_cast<u16*>(given.out)[at] = float_to_half(results[i]);
        else static_cast<float*>(given.out)[at] = results[i];
    }
}

// Unlike `fminf`, it keeps a NaN.
DEVICE float at_most(float value, float limit) { return value > limit ? limit : value; }

extern "C" __global__ void __launch_bounds__(THREADS) sigmoid_gate(const PointwiseParameters given) {
    apply(given, [](float value, float gate) { return value * sigmoid(gate); });
}

extern "C" __global__ void __launch_bounds__(THREADS) silu_gate(const PointwiseParameters given) {
    apply(given, [](float value, float gate) { return value * silu(gate); });
}

extern "C" __global__ void __launch_bounds__(THREADS) gelu_tanh_gate(const PointwiseParameters given) {
    apply(given, [](float value, float gate) { return value * gelu_tanh(gate); });
}

extern "C" __global__ void __launch_bounds__(THREADS) clamped_gate(const PointwiseParameters given) {
    apply(given, [](float value, float gate) {
        const float clamped = -at_most(-at_most(value, CLAMP), CLAMP), capped = at_most(gate, CLAMP);
        return (clamped + 1) * capped * sigmoid(CLAMPED_SLOPE * capped);
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) scale(const PointwiseParameters given) {
    apply(given, [&](float value, float) { return value * given.constant; });
}

extern "C" __global__ void __launch_bounds__(THREADS) scaled_silu(const PointwiseParameters given) {
    apply(given, [&](float value, float) { return silu(value * given.constant); });
}

// tanh x is 2 sigmoid(2x) - 1.
extern "C" __global__ void __launch_bounds__(THREADS) soft_cap(const PointwiseParameters given) {
    const float cap = given.constant, slope = 2 * reciprocal(cap);
    apply(given, [&](float value, float) { return cap * (2 * sigmoid(value * slope) - 1); });
}

// Copies float32 rows of `head_width` values into rows of `width`, which end in zeros.
extern "C" __global__ void __launch_bounds__(THREADS) pad_rows(const PointwiseParameters given) {
    take_turn();
    float* row = static_cast<float*>(given.out) + u64(blockIdx.x) * given.width;
    for (u32 at = blockIdx.y * THREADS + threadIdx.x; at < given.width; at += gridDim.y * THREADS) {
        row[at] = at < given.head_width ? load(given.values, 0, at) : 0;
    }
}
