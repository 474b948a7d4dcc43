// The PTX instructions that C++ has no word for. Including cuda_fp16.h instead would double the compile time.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
using Half2 = u32;  // two float16 values, the first in the low bits

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr float LARGEST_HALF = 65504.0f;
constexpr float LOG2_E = 1.44269504f;

DEVICE int lane_id() { return threadIdx.x % WARP; }

// Tells the compiler that all lanes have this value, which it then keeps out of the lanes' registers.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// The PTX manual's names for a lane's row and its pair of columns in a tensor core's operands.
DEVICE int lane_g() { return lane_id() / 4; }
DEVICE int lane_t() { return lane_id() % 4; }

template <typename T>
DEVICE T& at(u8* bytes, int offset) { return *reinterpret_cast<T*>(bytes + offset); }

template <typename T>
DEVICE T at(const u8* bytes, int offset) { return *reinterpret_cast<const T*>(bytes + offset); }

DEVICE float bfloat16_to_float(u16 bits) { return __uint_as_float(u32(bits) << 16); }

DEVICE float half_to_float(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

DEVICE u16 float_to_half(float value) {
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}

DEVICE Half2 pack_halves(float low, float high) {
    Half2 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE u32 pack_bfloats(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE Half2 add_halves(Half2 a, Half2 b) {
    Half2 sum;
    asm("add.rn.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
    return sum;
}

DEVICE Half2 fma_halves(Half2 a, Half2 b, Half2 addend) {
    Half2 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(addend));
    return result;
}

DEVICE Half2 subtract_halves(Half2 a, Half2 b) {
    Half2 difference;
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
    return difference;
}

DEVICE Half2 multiply_halves(Half2 a, Half2 b) {
    Half2 product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

// Finite values stay as they are, and infinities become NaN. An infinite score would pass for a masked one.
DEVICE Half2 finite_or_nan(Half2 pair) { return fma_halves(pair, 0, pair); }

// The same for one value. It is not widened to a pair: ptxas 13.0 then leaves garbage in the upper half.
DEVICE u16 finite_or_nan(u16 half) {
    u16 result;
    asm("fma.rn.f16 %0, %1, %2, %1;" : "=h"(result) : "h"(half), "h"(u16(0)));
    return result;
}

// (word & mask) | bits. The compiler spends two instructions on it when both are constants.
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 bits) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
    return result;
}

// (bits << shift) + word, likewise in one instruction.
DEVICE u32 shift_and_add(u32 bits, int shift, u32 word) {
    u32 result;
    asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(bits), "r"(1u << shift), "r"(word));
    return result;
}

// a * b + c, clamped to [0, 1]. The compiler spends a second instruction on `__saturatef`.
DEVICE float saturated_fma(float a, float b, float c) {
    float result;
    asm("fma.rn.ftz.sat.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
    return result;
}

DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Hides how a pointer was computed. Otherwise the compiler redoes that for each constant offset from it.
DEVICE const u8* settled(const u8* pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}

// Counts from 0 to `last` and then wraps. Whoever draws a ticket sees the writes made before the earlier draws.
DEVICE u32 draw_ticket(u32* counter, u32 last) {
    u32 ticket;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(ticket) : "l"(counter), "r"(last) : "memory");
    return ticket;
}

// Waits for THREAD_COUNT threads at a named barrier. Barrier 0 is that of `__syncthreads`.
template <int THREAD_COUNT>
DEVICE void sync_at(u32 barrier) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREAD_COUNT) : "memory"); }

constexpr int COPY_BYTES = 16;

// An evict_first hint would save a little time, but ptxas turns it into an illegal instruction in some variants.
DEVICE void copy_async(u8* to_shared, const u8* from_global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to_shared)), "l"(from_global)
                 : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until only the last PENDING groups are in flight.
template <int PENDING = 0>
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Two 8 x 8 matrices of 16-bit units, from 16 rows of 16 bytes in shared memory. Lane i gives row i % 16.
template <bool TRANSPOSED>
DEVICE void load_matrices(const u8* row, u32& first, u32& second) {
    const u32 address = shared_address(row);
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                     : "=r"(first), "=r"(second) : "r"(address) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(first), "=r"(second) : "r"(address) : "memory");
    }
}

DEVICE Half2 transpose_matrix(Half2 fragment) {
    Half2 transposed;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(fragment));
    return transposed;
}

// sums (16 x 8) += a (16 x 16) times b (16 x 8), across the warp.
DEVICE void multiply_add(float (&sums)[4], const Half2 (&a)[4], Half2 b0, Half2 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
