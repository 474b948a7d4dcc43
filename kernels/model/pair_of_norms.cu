// The RMS norms of two arrays' rows, side by side or summed. The grid's x counts the rows.
#include "row.cuh"

DEVICE Row normalized(const NormInput& input, u64 row, int stream, float epsilon) {
    const Row weight(input.weight + stream * HIDDEN_SIZE);
    Row result = Row::load(input.values, input.is_float16, row);
    result.normalize(weight, epsilon);
    return result;
}

// The grid's y counts the streams of a right row, and its z the two sides.
extern "C" __global__ void __launch_bounds__(THREADS) joined_norms(const PairParameters given) {
    const bool is_right = blockIdx.z;
    const NormInput input = is_right ? given.right : given.left;
    const int stream = is_right ? blockIdx.y : 0;
    if (blockIdx.x == 0) prefetch_rows<1>(input.weight + stream * HIDDEN_SIZE);
    take_turn();
    const u64 right_row = u64(blockIdx.x) * gridDim.y + blockIdx.y;
    const Row row = normalized(input, is_right ? right_row : blockIdx.x, stream, given.epsilon);
    row.store(given.out, given.is_float16, 2 * right_row + is_right);
}

extern "C" __global__ void __launch_bounds__(THREADS) summed_norms(const PairParameters given) {
    if (blockIdx.x == 0) prefetch_rows<1>(given.left.weight), prefetch_rows<1>(given.right.weight);
    take_turn();
    Row sum = normalized(given.left, blockIdx.x, 0, given.epsilon);
    sum.add(normalized(given.right, blockIdx.x, 0, given.epsilon), 1);
    sum.store(given.out, given.is_float16, blockIdx.x);
}
