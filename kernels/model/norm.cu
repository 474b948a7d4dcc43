// RMS norm of the residual, a block to a row. A branch may first be normalized and added to the residual.
#include "row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) rms_norm(const NormParameters given) {
    if (blockIdx.x == 0) for_own_quads([&](int, int quad) { prefetch_to_l2(given.weight + 4 * quad); });
    take_turn();
    const u64 first = u64(blockIdx.x) * HIDDEN_SIZE;
    const Row weight(given.weight);
    Row row(given.residual + first);
    if (given.branch) {
        Row branch(given.branch + first);
        branch.normalize(Row(given.branch_weight), given.epsilon);
        row.update(branch, [](float a, float b) { return a + b; });
        row.store(given.residual + first);
    }
    row.normalize(weight, given.epsilon);
    if (given.is_float16) row.store(static_cast<u16*>(given.out) + first);
    else row.store(static_cast<float*>(given.out) + first);
}
