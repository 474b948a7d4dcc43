// RMS norms of the residual, a block to a row, one for each of NORMS weights. A branch may first be normalized and
// added to the residual.
#include "row.cuh"

DEVICE void add_branch(const NormParameters& given, Row& row) {
    const u64 first = u64(blockIdx.x) * HIDDEN_SIZE;
    Row branch(given.branch + first);
    branch.normalize(Row(given.branch_weight), given.epsilon);
    row.update(branch, [&](float a, float b) { return (a + b) * given.scale; });
    row.store(given.residual + first);
}

extern "C" __global__ void __launch_bounds__(THREADS) rms_norm(const NormParameters given) {
    if (blockIdx.x == 0) prefetch_rows<NORMS>(given.weights);
    take_turn();
    const Row first_weight(NORMS ? given.weights : given.branch_weight);
    Row row(given.residual + u64(blockIdx.x) * given.row_stride);
    if (given.branch) add_branch(given, row);
    const float factor = NORMS ? row.inverse_rms(given.epsilon) : 0;
#pragma unroll
    for (int norm = 0; norm < NORMS; ++norm) {
        Row result = row;
        result.weigh(norm ? Row(given.weights + norm * HIDDEN_SIZE) : first_weight, factor);
        result.store(given.out, given.is_float16, norm * gridDim.x + blockIdx.x);
    }
}
