// From a packed tile in shared memory to the A operands of `mma`.
//
// As in the PTX manual, a lane is (g, t) = (lane / 4, lane % 4). A quad is four consecutive values of a row, and a
// group has eight. For each half of the tile, a lane gets two quads, side by side in the halves of four registers:
//
//   keys     quads 2t and 2t + 1 of token g      tokens are the rows of the product
//   values   quad g of tokens 2t and 2t + 1      tokens are summed over
#pragma once
#include "../quads.cuh"

constexpr int HALF_TILE = TILE / 2;

// A bit stream from the start of one quad on: to the end of its octet, or for 32 bits.
template <typename F>
DEVICE u32 load_quad(const u8* tile, int group, int token, int lane_token, u32 quad) {
    // What depends on the lane comes first, so that the rest folds into the loads.
    const u32 bit = quad * QUAD * F::BITS;
    const u32* own = reinterpret_cast<const u32*>(tile + F::piece_at(0, 0, lane_token)) + bit / 32;
    const u32* words = own + F::piece_at(group, 0, token) / 4;
    if constexpr (32 % (QUAD * F::BITS) == 0) return words[0] >> bit % 32;
    else return __funnelshift_r(words[0], words[1], bit);
}

template <typename F, bool VALUES>
DEVICE void load_group(const u8* tile, int group, QuadPair<F> (&halves)[2]) {
    if constexpr (F::MATRIX_ROWS) {
        // Sink tokens fill only one half. In place of the other comes the centre, eight times over, to be taken off.
        constexpr bool IS_SINK_TOKENS = F::TOKENS < TILE;
        const int token = IS_SINK_TOKENS ? min(lane_id() % TILE, CENTER_TOKEN) : lane_id() % TILE;
#pragma unroll
        for (int piece = 0; piece < F::PIECES; ++piece) {
            u32 &first = halves[0].words[piece], &second = halves[1].words[piece];
            load_matrices<VALUES>(tile + F::piece_at(group, piece, token), first, second);
            if constexpr (IS_SINK_TOKENS) first = finite_or_nan(subtract_halves(first, second));
        }
    } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const auto quad = [&](int which) {
                return VALUES ? load_quad<F>(tile, group, half * HALF_TILE + which, 2 * lane_t(), lane_g())
                              : load_quad<F>(tile, group, half * HALF_TILE, lane_g(), 2 * lane_t() + which);
            };
            const u32 first = quad(0);
            constexpr bool HAS_BOTH = !VALUES && OCTET * F::BITS <= 32;
            halves[half] = pair_quads<F>(first, HAS_BOTH ? first >> QUAD * F::BITS : quad(1));
        }
    }
}

// One group of a tile's keys. The scales are applied to the sums in float32, so that the keys are never rounded.
struct KeyGroup {
    Half2 operands[2][4];  // for values 0 and 1 of each quad, then 2 and 3
    float scales[2];       // of tokens g and g + 8
};

template <typename F>
DEVICE float load_key_scale(const u8* tile, int group, int half) {
    return F::SCALED ? half_to_float(at<u16>(tile, F::scale_at(group, half * HALF_TILE + lane_g()))) : 1.0f;
}

template <typename F>
DEVICE KeyGroup load_keys(const u8* tile, int group) {
    QuadPair<F> halves[2];
    load_group<F, false>(tile, group, halves);
    KeyGroup keys;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
        for (int j = 0; j < QUAD; ++j) keys.operands[j / 2][j % 2 * 2 + half] = halves[half].unpack(j);
        keys.scales[half] = load_key_scale<F>(tile, group, half);
    }
    return keys;
}

struct ValueGroup {
    Half2 operands[2][4];  // for values 0 and 1 of each quad, then 2 and 3
};

// One group of a tile's values, scaled. `keep` has ones for the lane's tokens that are in use. Others may hold NaN,
// which a weight of 0 would not silence.
template <typename F>
DEVICE ValueGroup load_values(const u8* tile, int group, const u32 (&keep)[2]) {
    QuadPair<F> halves[2];
    load_group<F, true>(tile, group, halves);
    ValueGroup values;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int token = half * HALF_TILE + 2 * lane_t();
        const Half2 scales = F::SCALED ? at<Half2>(tile, F::scale_at(group, token)) & keep[half] : 0;
#pragma unroll
        for (int j = 0; j < QUAD; ++j) {
            const Half2 pair = halves[half].unpack(j);
            values.operands[j / 2][half * 2 + j % 2] = F::SCALED ? multiply_halves(pair, scales) : pair & keep[half];
        }
    }
    return values;
}
