// The RMS norms of two arrays' rows, side by side. The grid's x counts the rows, and its y the sides.
#include "row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) joined_norms(const JoinedNormsParameters given) {
    const NormInput input = blockIdx.y ? given.right : given.left;
    if (blockIdx.x == 0) for_own_quads([&](int, int quad) { prefetch_to_l2(input.weight + 4 * quad); });
    take_turn();
    const u64 first = u64(blockIdx.x) * HIDDEN_SIZE, first_out = 2 * first + blockIdx.y * HIDDEN_SIZE;
    const Row weight(input.weight);
    Row row = input.is_float16 ? Row(static_cast<const u16*>(input.values) + first)
                               : Row(static_cast<const float*>(input.values) + first);
    row.normalize(weight, given.epsilon);
    if (given.is_float16) row.store(static_cast<u16*>(given.out) + first_out);
    else row.store(static_cast<float*>(given.out) + first_out);
}
