// Scores a model's predictions, a block to a row of logits: the target's log-probability, and the KL from a base model.
#include "math.cuh"

// Calls `visit(token, values...)` for this thread's tokens in ascending order, with each one's logit in every row.
template <typename Visit, typename... Rows>
DEVICE void for_own_tokens(Visit visit, Rows... rows) {
#pragma unroll LOADS_IN_FLIGHT
    for (int token = threadIdx.x; token < VOCAB_SIZE; token += THREADS) visit(token, rows[token]...);
}

// A row's softmax. Every thread of the block must build it.
class Softmax {
public:
    int top_token;  // the first of equals

    DEVICE explicit Softmax(const float* logits) {
        find_top(logits);
        float odds = 0;
        for_own_tokens([&](int, float logit) { odds += exponential(logit - top) + nan_unless_finite(logit); }, logits);
        log_odds = logf(block_sum<THREADS>(odds));
    }

    DEVICE float logprob_of(float logit) const { return logit - top - log_odds; }

private:
    static DEVICE float nan_unless_finite(float value) { return value * 0; }

    DEVICE void find_top(const float* logits) {
        float own_top = -infinity();
        int own_token = VOCAB_SIZE;
        for_own_tokens([&](int token, float logit) { if (logit > own_top) own_top = logit, own_token = token; }, logits);
        top = block_reduce<THREADS>(own_top, -infinity(), [](float a, float b) { return fmaxf(a, b); });
        const int candidate = own_top == top ? own_token : VOCAB_SIZE;
        top_token = block_reduce<THREADS>(candidate, VOCAB_SIZE, [](int a, int b) { return min(a, b); });
    }

    float top, log_odds;
};

// p log(p / q) - p + q, whose sum is the KL too. Unlike the first part alone it is never negative, and rounding in the
// softmaxes' sums moves it only to second order. So float32 resolves divergences far below its own precision.
DEVICE float divergence_term(float log_p, float log_q) {
    constexpr float SERIES_REACH = 0.25f;  // nearer than this, the three parts would cancel
    const float p = exponential(log_p), d = log_p - log_q;
    const float series = d * d * (1.f / 2 - d * (1.f / 6 - d * (1.f / 24 - d * (1.f / 120 - d * (1.f / 720)))));
    return fabsf(d) < SERIES_REACH ? p * series : fmaxf(p * (d - 1) + exponential(log_q), 0);
}

DEVICE void compare_with_base(const float* logits, const Softmax& own, const float* base_logits, int target,
                              TokenScore& score) {
    const Softmax base(base_logits);
    float kl = 0;
    const auto add_term = [&](int, float logit, float base_logit) {
        kl += divergence_term(base.logprob_of(base_logit), own.logprob_of(logit));
    };
    for_own_tokens(add_term, logits, base_logits);
    score.kl = block_sum<THREADS>(kl);
    score.base_nll = -base.logprob_of(base_logits[target]);
    score.same_top = own.top_token == base.top_token;
}

extern "C" __global__ void __launch_bounds__(THREADS) score_tokens(const ScoreParameters given) {
    take_turn();
    const u64 first = u64(blockIdx.x) * VOCAB_SIZE;
    const float* logits = given.logits + first;
    const int target = given.targets[blockIdx.x];
    const Softmax own(logits);
    TokenScore score = {-own.logprob_of(logits[target])};
    if (given.base_logits) compare_with_base(logits, own, given.base_logits + first, target, score);
    if (threadIdx.x == 0) given.scores[blockIdx.x] = score;
}
