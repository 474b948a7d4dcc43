// A code book of magnitudes, and signs: the IQ2 and IQ3 types. A lane has eight values, which share a byte of signs and
// are one or two runs of the book's width.
//
// Each probe finds the best entry of the whole book, by `cheapest_entry`, which qdequant/ops/quantize/trellis.py
// writes. That adds and compares keys: a cost in the high bits, and in the low ones the entry's levels as digits.
#include "blocks.cuh"
#include "pack_entries.cuh"
#include "proportional.cuh"

constexpr int RUNS = LANE_VALUES / RUN_VALUES;
constexpr u32 TOP_COST = (1u << (32 - DIGIT_BITS)) / RUN_VALUES - 1;  // a run's sum cannot overflow

// The values' signs, and the magnitudes that the entries should then match.
struct Signed {
    u32 signs = 0;
    Values targets;

    DEVICE explicit Signed(const Fragment& fragment) {
        for_own_values([&](int i) { signs |= u32(fragment.x[i] < 0) << i; });
        if constexpr (HAS_EVEN_SIGNS) signs ^= __popc(signs) % 2 << cheapest_to_flip(fragment);
        for_own_values([&](int i) { targets[i] = signs >> i & 1 ? -fragment.x[i] : fragment.x[i]; });
    }

    // A wrong sign costs four times weight * magnitude * decoded magnitude, and the last is mostly the lowest level.
    DEVICE static int cheapest_to_flip(const Fragment& fragment) {
        ArgMin<int> best = {};
        for_own_values([&](int i) { best.offer(i, fragment.weights[i] * magnitude(fragment.x[i])); });
        return best.choice;
    }
};

// Every book has the entry of lowest levels, so no cost above that one's matters. It is the unit of the keys.
DEVICE u32 nearest_entry(const Real* targets, const Real* weights, Real scale) {
    Real bound = 0;
#pragma unroll
    for (int i = 0; i < RUN_VALUES; ++i) {
        const Real residual = fused(scale, -level(0), targets[i]);
        bound = fused(weights[i] * residual, residual, bound);
    }
    const Real unit = reciprocal(bound);
    u32 keys[RUN_VALUES][LEVELS], place = 1;
#pragma unroll
    for (int i = 0; i < RUN_VALUES; ++i, place *= LEVELS) {
        const Real weight = weights[i] * unit;
#pragma unroll
        for (int digit = 0; digit < LEVELS; ++digit) {
            const Real residual = fused(scale, -level(digit), targets[i]);
            const Real cost = fused(fused_to_unit(weight * residual, residual, 0), TOP_COST, INTEGER_BIAS);
            keys[i][digit] = shift_and_add(bits_of(cost), DIGIT_BITS, digit * place);  // the bias is shifted out
        }
    }
    return ENTRY_OF_DIGITS[cheapest_entry(keys) % (1u << DIGIT_BITS)];
}

// Its scales include the division by `LEVEL_DIVISOR`.
struct BookLevels {
    static constexpr float OUTERMOST = level(LEVELS - 1) / LEVEL_DIVISOR, OTHER_SIDE = OUTERMOST;

    const Values &targets, &weights;

    DEVICE u32 entry(int run, Real scale) const {
        return nearest_entry(targets + run * RUN_VALUES, weights + run * RUN_VALUES, scale * (1.0f / LEVEL_DIVISOR));
    }

    DEVICE Parabola probe(Real scale) const {
        Parabola parabola;
#pragma unroll
        for (int run = 0; run < RUNS; ++run) {
            const u32* words = CODE_BOOK + entry(run, scale) * (RUN_VALUES / 4);
#pragma unroll
            for (int i = 0; i < RUN_VALUES; ++i) {
                const Real biased = from_bits(bits_of(INTEGER_BIAS) | words[i / 4] >> i % 4 * 8 & 0xff);
                const Real value = fused(biased, 1.0f / LEVEL_DIVISOR, -INTEGER_BIAS / LEVEL_DIVISOR);
                parabola.add(targets[run * RUN_VALUES + i], weights[run * RUN_VALUES + i], value);
            }
        }
        return parabola.summed<GROUP_LANES>();
    }
};

DEVICE bool encode(const Fragment& fragment, Block& block) {
    __shared__ UnpackedEntries unpacked_blocks[RESIDENT_BLOCKS];
    const Signed values(fragment);
    const BookLevels levels = {values.targets, fragment.weights};
    const Real peak = magnitude(peak_of_group(fragment.x));
    const Scales scales = search(levels, peak);

    UnpackedEntries& unpacked = unpacked_blocks[own_block()];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
        unpacked.numbers[lane_in_block() * RUNS + run] = levels.entry(run, scales.of_group());
    }
    unpacked.signs[lane_in_block()] = values.signs;
    if (lane_in_block() % GROUP_LANES == 0) unpacked.scales[own_group()] = truncated(scales.multiplier.number);
    __syncwarp();
    put_half(block.d, scales.d);
    pack(block, unpacked);
    return is_in_range<BookLevels>(peak);
}
