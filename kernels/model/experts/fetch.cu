// Copies the experts that look_up.cu has listed from pinned host memory to their slots. Plain loads fill the bus, as long
// as enough are in flight.
#include "../../common/dependent.cuh"

constexpr u32 CHUNK_VECTORS = THREADS * THREAD_VECTORS;

extern "C" __global__ void __launch_bounds__(THREADS) fetch_experts(const FetchParameters given) {
    take_turn();
    const u32 chunks = (given.expert_vectors + CHUNK_VECTORS - 1) / CHUNK_VECTORS, count = given.fetches[0].expert;
    for (u32 chunk = blockIdx.x; chunk < count * chunks; chunk += gridDim.x) {
        const Fetch fetch = given.fetches[1 + chunk / chunks];
        const uint4* source = static_cast<const uint4*>(given.host) + u64(fetch.expert) * given.expert_vectors;
        uint4* target = static_cast<uint4*>(given.pool) + u64(fetch.slot) * given.slot_vectors;
        const u32 first = chunk % chunks * CHUNK_VECTORS + threadIdx.x;
        uint4 vectors[THREAD_VECTORS];
#pragma unroll
        for (int i = 0; i < THREAD_VECTORS; ++i) {
            if (first + i * THREADS < given.expert_vectors) vectors[i] = __ldg(source + first + i * THREADS);
        }
#pragma unroll
        for (int i = 0; i < THREAD_VECTORS; ++i) {
            if (first + i * THREADS < given.expert_vectors) target[first + i * THREADS] = vectors[i];
        }
    }
}
