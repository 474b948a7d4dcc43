// A row of HIDDEN_SIZE values in the registers of a block of THREADS.
#pragma once
#include "math.cuh"

constexpr int QUADS = HIDDEN_SIZE / 4;
constexpr int OWN_QUADS = (QUADS + THREADS - 1) / THREADS;

template <typename Visit>
DEVICE void for_own_quads(Visit visit) {
#pragma unroll
    for (int i = 0; i < OWN_QUADS; ++i) {
        const int quad = i * THREADS + threadIdx.x;
        if (QUADS % THREADS == 0 || quad < QUADS) visit(i, quad);
    }
}

// `index` counts quads from the start of the array.
DEVICE float4 load_quad(const void* array, bool is_float16, u64 index) {
    if (!is_float16) return static_cast<const float4*>(array)[index];
    const auto [low, high] = static_cast<const uint2*>(array)[index];
    return {half_to_float(low), half_to_float(low >> 16), half_to_float(high), half_to_float(high >> 16)};
}

DEVICE void store_quad(void* array, bool is_float16, u64 index, float4 quad) {
    if (is_float16) static_cast<uint2*>(array)[index] = {pack_halves(quad.x, quad.y), pack_halves(quad.z, quad.w)};
    else static_cast<float4*>(array)[index] = quad;
}

template <typename Combine>
DEVICE float4 combined(float4 a, float4 b, Combine combine) {
    return {combine(a.x, b.x), combine(a.y, b.y), combine(a.z, b.z), combine(a.w, b.w)};
}

// A model's matrices have pushed its small weights out of the L2.
template <int COUNT>
DEVICE void prefetch_rows(const float* rows) {
#pragma unroll
    for (int row = 0; row < COUNT; ++row) {
        for_own_quads([&](int, int quad) { prefetch_to_l2(rows + row * HIDDEN_SIZE + 4 * quad); });
    }
}

// A thread's share of a row.
struct Row {
    float4 quads[OWN_QUADS];

    DEVICE Row() : quads{} {}

    DEVICE explicit Row(const float* values) {
        for_own_quads([&](int i, int quad) { quads[i] = load_quad(values, false, quad); });
    }

    DEVICE explicit Row(const u16* halves) {
        for_own_quads([&](int i, int quad) { quads[i] = load_quad(halves, true, quad); });
    }

    static DEVICE Row load(const void* rows, bool is_float16, u64 row) {
        if (is_float16) return Row(static_cast<const u16*>(rows) + row * HIDDEN_SIZE);
        return Row(static_cast<const float*>(rows) + row * HIDDEN_SIZE);
    }

    template <typename Combine>
    DEVICE void update(const Row& other, Combine combine) {
        for_own_quads([&](int i, int) { quads[i] = combined(quads[i], other.quads[i], combine); });
    }

    DEVICE void add(const Row& other, float factor) {
        update(other, [&](float value, float addend) { return fmaf(addend, factor, value); });
    }

    // Every thread of the block must call this and the next.
    DEVICE float dot(const Row& other) const {
        float sum = 0;
        for_own_quads([&](int i, int) {
            const float4 a = quads[i], b = other.quads[i];
            sum += a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
        });
        return block_sum<THREADS>(sum);
    }

    DEVICE float inverse_rms(float epsilon) const {
        return reciprocal_root(dot(*this) * (1.0f / HIDDEN_SIZE) + epsilon);
    }

    DEVICE void weigh(const Row& weight, float factor) {
        update(weight, [&](float value, float scale) { return value * factor * scale; });
    }

    DEVICE void normalize(const Row& weight, float epsilon) { weigh(weight, inverse_rms(epsilon)); }

    DEVICE void store(float* values) const {
        for_own_quads([&](int i, int quad) { store_quad(values, false, quad, quads[i]); });
    }

    DEVICE void store(u16* halves) const {
        for_own_quads([&](int i, int quad) { store_quad(halves, true, quad, quads[i]); });
    }

    DEVICE void store(void* rows, bool is_float16, u64 row) const {
        if (is_float16) store(static_cast<u16*>(rows) + row * HIDDEN_SIZE);
        else store(static_cast<float*>(rows) + row * HIDDEN_SIZE);
    }
};
