// The log-probabilities of a row's token and of its likeliest ones.
#pragma once
#include "logits.cuh"

// qdequant/models/engine/sampler.py reads this.
struct Sample {
    int token;
    float logprob;
    int top_tokens[MAX_LOGPROBS];
    float top_logprobs[MAX_LOGPROBS];
};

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

DEVICE void write_logprobs(const float* values, int token, int count, Sample& result) {
    Descent own(values);
    const float top = score_of(best_in_block(own.best));
    float odds = 0;
    for_each_logit(values, [&](u32, float logit) { odds += exponential(logit - top); });
    const float log_odds = logarithm(block_sum<THREADS>(odds));
    if (threadIdx.x == 0) result.logprob = values[token] - top - log_odds;
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
        if (best_in_block(own.best) != own.best) continue;
        result.top_tokens[i] = token_of(own.best), result.top_logprobs[i] = score_of(own.best) - top - log_odds;
        own.advance();
    }
}
