// The caller's rows, eight consecutive values to a thread: loads, stores and the Hadamard rotation.
#pragma once
#include "layout.cuh"

constexpr int QUAD = 4;  // consecutive values, of which an octet has two
constexpr int GROUP_LANES = GROUP / OCTET;

using Octet = float[OCTET];

// How threads share a row of side S when each holds N octets. A rotation's lanes are neighbours, with
// neighbouring octets.
template <typename S, int N>
struct Spread {
    static constexpr int LANES = S::ROTATION / (N * OCTET);  // in a rotation, and so between a lane's octets
    static constexpr int ROW_LANES = S::OCTETS / N;
    int first;

    DEVICE explicit Spread(u32 lane_in_row) : first(lane_in_row / LANES * (N * LANES) + lane_in_row % LANES) {}
    DEVICE int octet(int i) const { return first + i * LANES; }
};

DEVICE float load_value(const void* array, FloatType type, int index) {
    if (type == FLOAT32) return static_cast<const float*>(array)[index];
    const u16 bits = static_cast<const u16*>(array)[index];
    return type == FLOAT16 ? half_to_float(bits) : bfloat16_to_float(bits);
}

template <typename S>
DEVICE bool is_padding(int dim) { return S::DIM != S::WIDTH && dim >= S::WIDTH; }

template <int N, typename Convert>
DEVICE void widen(const u32 (&pairs)[N][4], Octet (&octets)[N], Convert convert) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
#pragma unroll
        for (int j = 0; j < OCTET; ++j) octets[i][j] = convert(pairs[i][j / 2] >> (j % 2 * 16));
    }
}

// Loads a thread's octets of one head of a row. Octets past the side's width are zeros.
template <typename S, int N>
DEVICE void load_octets(const Rows& rows, u32 row, u32 head, Spread<S, N> spread, Octet (&octets)[N]) {
    const int dim = spread.first * OCTET, stride = spread.LANES * OCTET;
    const i64 first = row * rows.row_stride + head * rows.head_stride + dim;
    if (rows.type == FLOAT32) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const float* values = static_cast<const float*>(rows.data) + first + i * stride;
            const auto* from = reinterpret_cast<const float4*>(values);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const float4 four = is_padding<S>(dim + i * stride) ? float4{} : __ldg(from + half);
                float* to = octets[i] + 4 * half;
                to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
            }
        }
        return;
    }
    u32 pairs[N][4];
#pragma unroll
    for (int i = 0; i < N; ++i) {
        const auto* from = reinterpret_cast<const uint4*>(static_cast<const u16*>(rows.data) + first + i * stride);
        const uint4 four = is_padding<S>(dim + i * stride) ? uint4{} : __ldg(from);
        pairs[i][0] = four.x, pairs[i][1] = four.y, pairs[i][2] = four.z, pairs[i][3] = four.w;
    }
    if (rows.type == FLOAT16) widen(pairs, octets, [](u16 bits) { return half_to_float(bits); });
    else widen(pairs, octets, [](u16 bits) { return bfloat16_to_float(bits); });
}

// A C-contiguous array of shape (rows, heads, S::WIDTH), aligned to 16 bytes.
template <typename S>
struct Output {
    void* data;
    FloatType type;
    u32 heads;

    DEVICE void store(u32 row, u32 head, int dim, const Octet& x) const {
        if (is_padding<S>(dim)) return;
        const u64 first = index(row, head, dim);
        if (type == FLOAT32) {
            auto* to = reinterpret_cast<float4*>(static_cast<float*>(data) + first);
            to[0] = {x[0], x[1], x[2], x[3]};
            to[1] = {x[4], x[5], x[6], x[7]};
            return;
        }
        auto* to = reinterpret_cast<uint4*>(static_cast<u16*>(data) + first);
        if (type == FLOAT16) {
            *to = {pack_halves(x[0], x[1]), pack_halves(x[2], x[3]), pack_halves(x[4], x[5]), pack_halves(x[6], x[7])};
        } else {
            *to = {pack_bfloats(x[0], x[1]), pack_bfloats(x[2], x[3]), pack_bfloats(x[4], x[5]),
                   pack_bfloats(x[6], x[7])};
        }
    }

    // For bulk output, where neighbouring lanes hold neighbouring octets. In float32 each pair of lanes trades halves,
    // so that a store fills whole 32-byte sectors and not two halves. Every lane must call this.
    DEVICE void store_in_pairs(u32 row, u32 head, int dim, const Octet& x, bool wanted) const {
        if (type != FLOAT32) return wanted ? store(row, head, dim, x) : void();
        const bool is_odd = lane_id() % 2;
        float first[4], second[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const float traded = __shfl_xor_sync(ALL_LANES, is_odd ? x[j] : x[4 + j], 1);
            first[j] = is_odd ? traded : x[j];
            second[j] = is_odd ? x[4 + j] : traded;
        }
        if (!wanted) return;
        const int even_dim = dim - is_odd * OCTET;
        auto* to = reinterpret_cast<float4*>(static_cast<float*>(data) + index(row, head, dim)) - is_odd;
        if (!is_padding<S>(even_dim)) to[0] = {first[0], first[1], first[2], first[3]};
        if (!is_padding<S>(even_dim + OCTET)) to[2] = {second[0], second[1], second[2], second[3]};
    }

    DEVICE u64 index(u32 row, u32 head, int dim) const { return (u64(row) * heads + head) * S::WIDTH + dim; }
};

// The sum over LANES neighbouring lanes. Every one of them gets the same bits.
template <int LANES>
DEVICE float sum_across(float value) {
#pragma unroll
    for (int stride = 1; stride < LANES; stride *= 2) {
        value = __fadd_rn(value, __shfl_xor_sync(ALL_LANES, value, stride));
    }
    return value;
}

DEVICE void butterfly(float& low, float& high) {
    const float sum = low + high;
    high = low - high;
    low = sum;
}

__device__ constexpr float inverse_root(int power_of_two) {
    return power_of_two == 1 ? 1.0f : power_of_two == 2 ? 0.70710678f : 0.5f * inverse_root(power_of_two / 4);
}

// The orthonormal Hadamard transform of S::ROTATION values, which is its own inverse. The octets are spread as
// `Spread<S, N>` says, and every N gives the same bits.
template <typename S, int N>
DEVICE void rotate(Octet (&octets)[N]) {
    constexpr int LANES = Spread<S, N>::LANES;
    constexpr float NORM = inverse_root(S::ROTATION);
#pragma unroll
    for (Octet& x : octets) {
#pragma unroll
        for (int stride = 1; stride < OCTET; stride *= 2) {
#pragma unroll
            for (int j = 0; j < OCTET; ++j) {
                if (!(j & stride)) butterfly(x[j], x[j + stride]);
            }
        }
#pragma unroll
        for (int stride = 1; stride < LANES; stride *= 2) {
            const float sign = lane_id() & stride ? -1.0f : 1.0f;
#pragma unroll
            for (float& value : x) value = fmaf(sign, value, __shfl_xor_sync(ALL_LANES, value, stride));
        }
    }
#pragma unroll
    for (int j = 0; j < OCTET; ++j) {
#pragma unroll
        for (int stride = 1; stride < N; stride *= 2) {
#pragma unroll
            for (int i = 0; i < N; ++i) {
                if (!(i & stride)) butterfly(octets[i][j], octets[i + stride][j]);
            }
        }
#pragma unroll
        for (Octet& x : octets) x[j] = __fmul_rn(x[j], NORM);
    }
}
