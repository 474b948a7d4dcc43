// Instructions that came with Hopper. `wgmma` and `setmaxnreg` need the target sm_90a.
#pragma once
#include "instructions.cuh"

constexpr int WARPGROUP = 4 * WARP;

template <int COUNT>
DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// An `mbarrier` in shared memory. Its phases alternate in parity, from 0.
class Barrier {
public:
    DEVICE void expect(u32 arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    }

    // Arrives once for the whole warp.
    DEVICE void arrive_as_warp() {
        __syncwarp();
        if (lane_id() != 0) return;
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    DEVICE void wait(u32 parity) {
        asm volatile(
            "{\n.reg .pred has_ended;\nagain:\n"
            "mbarrier.try_wait.parity.shared::cta.b64 has_ended, [%0], %1;\n"
            "@!has_ended bra again;\n}" ::"r"(shared_address(this)), "r"(parity) : "memory");
    }

private:
    u64 state;
};

// Lets `wgmma` see what this thread has written to shared memory.
DEVICE void fence_for_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An operand with no swizzle is made of 8 x 8 matrices of 128 bytes. These are the bytes from one to the next along the
// summed dimension, and along the other. Adding bytes / 16 to a descriptor moves its start.
DEVICE u64 describe_operand(const void* start, u32 summed_stride, u32 other_stride) {
    constexpr u32 ADDRESS_BITS = 0x3ffff;
    return (shared_address(start) & ADDRESS_BITS) / 16 | summed_stride / 16 << 16 | u64(other_stride / 16) << 32;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until only the last PENDING groups are in flight. The compiler must not touch their `results` any earlier.
template <int PENDING, int N>
DEVICE void wait_for_products(float (&results)[N]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
#pragma unroll
    for (int i = 0; i < N; ++i) asm volatile("" : "+f"(results[i])::"memory");
}
