// The rows of a latent layer, in which RoPE turns the last channels and only the keys have a norm:
//
//              0                            V_WIDTH              K_WIDTH
//     key      | normalized, and the value  | turned             |
//     query    | as it is given             | turned             |
#pragma once
#include "rope.cuh"

// `tail` begins with the channels that turn.
template <int N>
DEVICE void load_latent(const Rows& rows, u32 row, u32 head, const ProjectedHead& tail, u32 position, const Rope& rope,
                        Spread<Keys, N> spread, Octet (&octets)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
        const int channel = spread.octet(i) * OCTET;
        Octet own[1] = {};
        if (channel < V_WIDTH) load_octets(rows, row, head, Spread<Keys, 1>(spread.octet(i)), own);
        else if (!is_padding<Keys>(channel)) load_turned_octet(tail, channel - V_WIDTH, position, rope, own[0]);
#pragma unroll
        for (int j = 0; j < OCTET; ++j) octets[i][j] = own[0][j];
    }
}

// Whole warps call it.
template <int N>
DEVICE void load_latent_key(const RopeParameters& given, u32 row, u32 position, Spread<Keys, N> spread,
                            Octet (&octets)[N]) {
    ProjectedHead key(given.k, row, 0, nullptr), tail = key;
    tail.values += V_WIDTH;
    load_latent(given.k, row, 0, tail, position, given.rope, spread, octets);
    const float factor = key.inverse_rms(Spread<Values, N>(lane_id()), given.rope.epsilon);
#pragma unroll
    for (int i = 0; i < N; ++i) {
        const int channel = spread.octet(i) * OCTET;
        if (channel >= V_WIDTH) continue;
#pragma unroll
        for (int j = 0; j < OCTET; ++j) octets[i][j] *= factor * __ldg(given.k_norm + channel + j);
    }
}
