// Applies the biases and the penalties to a row's logits in place, in llama.cpp's order, and takes them back.
//
// The host lists each token that has any once. It cannot know the latest tokens, which the step before has sampled or
// which are drafts, so those are counted in here.
#pragma once
#include "../math.cuh"
#include "history.cuh"

constexpr int NO_TOKEN = -1;

struct Unseen {
    int tokens[MAX_UNSEEN];
    bool is_listed[MAX_UNSEEN];
};

class Penalties {
public:
    // `originals` gets the listed tokens' logits, unless it is null.
    DEVICE Penalties(const SampleRow& row, const Adjustment* listed, float* originals, float* values)
        : row(row), position(row.position), listed(listed), originals(originals), values(values) {}

    DEVICE void apply(const History& history) {
        __shared__ Unseen unseen;
        const int count = position - row.num_known_tokens, own = threadIdx.x;
        if (own < count) {
            unseen.tokens[own] = token_at(history, row.slot, row.num_known_tokens + own);
            unseen.is_listed[own] = false;
        }
        __syncthreads();
        for_own_listed([&](int i, Adjustment adjustment) {
            for (int j = 0; j < count; ++j) {
                if (unseen.tokens[j] == adjustment.token) unseen.is_listed[j] = true, count_in(adjustment);
            }
            const float original = change(adjustment);
            if (originals) originals[i] = original;
        });
        __syncthreads();
        if (own < count && !unseen.is_listed[own]) apply_unlisted(unseen, count);
        __syncthreads();
    }

    DEVICE void take_back() const {
        __syncthreads();
        for_own_listed([&](int i, const Adjustment& adjustment) { values[adjustment.token] = originals[i]; });
        if (unlisted_token != NO_TOKEN) values[unlisted_token] = unlisted_original;
        __syncthreads();
    }

private:
    // A draft model may have fewer tokens than the list knows.
    template <typename Visit>
    DEVICE void for_own_listed(Visit visit) const {
        for (int i = threadIdx.x; i < row.num_adjustments; i += THREADS) {
            if (listed[i].token < VOCAB_SIZE) visit(i, listed[i]);
        }
    }

    // Of the threads that have the same token, the first applies it.
    DEVICE void apply_unlisted(const Unseen& unseen, int count) {
        Adjustment adjustment = {unseen.tokens[threadIdx.x]};
        if (adjustment.token >= VOCAB_SIZE) return;
        for (int j = 0; j < count; ++j) {
            if (unseen.tokens[j] != adjustment.token) continue;
            if (j < threadIdx.x) return;
            count_in(adjustment);
        }
        unlisted_token = adjustment.token, unlisted_original = change(adjustment);
    }

    DEVICE void count_in(Adjustment& adjustment) const { ++adjustment.times_sampled, adjustment.window_end = position; }

    // Gives the logit as it was.
    DEVICE float change(const Adjustment& adjustment) const {
        const float original = values[adjustment.token];
        float logit = original + adjustment.bias;
        if (position <= adjustment.window_end) {
            logit = logit > 0 ? __fdiv_rn(logit, row.repeat_penalty) : logit * row.repeat_penalty;
        }
        if (adjustment.times_sampled) logit -= adjustment.times_sampled * row.frequency_penalty + row.presence_penalty;
        values[adjustment.token] = logit;
        return original;
    }

    const SampleRow& row;
    const int position;
    const Adjustment* const listed;
    float* const originals;
    float* const values;
    int unlisted_token = NO_TOKEN;
    float unlisted_original = 0;
};
