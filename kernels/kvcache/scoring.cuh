// From products of queries and keys to the exponents of softmax weights.
#pragma once
#include "../common/instructions.cuh"

constexpr float NO_SCORE = -1e30f;  // finite, so that differences of it are not NaN

// A weight is 2^(score - reference), in float16. The reference is set HEADROOM below the largest score so far, which
// keeps small weights out of the subnormals, and moves only when a weight would pass 2^MAX_EXPONENT. That is rare, so
// most steps need neither a maximum across lanes nor a rescaling.
constexpr float HEADROOM = 7.0f, MAX_EXPONENT = 15.0f;

DEVICE float masked_score() { return __uint_as_float(0xff800000); }  // minus infinity

// A base-2 exponent is `factor * (capped ? cap(product) : product)`.
struct Scoring {
    float factor, inner;
    bool capped;

    // `softcap` is 0 for none.
    static DEVICE Scoring of(float scale, float softcap) {
        const bool capped = softcap != 0.0f;
        return {(capped ? softcap : scale) * LOG2_E, __fdividef(scale, softcap), capped};
    }

    // `tanhf` would bring a branch for each score. Near zero the quotient cancels, and the series is exact enough.
    DEVICE float cap(float product) const {
        constexpr float NEAR_ZERO = 0.1f;
        const float x = product * inner, square = x * x;
        const float series = x * fmaf(square, fmaf(square, 2.0f / 15, -1.0f / 3), 1.0f);
        const float quotient = 1.0f - __fdividef(2.0f, power_of_two(2 * LOG2_E * x) + 1.0f);
        return fabsf(x) < NEAR_ZERO ? series : quotient;
    }
};
