// The layouts of the types with a code for each value.
#pragma once
#include "fields.cuh"

// A block before it is packed, in shared memory. Each value is `d * scale * level(code) - dmin * minimum`.
struct UnpackedBlock {
    u8 codes[BLOCK_VALUES];
    u8 scales[GROUPS], minimums[GROUPS];
    Real d, dmin;

    DEVICE void set_code(int own_value, int code) { codes[lane_in_block() * LANE_VALUES + own_value] = code; }
};

DEVICE UnpackedBlock& own_unpacked_block() {
    __shared__ UnpackedBlock unpacked_blocks[RESIDENT_BLOCKS];
    return unpacked_blocks[own_block()];
}

DEVICE void pack(Q4_0& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_planes<4, 16>(block.qs, unpacked.codes);
}

DEVICE void pack(Q4_1& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_half(block.m, -unpacked.dmin);
    put_planes<4, 16>(block.qs, unpacked.codes);
}

DEVICE void pack(Q5_0& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_planes<1, 1>(block.qh, unpacked.codes, 4);
    put_planes<4, 16>(block.qs, unpacked.codes);
}

DEVICE void pack(Q5_1& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_half(block.m, -unpacked.dmin);
    put_planes<1, 1>(block.qh, unpacked.codes, 4);
    put_planes<4, 16>(block.qs, unpacked.codes);
}

DEVICE void pack(Q8_0& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_planes<8, 1>(block.qs, unpacked.codes);
}

// `d` is half of a power of two, whose exponent the first scale holds.
DEVICE void pack(MXFP4& block, const UnpackedBlock& unpacked) {
    put_planes<8, 1>(block.e, unpacked.scales);
    put_planes<4, 16>(block.qs, unpacked.codes);
}

// Each byte is a base-3 fraction, rounded up. Values run through the digits of 32 bytes, then of 16, then of the last
// 4, which have no fifth digit.
DEVICE void pack(TQ1_0& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    fill(block.qs, [&](u32 at) {
        const u32 first_byte = at < 32 ? 0 : at < 48 ? 32 : 48, span = at < 32 ? 32 : at < 48 ? 16 : 4;
        u32 number = 0;
#pragma unroll
        for (int digit = 0; digit < 5; ++digit) {
            const u32 value = first_byte * 5 + digit * span + at - first_byte;
            number = number * 3 + (value < BLOCK_VALUES ? unpacked.codes[value] : 0);
        }
        return (number * 256 + 242) / 243;
    });
}

DEVICE void pack(TQ2_0& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_planes<2, 32>(block.qs, unpacked.codes);
}

DEVICE void pack(Q2_K& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_half(block.dmin, unpacked.dmin);
    fill(block.scales, [&](u32 group) { return unpacked.minimums[group] << 4 | unpacked.scales[group]; });
    put_planes<2, 32>(block.qs, unpacked.codes);
}

DEVICE void pack(Q3_K& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_planes<4, 8>(block.scales_l, unpacked.scales);
    put_planes<2, 4>(block.scales_h, unpacked.scales, 4);
    put_planes<2, 32>(block.qs, unpacked.codes);
    put_planes<1, 32>(block.hmask, unpacked.codes, 2);
}

// `_six_bit_pair` in qdequant/formats/k_quants.py has the diagram.
DEVICE void put_six_bit_pairs(u8 (&field)[12], const UnpackedBlock& unpacked) {
    fill(field, [&](u32 at) {
        const u32 word = at / 4, i = at % 4;
        if (word == 2) return unpacked.minimums[i + 4] << 4 | unpacked.scales[i + 4] & 0xf;
        const u8* items = word == 0 ? unpacked.scales : unpacked.minimums;
        return items[i + 4] >> 4 << 6 | items[i];
    });
}

DEVICE void pack(Q4_K& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_half(block.dmin, unpacked.dmin);
    put_six_bit_pairs(block.scales, unpacked);
    put_planes<4, 32>(block.qs, unpacked.codes);
}

DEVICE void pack(Q5_K& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_half(block.dmin, unpacked.dmin);
    put_six_bit_pairs(block.scales, unpacked);
    put_planes<4, 32>(block.qs, unpacked.codes);
    put_planes<1, 32>(block.qh, unpacked.codes, 4);
}

// Its scales are in two's complement, where the others' count up from the lowest.
DEVICE void pack(Q6_K& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    fill(block.scales, [&](u32 group) { return unpacked.scales[group] ^ 0x80; });
    put_planes<4, 64>(block.ql, unpacked.codes);
    put_planes<2, 32>(block.qh, unpacked.codes, 4);
}

DEVICE void pack(IQ4_NL& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_planes<4, 16>(block.qs, unpacked.codes);
}

DEVICE void pack(IQ4_XS& block, const UnpackedBlock& unpacked) {
    put_half(block.d, unpacked.d);
    put_planes<4, 1>(block.scales_l, unpacked.scales);
    put_planes<2, 1>(block.scales_h, unpacked.scales, 4);
    put_planes<4, 16>(block.qs, unpacked.codes);
}

// Every lane has written its codes, and passes the same `d` and `dmin`.
DEVICE void finish(Block& block, UnpackedBlock& unpacked, Real d, Real dmin = 0) {
    if (lane_in_block() == 0) unpacked.d = d, unpacked.dmin = dmin;
    __syncwarp();
    pack(block, unpacked);
}
