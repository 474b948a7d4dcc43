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
// add to as they would to a residual. The grid has no y.
extern "C" __global__ void __launch_bounds__(THREADS) mix_streams(const StreamParameters given) {
    take_turn();
    Row mean;
#pragma unroll
    for (int stream = 0; stream < STREAMS; ++stream) {
        Row row = Row::load(given.normalized, given.is_float16, own_stream() + stream);
        const Row gates = Row::load(given.gates, true, own_stream() + stream);
        row.update(gates, [](float value, float gate) { return value * sigmoid(gate); });
        mean.add(row, 1.0f / STREAMS);
    }
    mean.store(given.mixed, given.is_float16, blockIdx.x);
    if (given.branch) Row().store(given.branch, false, blockIdx.x);
}
