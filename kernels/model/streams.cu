// Parallel residual streams. Unless a kernel says otherwise, the grid's x counts the rows and its y the streams.
#include "row.cuh"

DEVICE u64 own_stream() { return u64(blockIdx.x) * STREAMS + blockIdx.y; }

// Gives every stream a copy of the row's `branch`.
extern "C" __global__ void __launch_bounds__(THREADS) start_streams(const StreamParameters given) {
    take_turn();
    Row::load(given.branch, false, blockIdx.x).store(given.joined, false, own_stream());
}

// Adds the branch, if there is one, by a weight of each stream's own. Normalizes the sums, if there are `weights`.
extern "C" __global__ void __launch_bounds__(THREADS) join_streams(const StreamParameters given) {
    const float* weights = given.weights + blockIdx.y * HIDDEN_SIZE;
    if (blockIdx.x == 0 && given.weights) prefetch_rows<1>(weights);
    take_turn();
    const Row weight = given.weights ? Row(weights) : Row();
    Row row = Row::load(given.streams, false, own_stream());
    if (given.branch) {
        const float logit = given.injection[u64(blockIdx.x) * given.injection_stride + blockIdx.y];
        row.add(Row::load(given.branch, false, blockIdx.x), 2 * sigmoid(logit * (1.0f / STREAMS)));
    }
    if (given.joined) row.store(given.joined, false, own_stream());
    if (!given.weights) return;
    row.normalize(weight, given.epsilon);
    row.store(given.normalized, given.is_float16, own_stream());
}

// The mean of the normalized streams, each under its gates. It also clears the row of a new branch, which layers then
// add to as they would to a residual. The grid's y counts pieces of the row, and a thread takes one quad.
extern "C" __global__ void __launch_bounds__(THREADS) mix_streams(const StreamParameters given) {
    take_turn();
    const u32 quad = blockIdx.y * THREADS + threadIdx.x;
    if (quad >= QUADS) return;
    float4 mean = {};
#pragma unroll
    for (int stream = 0; stream < STREAMS; ++stream) {
        const u64 at = (u64(blockIdx.x) * STREAMS + stream) * QUADS + quad;
        const float4 values = load_quad(given.normalized, given.is_float16, at), gates = load_quad(given.gates, true, at);
        const float4 gated = combined(values, gates, [](float value, float gate) { return value * sigmoid(gate); });
        mean = combined(mean, gated, [](float sum, float value) { return fmaf(value, 1.0f / STREAMS, sum); });
    }
    store_quad(given.mixed, given.is_float16, u64(blockIdx.x) * QUADS + quad, mean);
    if (given.branch) store_quad(given.branch, false, u64(blockIdx.x) * QUADS + quad, {});
}
