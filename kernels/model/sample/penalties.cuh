// Applies the biases and the penalties to a row's logits in place, in llama.cpp's order, and takes them back.
//
// The host lists each token that has any once. It cannot know the token that the step before has sampled, so that is
// counted in here, and takes the list's last, spare item if it has none yet.
#pragma once
#include "../math.cuh"

constexpr int NO_TOKEN = -1;

DEVICE void apply(const SampleRow& row, Adjustment& adjustment, bool is_pending, float* values) {
    const int times_sampled = adjustment.times_sampled + is_pending;
    adjustment.original = values[adjustment.token];
    float logit = adjustment.original + adjustment.bias;
    if (adjustment.times_in_window || is_pending) {
        logit = logit > 0 ? __fdiv_rn(logit, row.repeat_penalty) : logit * row.repeat_penalty;
    }
    if (times_sampled) logit -= times_sampled * row.frequency_penalty + row.presence_penalty;
    values[adjustment.token] = logit;
}

DEVICE void adjust(const SampleRow& row, Adjustment* adjustments, const int* latest_tokens, float* values) {
    const int pending = row.has_pending_token ? latest_tokens[row.slot] : NO_TOKEN, spare = row.num_adjustments - 1;
    bool is_listed = false;
    for (int i = threadIdx.x; i < spare; i += THREADS) {
        const bool is_pending = adjustments[i].token == pending;
        apply(row, adjustments[i], is_pending, values);
        is_listed |= is_pending;
    }
    if (!__syncthreads_or(is_listed) && pending >= 0 && threadIdx.x == 0) {
        adjustments[spare].token = pending;
        apply(row, adjustments[spare], true, values);
    }
    __syncthreads();
}

DEVICE void restore(const SampleRow& row, const Adjustment* adjustments, float* values) {
    __syncthreads();
    for (int i = threadIdx.x; i < row.num_adjustments; i += THREADS) {
        if (adjustments[i].token != NO_TOKEN) values[adjustments[i].token] = adjustments[i].original;
    }
    __syncthreads();
}
