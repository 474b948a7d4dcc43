// The log-probabilities of a row's token and of its likeliest ones.
#pragma once
#include "logits.cuh"
#include "result.cuh"

// Gives a thread's tokens from its best down. It reads two ahead, since few threads are asked for more.
class Descent {
public:
    Ranked best;

    DEVICE explicit Descent(const float* values) : values(values) { read_below(UNREAD); }

    DEVICE void advance() {
        if (second == UNREAD) return read_below(best);
        best = second, second = UNREAD;
    }

private:
    static constexpr Ranked UNREAD = ~Ranked(0);

    DEVICE void read_below(Ranked limit) {
        best = second = 0;
        for_each_logit(values, [&](u32 token, float logit) {
            if (const Ranked own = ranked(token, logit); own > second && own < limit) {
                second = min(best, own), best = max(best, own);
            }
        });
    }

    const float* values;
    Ranked second;
};

// What turns a row's logits into log-probabilities.
struct Normalizer {
    float top, log_odds;

    DEVICE float logprob_of(float logit) const { return logit - top - log_odds; }
};

// Writes the likeliest tokens, and `normalizer`, which is in shared memory. The logits may change afterwards.
DEVICE void write_top_logprobs(const float* values, int count, Sample& result, Normalizer& normalizer) {
    Descent own(values);
    const float top = score_of(best_in_block(own.best));
    float odds = 0;
    for_each_logit(values, [&](u32, float logit) { odds += exponential(logit - top); });
    const Normalizer found = {top, logarithm(block_sum<THREADS>(odds))};
    if (threadIdx.x == 0) normalizer = found;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
        if (best_in_block(own.best) != own.best) continue;
        result.top_tokens[i] = token_of(own.best), result.top_logprobs[i] = found.logprob_of(score_of(own.best));
        own.advance();
    }
    __syncthreads();
}
