// Samples a token from each row of logits, a block to a row, and hands it to the next step without the host.
#include "logprobs.cuh"
#include "mask.cuh"
#include "penalties.cuh"
#include "top_k.cuh"

// The finalizer of SplitMix64.
DEVICE u64 scramble(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

// Exponentially distributed. The small times decide a race, and `logarithm` is too coarse for them.
DEVICE float waiting_time(u64 stream, u32 token) {
    constexpr u64 GOLDEN_STEP = 0x9e3779b97f4a7c15;
    const float chance = (u32(scramble(stream + token * GOLDEN_STEP) >> 32) + 0.5f) * 0x1p-32f;
    return chance < 0x1p-8f ? chance * (1 + chance / 2) : -logarithm(1 - chance);
}

// The tokens within reach race, each at the rate of its probability. That needs no sum, and depends on no other row.
DEVICE int race(const SampleRow& row, const Logits& logits, float reach) {
    const u64 stream = scramble(scramble(row.seed) + (u64(row.prompt_index) << 32 | row.position));
    Ranked best = 0;
    logits.for_each_within(reach, [&](u32 token, float distance) {
        const float score = -distance * row.inverse_temperature - logarithm(waiting_time(stream, token));
        best = max(best, ranked(token, fmaxf(score, -0x1p127f)));
    });
    return token_of(best_in_block(best));
}

// The sum of the probabilities within reach, in units of the likeliest token's.
DEVICE float odds_within(const SampleRow& row, const Logits& logits, float reach) {
    float own = 0;
    logits.for_each_within(reach, [&](u32, float distance) { own += exponential(-distance * row.inverse_temperature); });
    return block_sum<THREADS>(own);
}

// Sorts nothing for top-p. A winner is kept if the likelier tokens have no more than that share, and otherwise those
// race again. Their waiting times are the same, so the result is that of one race among all that top-p keeps.
DEVICE int sample_token(const SampleRow& row, Logits& logits) {
    const float top_k_reach = row.top_k < VOCAB_SIZE ? reach_of_top_k(logits, row.top_k) : infinity();
    float reach = fminf(top_k_reach, fabsf(logarithm(row.min_p)) * reciprocal(row.inverse_temperature));
    if (row.top_p >= 1) return race(row, logits, reach);
    const float kept_odds = row.top_p * odds_within(row, logits, top_k_reach);
    while (true) {
        const int token = race(row, logits, reach);
        const float distance = logits.top - logits.values[token];
        if (distance == 0) return token;
        reach = __uint_as_float(__float_as_uint(distance) - 1);
        if (odds_within(row, logits, reach) <= kept_odds) return token;
    }
}

// Goes ahead of `sample`, with a block to each part: one multiprocessor would take most of its time to read a whole row.
extern "C" __global__ void __launch_bounds__(THREADS) find_part_bests(const SampleParameters given) {
    take_turn();
    PartBests(given.part_bests, blockIdx.x).find(given.logits + u64(blockIdx.x) * VOCAB_SIZE, blockIdx.y);
}

// A drafter samples with the row's own noise, so wherever its probabilities are like the target's, so is its token.
// It has neither masks nor results.
extern "C" __global__ void __launch_bounds__(THREADS) sample(const SampleParameters given) {
    take_turn();
    const bool drafts = given.drafting_rows;
    const int index = drafts ? given.drafting_rows[blockIdx.x] : blockIdx.x;
    if (index < 0) return;
    SampleRow row = given.rows[index];
    if (row.is_pending) row.position += given.history.positions[row.slot];
    if (drafts) row.num_logprobs = row.mask = -1;

    float* values = given.logits + u64(blockIdx.x) * VOCAB_SIZE;
    Sample& result = static_cast<Sample*>(given.results)[blockIdx.x];
    float* originals = row.num_logprobs >= 0 ? given.originals + row.first_original : nullptr;
    Penalties penalties(row, given.adjustments + row.first_adjustment, originals, values);
    __shared__ Normalizer normalizer;
    if (row.num_logprobs >= 0) write_top_logprobs(values, row.num_logprobs, result, normalizer);
    if (row.mask >= 0) apply_mask(given.masks + u64(row.mask) * MASK_WORDS, values);
    if (row.num_adjustments) penalties.apply(given.history);
    const PartBests bests(given.part_bests, blockIdx.x);
    if (row.mask >= 0 || row.num_adjustments) bests.find_all(values);

    Logits logits(values, bests);
    int token = row.target >= 0 ? row.target : logits.top_token;
    if (fabsf(logits.top) == infinity()) token = logits.top < 0 && row.mask >= 0 ? NO_TOKEN_LEFT : NOT_FINITE;
    else if (row.target < 0 && row.inverse_temperature > 0) token = sample_token(row, logits);

    if (threadIdx.x == 0) {
        if (!drafts) result.token = token;
        if (row.target < 0 && !given.verifies) {
            token_at(given.history, row.slot, row.position) = max(token, 0);  // the next step's row is then dropped
            if (!drafts) given.history.positions[row.slot] = row.position;
        }
    }
    if (row.num_logprobs < 0 || token < 0) return;
    if (row.num_adjustments) penalties.take_back();
    if (threadIdx.x == 0) result.logprob = normalizer.logprob_of(values[token]);  // which no mask has changed
}
