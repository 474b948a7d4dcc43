// Between an octet of floats and its codes in a tile. The four lanes that hold a group work together.
#pragma once
#include "octets.cuh"

struct Quantized {
    u32 codes[OCTET];  // float16 values, at 16 bits
    u16 scale;
};

// Compares magnitudes. A NaN must win, to spoil its group visibly, and only comparing as integers sees to that. A
// rotation has already spread any NaN over the whole group, so rotated rows can do with the cheaper comparison.
template <bool ROTATED>
DEVICE bool is_larger(float a, float b) {
    return ROTATED ? fabsf(a) > fabsf(b) : __float_as_uint(a) << 1 > __float_as_uint(b) << 1;
}

// The group's first value of the largest magnitude.
template <bool ROTATED>
DEVICE float extreme_of_group(const Octet& x) {
    float extreme = x[0];
#pragma unroll
    for (int j = 1; j < OCTET; ++j) extreme = is_larger<ROTATED>(x[j], extreme) ? x[j] : extreme;
#pragma unroll
    for (int stride = 1; stride < GROUP_LANES; stride *= 2) {
        const float other = __shfl_xor_sync(ALL_LANES, extreme, stride);
        const bool other_is_first = lane_id() & stride;
        if (other_is_first ? !is_larger<ROTATED>(extreme, other) : is_larger<ROTATED>(other, extreme)) extreme = other;
    }
    return extreme;
}

// A scale as float16. At 8 bits, rounding it up would take the very largest float16 values past their range.
template <typename F>
DEVICE u16 stored_scale(float scale) {
    constexpr float LARGEST_THAT_FITS = 515.5f, OF_LARGEST_HALF = (LARGEST_HALF + 16.0f) / 127.0f;
    if (F::BITS == 8 && scale < OF_LARGEST_HALF) scale = fminf(scale, LARGEST_THAT_FITS);
    return finite_or_nan(float_to_half(scale));
}

// Rounds a scale away from zero, to a multiple of float16's least step whose lowest bit is `mark`. A subnormal scale
// has so few bits that the mark would spoil it, unless the codes are made for the scale as it is stored.
DEVICE float with_room_for_mark(float scale, u32 mark) {
    const float base = __uint_as_float(__float_as_uint(1.0f) - mark);  // float32's step is 2^-23 over 1, 2^-24 under
    return copysignf(__fadd_ru(fabsf(scale), base) - base, scale);
}

// ggml's rules: Q8_0's at 8 bits, Q4_0's below. Each step rounds as theirs does; an FMA would change a few codes.
template <typename F, bool ROTATED, bool CENTERED>
DEVICE Quantized quantize_as_ggml(const Octet& x, u32 mark) {
    Quantized result = {};
    if constexpr (!F::SCALED) {
#pragma unroll
        for (int j = 0; j < OCTET; ++j) result.codes[j] = finite_or_nan(float_to_half(x[j]));
    } else {
        const float extreme = extreme_of_group<ROTATED>(x);
        float scale = F::BITS == 8 ? __fdiv_rn(fabsf(extreme), 127.0f) : extreme * (-1.0f / F::ZERO_CODE);
        if constexpr (CENTERED) scale = with_room_for_mark(scale, mark);
        const float reciprocal = __frcp_rn(scale), inverse = scale == 0.0f ? 0.0f : reciprocal;
        result.scale = stored_scale<F>(scale);
#pragma unroll
        for (int j = 0; j < OCTET; ++j) {
            const float scaled = __fmul_rn(x[j], inverse);
            const u32 code = F::BITS == 8 ? __float2int_rz(__fadd_rz(scaled, copysignf(0.5f, scaled))) + F::ZERO_CODE
                                          : __float2uint_rz(__fadd_rn(scaled, F::ZERO_CODE + 0.5f));
            result.codes[j] = min(code, 2u * F::ZERO_CODE - 1);
        }
    }
    return result;
}

constexpr float ROUNDER = 0x1p23f;  // a sum with it has no fraction, and the whole part in its low bits

// ROUNDER plus the code of `unit`, which lies in [-1, 1], when that range is stretched to `reach` levels either way.
// Saturating clamps it at no cost.
template <typename F>
DEVICE float rounded_code(float unit, float reach) {
    constexpr float LAST_CODE = 2 * F::ZERO_CODE - 1;
    const float fraction = saturated_fma(unit, __fmul_rn(reach, 1.0f / LAST_CODE), F::ZERO_CODE / LAST_CODE);
    return fmaf(fraction, LAST_CODE, ROUNDER);
}

// Tries three reaches for the group's largest value, each with the scale of least squared error, and takes the best.
template <typename F, bool ROTATED>
DEVICE Quantized quantize_searched(const Octet& x) {
    constexpr int TRIALS = 3;
    constexpr float SHORTEST_REACH = F::ZERO_CODE - 0.3f, REACH_STEP = 0.5f;
    const float size = -extreme_of_group<ROTATED>(x), inverse = size == 0.0f ? 0.0f : __frcp_rn(size);
    Octet units;
#pragma unroll
    for (int j = 0; j < OCTET; ++j) units[j] = __fmul_rn(x[j], inverse);

    float best_reach = 0.0f, best_cross = 0.0f, best_squares = 1.0f;
#pragma unroll
    for (int trial = 0; trial < TRIALS; ++trial) {
        const float reach = SHORTEST_REACH + trial * REACH_STEP;
        float cross = 0.0f, squares = 0.0f;
#pragma unroll
        for (const float unit : units) {
            const float level = rounded_code<F>(unit, reach) - (ROUNDER + F::ZERO_CODE);
            cross = fmaf(level, unit, cross), squares = fmaf(level, level, squares);
        }
        cross = sum_across<GROUP_LANES>(cross), squares = sum_across<GROUP_LANES>(squares);
        // The error falls as cross^2 / squares rises.
        if (cross * cross * best_squares > best_cross * best_cross * squares) {
            best_reach = reach, best_cross = cross, best_squares = squares;
        }
    }
    Quantized result;
    result.scale = stored_scale<F>(size * __fdiv_rn(best_cross, best_squares));
#pragma unroll
    for (int j = 0; j < OCTET; ++j) {
        result.codes[j] = __float_as_uint(rounded_code<F>(units[j], best_reach)) % (2 * F::ZERO_CODE);
    }
    return result;
}

