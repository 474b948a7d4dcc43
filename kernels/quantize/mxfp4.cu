// MXFP4: a power of two for each block, and a sign and one of eight magnitudes for each value.
#include "blocks.cuh"
#include "pack.cuh"
#include "scales.cuh"

constexpr int MAGNITUDES = 8;  // the codes from here on are their negatives
constexpr int TOP_LEVEL_EXPONENT = 2, MANTISSA_BITS = 23;

// The levels are twice the e2m1 values, so the scale is 2^(exponent - 128): a subnormal for the two smallest.
DEVICE Real scale_of(int exponent) {
    return from_bits(exponent < 2 ? (exponent + 1) << (MANTISSA_BITS - 2) : (exponent - 1) << MANTISSA_BITS);
}

// gguf-py takes the floor of a float32 logarithm, which rounds up to an integer just under a power of two. Below
// 2^-125 its exponent wraps around to a huge one, where this one stays at zero.
DEVICE int exponent_for(Real peak) {
    constexpr int BIAS = 127;
    const int below = magnitude_bits(peak) >> MANTISSA_BITS;
    const Real fraction = from_bits(bits_of(peak) % (1 << MANTISSA_BITS) | bits_of(0.5f)), above = below + 1 - BIAS;
    const bool rounds_up = !(fused(fraction - 1, LOG2_E, above) < above);
    return max(below + rounds_up - TOP_LEVEL_EXPONENT, 0);
}

// A tie goes to the lower code.
DEVICE int nearest_code(Real x, Real scale) {
    int best = 0;
    u32 least = magnitude_bits(x);
#pragma unroll
    for (int code = 1; code < MAGNITUDES; ++code) {
        const u32 distance = magnitude_bits(scale * level(code) - magnitude(x));
        if (distance < least) best = code, least = distance;
    }
    return best && is_negative(x) ? best + MAGNITUDES : best;
}

// The same level, quickly, for a value in units of the scale. Levels are integers of two significant bits.
DEVICE Real rounded_to_level(Real ratio) {
    const Real bias = larger(from_bits(bits_of(ratio) & INFINITE_BITS), 2) * (1 << (MANTISSA_BITS - 1));
    return smaller(ratio + bias - bias, level(MAGNITUDES - 1));
}

// A smaller scale clips the peak, and a larger one spares it.
DEVICE int best_exponent_near(int usual, const Fragment& fragment) {
    constexpr int BELOW = 2, ABOVE = 1, HIGHEST = 252;  // above that, the top level is infinite
    ArgMin<int> best = {usual};
#pragma unroll 1
    for (int step = -BELOW; step <= ABOVE; ++step) {
        const int exponent = min(max(usual + step, 0), HIGHEST);
        const Real half_inverse = 0.5f / scale_of(exponent);  // the whole one may overflow
        Real error = 0;
        for_own_values([&](int i) {
            const Real ratio = magnitude(fragment.x[i]) * half_inverse * 2, residual = ratio - rounded_to_level(ratio);
            error = fused(fragment.weights[i] * residual, residual, error);
        });
        const Real relative = scale_of(exponent) / scale_of(usual);
        best.offer(exponent, error * relative * relative);
    }
    return best.choice;
}

DEVICE bool encode(const Fragment& fragment, Block& block) {
    int exponent = exponent_for(peak_of_group(fragment.x));
    if constexpr (IS_SEARCHED) exponent = best_exponent_near(exponent, fragment);
    UnpackedBlock& unpacked = own_unpacked_block();
    unpacked.scales[0] = exponent;
    for_own_values([&](int i) { unpacked.set_code(i, nearest_code(fragment.x[i], scale_of(exponent))); });
    finish(block, unpacked, scale_of(exponent));
    return true;
}
