// The norm of a head of queries or keys, and RoPE, as a thread loads its octets.
//
// RoPE turns pairs of channels, and leaves the channels from TURNED on as they are:
//
//     INTERLEAVED    | x0 y0 | x1 y1 | ... | not turned
//     otherwise      | x0 x1 ... | y0 y1 ... | not turned
//
// The other half of a pair may be any thread's, so each thread loads that too.
#pragma once
#include "octets.cuh"

constexpr int PAIRS = TURNED / 2;
constexpr int RUN = PAIRS % QUAD ? 2 : QUAD;  // neighbouring channels that lie in one half, and take one load
constexpr float RADIANS_PER_UNIT = 6.283185307f / 4294967296.0f;

// Neighbouring 32-bit values from an array that the kernel does not write, so that their load may pass its stores.
template <typename T, int COUNT>
union Vector {
    T values[COUNT];
    u32 one;
    uint2 two;
    uint4 four;

    static DEVICE Vector at(const T* array, int index) {
        Vector vector;
        if constexpr (COUNT == 4) vector.four = __ldg(reinterpret_cast<const uint4*>(array + index));
        else if constexpr (COUNT == 2) vector.two = __ldg(reinterpret_cast<const uint2*>(array + index));
        else vector.one = __ldg(reinterpret_cast<const u32*>(array + index));
        return vector;
    }
};
using Run = Vector<float, RUN>;

// One head of one row, in float32.
struct ProjectedHead {
    const float* values;
    const float* norm_weights;

    DEVICE ProjectedHead(const Rows& rows, u32 row, u32 head, const float* norm_weights)
        : values(static_cast<const float*>(rows.data) + row * rows.row_stride + head * rows.head_stride),
          norm_weights(norm_weights) {}

    template <typename S = Keys>
    DEVICE Run plain(int channel) const { return is_padding<S>(channel) ? Run{} : Run::at(values, channel); }

    DEVICE Run weighted(int channel) const {
        Run run = plain(channel);
        if constexpr (HAS_NORMS) {
            const Run weights = is_padding<Keys>(channel) ? Run{} : Run::at(norm_weights, channel);
#pragma unroll
            for (int j = 0; j < RUN; ++j) run.values[j] *= weights.values[j];
        }
        return run;
    }

    // Of the first S::WIDTH channels. The lanes of each rotation go over all, since the others' are in other blocks.
    template <typename S, int N>
    DEVICE float inverse_rms(Spread<S, N> spread, float epsilon) const {
        constexpr int LANES = Spread<S, N>::LANES;
        float squares = 0.0f;
#pragma unroll
        for (int first = 0; first < S::OCTETS; first += LANES) {
#pragma unroll
            for (int offset = 0; offset < OCTET; offset += RUN) {
                const Run run = plain<S>((first + spread.first % LANES) * OCTET + offset);
#pragma unroll
                for (int j = 0; j < RUN; ++j) squares = fmaf(run.values[j], run.values[j], squares);
            }
        }
        return rsqrtf(sum_across<LANES>(squares) * (1.0f / S::WIDTH) + epsilon);
    }
};

// An angle counts 2^32 to the circle, so it wraps for free and is as exact at a late position as at an early one.
DEVICE float turn(float own, float other, bool is_first, u32 angle) {
    const float radians = int(angle) * RADIANS_PER_UNIT;
    return own * __cosf(radians) + (is_first ? -other : other) * __sinf(radians);
}

DEVICE Run turned(const ProjectedHead& head, int channel, u32 position, const Rope& rope) {
    constexpr int RUN_PAIRS = INTERLEAVED ? RUN / 2 : RUN;
    const bool is_turned = TURNED == Keys::DIM || channel < TURNED;
    const int safe = is_turned ? channel : 0, first_pair = INTERLEAVED ? safe / 2 : safe % PAIRS;
    const Run own = head.weighted(channel), others = INTERLEAVED ? own : head.weighted((safe + PAIRS) % TURNED);
    const auto frequencies = Vector<u32, RUN_PAIRS>::at(rope.frequencies, first_pair);
    Run result;
#pragma unroll
    for (int j = 0; j < RUN; ++j) {
        const bool is_first = INTERLEAVED ? j % 2 == 0 : channel < PAIRS;
        const u32 angle = frequencies.values[INTERLEAVED ? j / 2 : j] * position;
        const float value = turn(own.values[j], others.values[INTERLEAVED ? j ^ 1 : j], is_first, angle);
        result.values[j] = is_turned ? value * rope.magnitude : own.values[j];
    }
    return result;
}

template <int N>
DEVICE void multiply(Octet (&octets)[N], float factor) {
#pragma unroll
    for (int i = 0; i < N * OCTET; ++i) octets[i / OCTET][i % OCTET] *= factor;
}

DEVICE void load_turned_octet(const ProjectedHead& head, int channel, u32 position, const Rope& rope, Octet& octet) {
#pragma unroll
    for (int offset = 0; offset < OCTET; offset += RUN) {
        const Run run = turned(head, channel + offset, position, rope);
#pragma unroll
        for (int j = 0; j < RUN; ++j) octet[offset + j] = run.values[j];
    }
}

// Whole warps call it.
template <int N>
DEVICE void load_turned(const ProjectedHead& head, u32 position, const Rope& rope, Spread<Keys, N> spread,
                        Octet (&octets)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) load_turned_octet(head, spread.octet(i) * OCTET, position, rope, octets[i]);
    if constexpr (HAS_NORMS) multiply(octets, head.inverse_rms(spread, rope.epsilon));
}