template <typename S, typename F>
DEVICE Quantized quantize(const Octet& x, u32 mark = 0) {
    if constexpr (S::SEARCHED && F::BITS == S::BITS) return quantize_searched<F, S::ROTATED>(x);
    else return quantize_as_ggml<F, S::ROTATED, S::CENTERED>(x, mark);
}

// Where an octet's code `j` lies, as a bit offset into its pieces laid end to end. Widths that ldmatrix loads give
// each 16-bit unit to four consecutive values, across the pieces; the others are a plain bit stream.
template <typename F>
DEVICE constexpr int code_offset(int j) {
    if (!F::MATRIX_ROWS) return j * F::BITS;
    const int offset_in_quad = j % 4 * F::BITS;
    return offset_in_quad / 16 * 32 + j / 4 * 16 + offset_in_quad % 16;
}

// Writes an octet's codes and its group's scale. `octet` counts along the row, and `token` along the tile.
template <typename F>
DEVICE void store_octet(u8* tile, int token, int octet, const Quantized& quantized) {
    const int group = octet / GROUP_LANES, quarter = octet % GROUP_LANES;
    if constexpr (F::MATRIX_ROWS) {
        u32 words[F::PIECES] = {};
#pragma unroll
        for (int j = 0; j < OCTET; ++j) {
            u32& word = words[code_offset<F>(j) / 32];
            word = shift_and_add(quantized.codes[j], code_offset<F>(j) % 32, word);
        }
#pragma unroll
        for (int piece = 0; piece < F::PIECES; ++piece) {
            at<u32>(tile, F::piece_at(group, piece, token) + quarter * sizeof(u32)) = words[piece];
        }
    } else {
        u64 stream = 0;
#pragma unroll
        for (int j = 0; j < OCTET; ++j) stream |= u64(quantized.codes[j]) << code_offset<F>(j);
#pragma unroll
        for (int i = 0; i < F::BITS; ++i) tile[F::piece_at(group, 0, token) + quarter * F::BITS + i] = stream >> 8 * i;
    }
    if (F::SCALED && quarter == 0) at<u16>(tile, F::scale_at(group, token)) = quantized.scale;
}

// The two halves of `load_octet`, for the widths that ldmatrix loads.
template <typename F>
DEVICE void load_pieces(const u8* tile, int token, int octet, u32 (&words)[F::PIECES]) {
    const int group = octet / GROUP_LANES, quarter = octet % GROUP_LANES;
#pragma unroll
    for (int piece = 0; piece < F::PIECES; ++piece) {
        words[piece] = at<u32>(tile, F::piece_at(group, piece, token) + quarter * sizeof(u32));
    }
}

template <typename F>
DEVICE u32 code_in(const u32 (&words)[F::PIECES], int j) {
    return words[code_offset<F>(j) / 32] >> code_offset<F>(j) % 32 & (1 << F::BITS) - 1;
}

template <typename F>
DEVICE Quantized load_octet(const u8* tile, int token, int octet) {
    const int group = octet / GROUP_LANES, quarter = octet % GROUP_LANES;
    constexpr u32 MASK = (1 << F::BITS) - 1;
    Quantized result = {};
    if constexpr (F::MATRIX_ROWS) {
        u32 words[F::PIECES];
        load_pieces<F>(tile, token, octet, words);
#pragma unroll
        for (int j = 0; j < OCTET; ++j) result.codes[j] = code_in<F>(words, j);
    } else {
        u64 stream = 0;
#pragma unroll
        for (int i = 0; i < F::BITS; ++i) {
            stream |= u64(tile[F::piece_at(group, 0, token) + quarter * F::BITS + i]) << 8 * i;
        }
#pragma unroll
        for (int j = 0; j < OCTET; ++j) result.codes[j] = stream >> code_offset<F>(j) & MASK;
    }
    if constexpr (F::SCALED) result.scale = at<u16>(tile, F::scale_at(group, token));
    return result;
}

template <typename F>
DEVICE void read_octet(const u8* tile, int token, int octet, Octet& x) {
    const Quantized quantized = load_octet<F>(tile, token, octet);
    constexpr u32 UNITS = 0x4b000000;  // 2^23, where a float's last bit is worth 1
    const float scale = half_to_float(quantized.scale), zero = __uint_as_float(UNITS | F::ZERO_CODE);
#pragma unroll
    for (int j = 0; j < OCTET; ++j) {
        const u32 code = quantized.codes[j];
        x[j] = F::SCALED ? __fmul_rn(scale, __uint_as_float(UNITS | code) - zero) : half_to_float(code);
    }
}
