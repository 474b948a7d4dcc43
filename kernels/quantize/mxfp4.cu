// MXFP4: a power of two for each block, and a sign and one of eight magnitudes for each value.
#include "blocks.cuh"
#include "pack.cuh"

constexpr int MAGNITUDES = 8;  // the codes from here on are their negatives
constexpr int TOP_LEVEL_EXPONENT = 2, MANTISSA_BITS = 23;

// The levels are twice the e2m1 values, so the scale is 2^(exponent - 128): a subnormal for the two smallest.
DEVICE Real scale_of(int exponent) {
    return from_bits(exponent < 2 ? (exponent + 1) << (MANTISSA_BITS - 2) : (exponent - 1) << MANTISSA_BITS);
}

// gguf-py takes the floor of a float32 logarithm, which rounds up to an integer just under a power of two.
DEVICE int exponent_for(Real peak) {
    constexpr int BIAS = 127;
    const int below = magnitude_bits(peak) >> MANTISSA_BITS;
    const Real fraction = from_bits(bits_of(peak) % (1 << MANTISSA_BITS) | bits_of(0.5f)), above = below + 1 - BIAS;
    const bool rounds_up = !(fused(fraction - 1, LOG2_E, above) < above);
    return max(below + rounds_up - TOP_LEVEL_EXPONENT, 0);
}

struct Nearest {
    int code;
    Real distance;
};

// A tie goes to the lower code.
DEVICE Nearest nearest_level(Real x, Real scale) {
    Nearest best = {0, magnitude(x)};
#pragma unroll
    for (int code = 1; code < MAGNITUDES; ++code) {
        const Real distance = magnitude(scale * level(code) - magnitude(x));
        if (bits_of(distance) < bits_of(best.distance)) best = {code, distance};
    }
    if (best.code && is_negative(x)) best.code += MAGNITUDES;
    return best;
}

// A smaller scale clips the peak, and a larger one spares it.
DEVICE int best_exponent_near(int usual, const Share& share) {
    constexpr int BELOW = 2, ABOVE = 1, HIGHEST = 253;
    const Real unit = reciprocal(larger(scale_of(usual), 0x1p-126f));  // keeps the squares in range
    int best = usual;
    Real least_error = infinity();
#pragma unroll 1
    for (int step = ABOVE; step >= -BELOW; --step) {
        const int exponent = min(max(usual + step, 0), HIGHEST);
        Real error = 0;
        for_own_values([&](int i) {
            const Real distance = nearest_level(share.x[i], scale_of(exponent)).distance * unit;
            error = fused(share.weights[i] * distance, distance, error);
        });
        if (!(least_error < error)) best = exponent, least_error = error;
    }
    return best;
}

DEVICE bool encode(const Share& share, Block& block) {
    int exponent = exponent_for(peak_of_group(share.x));
    if constexpr (IS_SEARCHED) exponent = best_exponent_near(exponent, share);
    Draft& draft = own_draft();
    draft.scales[0] = exponent;
    for_own_values([&](int i) { draft.set_code(i, nearest_level(share.x[i], scale_of(exponent)).code); });
    finish(block, draft, scale_of(exponent));
    return true;
}
