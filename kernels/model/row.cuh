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

// A thread's share of a row.
struct Row {
    float4 quads[OWN_QUADS];

    DEVICE explicit Row(const float* values) {
        for_own_quads([&](int i, int quad) { quads[i] = reinterpret_cast<const float4*>(values)[quad]; });
    }

    DEVICE explicit Row(const u16* halves) {
        for_own_quads([&](int i, int quad) {
            const auto [low, high] = reinterpret_cast<const uint2*>(halves)[quad];
            quads[i] = {half_to_float(low), half_to_float(low >> 16), half_to_float(high), half_to_float(high >> 16)};
        });
    }

    template <typename Combine>
    DEVICE void update(const Row& other, Combine combine) {
        for_own_quads([&](int i, int) {
            const float4 a = quads[i], b = other.quads[i];
            quads[i] = {combine(a.x, b.x), combine(a.y, b.y), combine(a.z, b.z), combine(a.w, b.w)};
        });
    }

    DEVICE void normalize(const Row& weight, float epsilon) {
        float squares = 0;
        for_own_quads([&](int i, int) {
            const auto [x, y, z, w] = quads[i];
            squares += x * x + y * y + z * z + w * w;
        });
        const float factor = reciprocal_root(block_sum<THREADS>(squares) * (1.0f / HIDDEN_SIZE) + epsilon);
        update(weight, [&](float value, float scale) { return value * factor * scale; });
    }

    DEVICE void store(float* values) const {
        for_own_quads([&](int i, int quad) { reinterpret_cast<float4*>(values)[quad] = quads[i]; });
    }

    DEVICE void store(u16* halves) const {
        for_own_quads([&](int i, int quad) {
            const auto [x, y, z, w] = quads[i];
            reinterpret_cast<uint2*>(halves)[quad] = {pack_halves(x, y), pack_halves(z, w)};
        });
    }
};
