// A table of sixteen rising integer levels: IQ4_NL and IQ4_XS.
#include "blocks.cuh"
#include "pack.cuh"
#include "proportional.cuh"

constexpr int CODES = 16;

DEVICE int nearest_code(Real ratio) {
    int code = 0;
#pragma unroll
    for (int above = 1; above < CODES; ++above) code += ratio > (level(above - 1) + level(above)) / 2;
    return code;
}

// A probe rounds each value to an integer, and looks up the level nearest to that. Bytes have the fewest bank
// conflicts.
struct TableLevels {
    static constexpr float LOWEST = level(0), OUTERMOST = LOWEST, OTHER_SIDE = level(CODES - 1);
    static constexpr int SPAN = OTHER_SIDE - LOWEST;

    const Fragment& fragment;
    const u8* nearest_above_lowest;

    DEVICE static const u8* make_table() {
        __shared__ u8 table[SPAN + 1];
        for (int at = threadIdx.x; at <= SPAN; at += THREADS) {
            int nearest = 0;
#pragma unroll
            for (int code = 1; code < CODES; ++code) {
                const int here = level(code) - LOWEST;
                if (2 * at > nearest + here) nearest = here;
            }
            table[at] = nearest;
        }
        __syncthreads();
        return table;
    }

    DEVICE Parabola probe(Real scale) const {
        const Rounding<SPAN> rounding(scale, scale * LOWEST);
        Parabola parabola;
        for_own_values([&](int i) {
            const Real biased = from_bits(bits_of(INTEGER_BIAS) + nearest_above_lowest[rounding.code(fragment.x[i])]);
            parabola.add(fragment.x[i], fragment.weights[i], biased - (INTEGER_BIAS - LOWEST));
        });
        return parabola;
    }
};

DEVICE bool encode(const Fragment& fragment, Block& block) {
    const Real peak = peak_of_group(fragment.x);
    const Scales scales = search(TableLevels{fragment, TableLevels::make_table()}, peak);
    const Real inverse = reciprocal(scales.of_group());
    UnpackedBlock& unpacked = own_unpacked_block();
    unpacked.scales[own_group()] = truncated(scales.multiplier.number);
    for_own_values([&](int i) { unpacked.set_code(i, nearest_code(fragment.x[i] * inverse)); });
    finish(block, unpacked, scales.d);
    return is_in_range<TableLevels>(peak);
}
