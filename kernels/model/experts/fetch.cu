// Copies the experts that look_up.cu has listed from pinned host memory to their slots. Plain loads fill the bus, as long
// as enough are in flight. A block is one warp, so that it fits beside the blocks of any product.
#include "../../common/dependent.cuh"

// Chunks are numbered through all the listed experts. An expert's last may be short.
DEVICE void copy_chunk(const FetchParameters& given, u32 number) {
    const Fetch fetch = given.fetches[number / given.expert_chunks];
    const u32 chunk = number % given.expert_chunks, first = chunk * LANE_VECTORS * WARP + lane_id();
    if (chunk < fetch.first_chunk) return;
    const uint4* source = static_cast<const uint4*>(given.host) + u64(fetch.expert) * given.expert_vectors + first;
    uint4* target = static_cast<uint4*>(given.pool) + u64(fetch.slot) * given.slot_vectors + first;
    uint4 vectors[LANE_VECTORS];
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; ++i) {
        if (first + i * WARP < given.expert_vectors) vectors[i] = __ldg(source + i * WARP);
    }
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; ++i) {
        if (first + i * WARP < given.expert_vectors) target[i * WARP] = vectors[i];
    }
}

extern "C" __global__ void __launch_bounds__(WARP) fetch_experts(const FetchParameters given) {
    take_turn();
    const u32 chunks = given.queue->count * given.expert_chunks;
    for (u32 number = blockIdx.x; number < chunks; number += gridDim.x) copy_chunk(given, number);
}

DEVICE u32 claim_chunk(Queue* queue) {
    return __shfl_sync(ALL_LANES, lane_id() == 0 ? atomicAdd(&queue->claimed, 1) : 0, 0);
}

// Runs beside other kernels, until the layer's own look-up closes the queue. Every chunk claimed by then gets copied.
extern "C" __global__ void __launch_bounds__(WARP) prefetch_experts(const FetchParameters given) {
    take_turn();
    const u32 chunks = given.queue->count * given.expert_chunks;
    for (u32 number = claim_chunk(given.queue); number < chunks; number = claim_chunk(given.queue)) {
        copy_chunk(given, number);
    }
}
