// The layouts of the types with a code for each value.
#pragma once
#include "fields.cuh"

// A block before it is packed, in shared memory. Each value is `d * scale * level(code) - dmin * minimum`.
struct Draft {
    u8 codes[BLOCK_VALUES];
    u8 scales[GROUPS], minimums[GROUPS];
    Real d, dmin;

    DEVICE void set_code(int own_value, int code) { codes[lane_in_block() * LANE_VALUES + own_value] = code; }
};

DEVICE Draft& own_draft() {
    __shared__ Draft drafts[RESIDENT_BLOCKS];
    return drafts[own_block()];
}

DEVICE void pack(Q4_0& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_planes<4, 16>(block.qs, draft.codes);
}

DEVICE void pack(Q4_1& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_half(block.m, -draft.dmin);
    put_planes<4, 16>(block.qs, draft.codes);
}

DEVICE void pack(Q5_0& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_planes<1, 1>(block.qh, draft.codes, 4);
    put_planes<4, 16>(block.qs, draft.codes);
}

DEVICE void pack(Q5_1& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_half(block.m, -draft.dmin);
    put_planes<1, 1>(block.qh, draft.codes, 4);
    put_planes<4, 16>(block.qs, draft.codes);
}

DEVICE void pack(Q8_0& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_planes<8, 1>(block.qs, draft.codes);
}

// `d` is half of a power of two, whose exponent the first scale holds.
DEVICE void pack(MXFP4& block, const Draft& draft) {
    put_planes<8, 1>(block.e, draft.scales);
    put_planes<4, 16>(block.qs, draft.codes);
}

// Each byte is a base-3 fraction, rounded up. Values run through the digits of 32 bytes, then of 16, then of the last
// 4, which have no fifth digit.
DEVICE void pack(TQ1_0& block, const Draft& draft) {
    put_half(block.d, draft.d);
    fill(block.qs, [&](u32 at) {
        const u32 first_byte = at < 32 ? 0 : at < 48 ? 32 : 48, span = at < 32 ? 32 : at < 48 ? 16 : 4;
        u32 number = 0;
#pragma unroll
        for (int digit = 0; digit < 5; ++digit) {
            const u32 value = first_byte * 5 + digit * span + at - first_byte;
            number = number * 3 + (value < BLOCK_VALUES ? draft.codes[value] : 0);
        }
        return (number * 256 + 242) / 243;
    });
}

DEVICE void pack(TQ2_0& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_planes<2, 32>(block.qs, draft.codes);
}

DEVICE void pack(Q2_K& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_half(block.dmin, draft.dmin);
    fill(block.scales, [&](u32 group) { return draft.minimums[group] << 4 | draft.scales[group]; });
    put_planes<2, 32>(block.qs, draft.codes);
}

DEVICE void pack(Q3_K& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_planes<4, 8>(block.scales_l, draft.scales);
    put_planes<2, 4>(block.scales_h, draft.scales, 4);
    put_planes<2, 32>(block.qs, draft.codes);
    put_planes<1, 32>(block.hmask, draft.codes, 2);
}

// `_six_bit_pair` in qdequant/formats/k_quants.py has the diagram.
DEVICE void put_six_bit_pairs(u8 (&field)[12], const Draft& draft) {
    fill(field, [&](u32 at) {
        const u32 word = at / 4, i = at % 4;
        if (word == 2) return draft.minimums[i + 4] << 4 | draft.scales[i + 4] & 0xf;
        const u8* items = word == 0 ? draft.scales : draft.minimums;
        return items[i + 4] >> 4 << 6 | items[i];
    });
}

DEVICE void pack(Q4_K& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_half(block.dmin, draft.dmin);
    put_six_bit_pairs(block.scales, draft);
    put_planes<4, 32>(block.qs, draft.codes);
}

DEVICE void pack(Q5_K& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_half(block.dmin, draft.dmin);
    put_six_bit_pairs(block.scales, draft);
    put_planes<4, 32>(block.qs, draft.codes);
    put_planes<1, 32>(block.qh, draft.codes, 4);
}

// Its scales are in two's complement, where the others' count up from the lowest.
DEVICE void pack(Q6_K& block, const Draft& draft) {
    put_half(block.d, draft.d);
    fill(block.scales, [&](u32 group) { return draft.scales[group] ^ 0x80; });
    put_planes<4, 64>(block.ql, draft.codes);
    put_planes<2, 32>(block.qh, draft.codes, 4);
}

DEVICE void pack(IQ4_NL& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_planes<4, 16>(block.qs, draft.codes);
}

DEVICE void pack(IQ4_XS& block, const Draft& draft) {
    put_half(block.d, draft.d);
    put_planes<4, 1>(block.scales_l, draft.scales);
    put_planes<2, 1>(block.scales_h, draft.scales, 4);
    put_planes<4, 16>(block.qs, draft.codes);
}

// Every lane has written its codes, and passes the same `d` and `dmin`.
DEVICE void finish(Block& block, Draft& draft, Real d, Real dmin = 0) {
    if (lane_in_block() == 0) draft.d = d, draft.dmin = dmin;
    __syncwarp();
    pack(block, draft);
}
