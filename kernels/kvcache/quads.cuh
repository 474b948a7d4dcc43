// From codes to pairs of float16, for the tensor cores.
#pragma once
#include "octets.cuh"

// Two quads of codes, still packed: a word has the first quad's codes in its low half and the second's in its high.
template <typename F>
struct QuadPair {
    static constexpr int WORDS = (F::BITS + 3) / 4;
    static constexpr int CODES_PER_HALF = QUAD / WORDS;
    static constexpr u32 BOTH = 0x00010001;
    u32 words[WORDS];

    // Value `j` of both quads as float16, without its scale: small integers, and so exact.
    DEVICE Half2 unpack(int j) const {
        const u32 word = words[j / CODES_PER_HALF];
        if constexpr (!F::SCALED) {
            return word;
        } else if constexpr (F::BITS == 8) {
            constexpr u32 UNITS = 0x6400 * BOTH;  // 1024, whose last bit is worth 1
            constexpr u32 EVEN_BYTES = 0x5250, ODD_BYTES = 0x5351;
            const Half2 shifted = __byte_perm(word, UNITS, j % 2 ? ODD_BYTES : EVEN_BYTES);
            return subtract_halves(shifted, UNITS | F::ZERO_CODE * BOTH);
        } else {
            // The code stays where it is if that is inside the mantissa; the exponent makes its lowest bit worth 1.
            constexpr int MANTISSA = 10, BIAS = 15, REACH = MANTISSA / F::BITS * F::BITS;
            const int offset = j % CODES_PER_HALF * F::BITS, place = offset % REACH;
            const u32 exponent = (BIAS + MANTISSA - place) << MANTISSA;
            const u32 mask = ((1 << F::BITS) - 1) << place;
            const Half2 shifted = mask_and_set(word >> (offset - place), mask * BOTH, exponent * BOTH);
            return subtract_halves(shifted, (exponent | F::ZERO_CODE << place) * BOTH);
        }
    }
};

// Pairs up two quads of a bit stream, each in the low bits.
template <typename F>
DEVICE QuadPair<F> pair_quads(u32 first, u32 second) {
    constexpr u32 LOW_HALVES = 0x5410;
    QuadPair<F> pair;
#pragma unroll
    for (int word = 0; word < pair.WORDS; ++word) {
        const int shift = word * pair.CODES_PER_HALF * F::BITS;
        pair.words[word] = __byte_perm(first >> shift, second >> shift, LOW_HALVES);
    }
    return pair;
}
