// Replaces each negative token of a step by the latest that was sampled for the slot ~token.
#include "../../common/dependent.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) fill_in_tokens(const FillParameters given) {
    take_turn();
    const u32 row = blockIdx.x * THREADS + threadIdx.x;
    if (row < given.rows && given.tokens[row] < 0) given.tokens[row] = given.latest_tokens[~given.tokens[row]];
}
