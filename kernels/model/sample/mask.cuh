// Takes the tokens that a constraint does not allow out of a row's logits, in place.
#pragma once
#include "logits.cuh"

constexpr int MASK_WORDS = (VOCAB_SIZE + 31) / 32;

// It subtracts, so that a logit that is not finite is noticed whether or not its token is allowed.
DEVICE void apply_mask(const u32* __restrict__ mask, float* __restrict__ values) {
#pragma unroll 4
    for (int number = threadIdx.x; number < VOCAB_SIZE / RUN; number += THREADS) {
        const u32 allowed = mask[number * RUN / 32] >> number * RUN % 32;
        Run run = reinterpret_cast<Run*>(values)[number];
#pragma unroll
        for (int i = 0; i < RUN; ++i) run.values[i] -= allowed >> i & 1 ? 0 : infinity();
        reinterpret_cast<Run*>(values)[number] = run;
    }
    __syncthreads();
}
