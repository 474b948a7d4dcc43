// Float32 arithmetic that gives the same bits everywhere. With plain `float`, NVRTC and ptxas fuse products into sums
// as they please, and flush subnormals.
#pragma once
#include "../common/instructions.cuh"

struct Real {
    float value;

    Real() = default;
    DEVICE constexpr Real(float value) : value(value) {}
};

#define REAL_UNARY(name, instruction)                                     \
    DEVICE Real name(Real a) {                                            \
        Real result;                                                      \
        asm(instruction " %0, %1;" : "=f"(result.value) : "f"(a.value));  \
        return result;                                                    \
    }

#define REAL_BINARY(name, instruction)                                                      \
    DEVICE Real name(Real a, Real b) {                                                      \
        Real result;                                                                        \
        asm(instruction " %0, %1, %2;" : "=f"(result.value) : "f"(a.value), "f"(b.value));  \
        return result;                                                                      \
    }

#define REAL_TERNARY(name, instruction)                                                                       \
    DEVICE Real name(Real a, Real b, Real c) {                                                                \
        Real result;                                                                                          \
        asm(instruction " %0, %1, %2, %3;" : "=f"(result.value) : "f"(a.value), "f"(b.value), "f"(c.value));  \
        return result;                                                                                        \
    }

REAL_UNARY(operator-, "neg.f32")
REAL_UNARY(magnitude, "abs.f32")
REAL_UNARY(reciprocal, "rcp.rn.f32")
REAL_UNARY(nearest_integer, "cvt.rni.f32.f32")
REAL_BINARY(operator+, "add.rn.f32")
REAL_BINARY(operator-, "sub.rn.f32")
REAL_BINARY(operator*, "mul.rn.f32")
REAL_BINARY(operator/, "div.rn.f32")
REAL_BINARY(smaller, "min.f32")  // of a number and NaN, these two give the number
REAL_BINARY(larger, "max.f32")
REAL_TERNARY(fused, "fma.rn.f32")
REAL_TERNARY(fused_to_unit, "fma.rn.sat.f32")  // clamped to [0, 1], with NaN as 0

// Comparisons take subnormals for zero, and do so everywhere. Where that matters, compare `bits_of`.
DEVICE bool operator<(Real a, Real b) { return a.value < b.value; }
DEVICE bool operator>(Real a, Real b) { return a.value > b.value; }

DEVICE u32 bits_of(Real a) { return __float_as_uint(a.value); }

DEVICE Real from_bits(u32 bits) { return __uint_as_float(bits); }

constexpr u32 SIGN_BIT = 0x80000000, INFINITE_BITS = 0x7f800000;

DEVICE Real infinity() { return from_bits(INFINITE_BITS); }

DEVICE u32 magnitude_bits(Real a) { return bits_of(a) & ~SIGN_BIT; }

DEVICE bool is_finite(Real a) { return magnitude_bits(a) < INFINITE_BITS; }

DEVICE bool is_negative(Real a) { return bits_of(a) & SIGN_BIT; }

DEVICE Real clamped(Real a, Real low, Real high) { return smaller(larger(a, low), high); }

DEVICE int truncated(Real a) { return __float2int_rz(a.value); }

DEVICE Real rounded_to_half(Real a) { return half_to_float(float_to_half(a.value)); }

DEVICE bool fits_half(Real a) { return is_finite(rounded_to_half(a)); }

// Of the two, the one that is further from zero; or else the first.
DEVICE Real larger_magnitude(Real a, Real b) { return magnitude_bits(b) > magnitude_bits(a) ? b : a; }
