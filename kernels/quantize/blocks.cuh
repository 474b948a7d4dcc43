// The kernel of every block type: it loads and checks the values, has them encoded, and stores the blocks.
#pragma once
#include "weights.cuh"

// Each family defines this. All of a block's lanes fill `block` together. One of them at least returns false if a
// scale would overflow.
DEVICE bool encode(const Fragment& fragment, Block& block);

// These bytes decode to NaN, or in MXFP4 to infinity. A CUDA graph has no other way to tell of a fault.
DEVICE void fill_with_nan(Block& block) {
#pragma unroll 1
    for (int at = lane_in_block(); at < sizeof(Block); at += BLOCK_LANES) reinterpret_cast<u8*>(&block)[at] = 0xff;
}

DEVICE void store(const Block* blocks, u32 count, u8* out) {
    const u8* bytes = reinterpret_cast<const u8*>(blocks);
#pragma unroll 4
    for (u32 at = threadIdx.x; at < count * sizeof(Block); at += THREADS) out[at] = bytes[at];
}

extern "C" __global__ void __launch_bounds__(THREADS) quantize(const Parameters params) {
    __shared__ __align__(2) Block blocks[RESIDENT_BLOCKS];
    const u32 first_block = blockIdx.x * RESIDENT_BLOCKS;
    // Lanes past the end repeat the last block, since the others' shuffles need them.
    const u32 block_start = min(first_block + own_block(), params.blocks - 1) * BLOCK_VALUES;
    const u32 lane_start = block_start + lane_in_block() * LANE_VALUES;

    Fragment fragment;
    load_floats(params.x, params.x_type, lane_start, fragment.x);
    if constexpr (IS_SEARCHED) load_weights(params, params.first_value + lane_start, fragment);
    bool are_finite = true;
    for_own_values([&](int i) { are_finite &= is_finite(fragment.x[i]); });

    const bool fits = encode(fragment, blocks[own_block()]);
    if (!are_finite || !fits) {
        report_fault(params, are_finite ? TOO_LARGE : NOT_FINITE, params.first_value + block_start);
    }
    __syncwarp();
    if (anywhere_in_block(!are_finite || !fits)) fill_with_nan(blocks[own_block()]);
    __syncthreads();
    const u32 count = min(params.blocks - first_block, u32(RESIDENT_BLOCKS));
    store(blocks, count, params.out + u64(first_block) * sizeof(Block));
}
