// The layouts of the types with a code book, but for `d`.
#pragma once
#include "fields.cuh"

// A block before it is packed, in shared memory.
struct UnpackedEntries {
    u16 numbers[BLOCK_VALUES / RUN_VALUES];
    u8 signs[BLOCK_VALUES / 8];
    u8 scales[GROUPS];

    // The eighth makes the count of minuses even.
    DEVICE u32 seven_signs(u32 octet) const { return signs[octet] & 0x7f; }

    // It serves 32 values: four times seven signs, then a 4-bit scale.
    DEVICE u32 sign_word(u32 group) const {
        u32 word = scales[group];
#pragma unroll
        for (int octet = 3; octet >= 0; --octet) word = word << 7 | seven_signs(4 * group + octet);
        return word;
    }
};

DEVICE void pack(IQ2_XXS& block, const UnpackedEntries& unpacked) {
    fill(block.qs, [&](u32 at) {
        const u32 group = at / 8, byte = at % 4;
        return at % 8 < 4 ? unpacked.numbers[4 * group + byte] : unpacked.sign_word(group) >> 8 * byte;
    });
}

DEVICE void pack(IQ2_XS& block, const UnpackedEntries& unpacked) {
    fill(block.qs, [&](u32 at) {
        return (unpacked.seven_signs(at / 2) << 9 | unpacked.numbers[at / 2]) >> at % 2 * 8;
    });
    put_planes<4, 1>(block.scales, unpacked.scales);
}

DEVICE void pack(IQ3_XXS& block, const UnpackedEntries& unpacked) {
    put_planes<8, 1>(block.qs, unpacked.numbers);
    fill(block.scales_and_signs, [&](u32 at) { return unpacked.sign_word(at / 4) >> at % 4 * 8; });
}

template <int HIGH_BITS, typename WithEightSigns>
DEVICE void pack_with_eight_signs(WithEightSigns& block, const UnpackedEntries& unpacked) {
    put_planes<8, 1>(block.qs, unpacked.numbers);
    put_planes<HIGH_BITS, 1>(block.qh, unpacked.numbers, 8);
    put_planes<8, 1>(block.signs, unpacked.signs);
    put_planes<4, 1>(block.scales, unpacked.scales);
}

DEVICE void pack(IQ2_S& block, const UnpackedEntries& unpacked) { pack_with_eight_signs<2>(block, unpacked); }

DEVICE void pack(IQ3_S& block, const UnpackedEntries& unpacked) { pack_with_eight_signs<1>(block, unpacked); }
