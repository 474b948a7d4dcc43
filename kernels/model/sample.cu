// Draws a token from each row of logits, a block to a row, and hands it to the next step without the host.
#include "math.cuh"

constexpr int RUN = VOCABULARY % 4 ? 1 : 4;  // logits in a load
constexpr int DIGIT_BITS = 10, DIGITS = 3;   // the first digit has one bit more
constexpr int BINS = 2 << DIGIT_BITS, LANE_BINS = BINS / WARP;
constexpr float WHOLE_MASS = 1 << 30;  // probabilities are added as integers, so that their order does not matter

template <typename Visit>
DEVICE void for_each_logit(const float* logits, Visit visit) {
    struct alignas(RUN * sizeof(float)) Run { float values[RUN]; };
#pragma unroll 8
    for (int number = threadIdx.x; number < VOCABULARY / RUN; number += THREADS) {
        const Run run = reinterpret_cast<const Run*>(logits)[number];
#pragma unroll
        for (int i = 0; i < RUN; ++i) visit(number * RUN + i, run.values[i]);
    }
}

struct Winner {
    int token;
    float score;
};

// The token with the highest score, and of equals the first.
template <typename Score>
DEVICE Winner best_by(const float* logits, Score score) {
    u32 best_rank = 0, best_token = 0;
    for_each_logit(logits, [&](u32 token, float logit) {
        if (const u32 rank = rank_of(score(token, logit)); rank > best_rank) best_rank = rank, best_token = token;
    });
    const auto greater = [](u64 a, u64 b) { return max(a, b); };
    const u64 best = block_reduce<THREADS>(u64(best_rank) << 32 | ~best_token, u64(0), greater);
    return {int(~u32(best)), value_of_rank(best >> 32)};
}

struct Histogram {
    u32 bins[BINS];
    u32 crossed, still_wanted;

    // By one warp: the bin in which the running sum reaches what is wanted of the total.
    template <typename Wanted>
    DEVICE void find_crossing(Wanted wanted_of) {
        u32 own = 0, bin = lane_id() * LANE_BINS;
        for (int i = 0; i < LANE_BINS; ++i) own += bins[bin + (i + lane_id()) % LANE_BINS];
        u32 reached = own;
        for (int distance = 1; distance < WARP; distance *= 2) {
            const u32 earlier = __shfl_up_sync(ALL_LANES, reached, distance);
            if (lane_id() >= distance) reached += earlier;
        }
        const u32 wanted = wanted_of(__shfl_sync(ALL_LANES, reached, WARP - 1));
        __syncwarp();
        if (reached - own >= wanted || reached < wanted) return;
        u32 rest = wanted - (reached - own);
        while (bins[bin] < rest) rest -= bins[bin++];
        crossed = bin, still_wanted = rest;
    }
};

// The least distance below the top logit within which the tokens' weights add up to what is wanted of their total.
// A distance's bits order as an integer's, and are found a digit at a time.
template <typename Weight, typename Wanted>
DEVICE float reach_for(Histogram& histogram, const float* logits, float top, Weight weight, Wanted wanted_of) {
    u32 found = 0;
#pragma unroll 1
    for (int digit = 0; digit < DIGITS; ++digit) {
        const int shift = (DIGITS - 1 - digit) * DIGIT_BITS;
        for (int bin = threadIdx.x; bin < BINS; bin += THREADS) histogram.bins[bin] = 0;
        __syncthreads();
        for_each_logit(logits, [&](u32, float logit) {
            const u32 bin = (__float_as_uint(fabsf(top - logit)) - found) >> shift;
            if (bin >= BINS) return;
            if (const u32 own = weight(top - logit)) atomicAdd(histogram.bins + bin, own);
        });
        __syncthreads();
        if (threadIdx.x < WARP) {
            histogram.find_crossing([&](u32 total) { return digit ? histogram.still_wanted : wanted_of(total); });
        }
        __syncthreads();
        found += histogram.crossed << shift;
    }
    return __uint_as_float(found);
}

// How far below the top the logits may lie that `top_k` and then `top_p` keep.
DEVICE float reach_of(const Draw& draw, const float* logits, float top) {
    __shared__ Histogram histogram;
    float reach = infinity();
    if (draw.top_k < VOCABULARY) {
        reach = reach_for(histogram, logits, top, [](float) { return 1u; }, [&](u32) { return draw.top_k; });
    }
    if (draw.top_p >= 1) return reach;
    const auto odds = [&](float distance) { return distance <= reach ? exponential(-distance * draw.sharpness) : 0; };
    float own_odds = 0;
    for_each_logit(logits, [&](u32, float logit) { own_odds += odds(top - logit); });
    const float unit = WHOLE_MASS * reciprocal(block_sum<THREADS>(own_odds));
    const auto mass = [&](float distance) { return u32(odds(distance) * unit); };
    return reach_for(histogram, logits, top, mass, [&](u32 total) { return min(u32(total * draw.top_p) + 1, total); });
}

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

// The tokens race, each at the rate of its probability. So a draw needs no sum, and depends on no other row.
DEVICE int draw_token(const Draw& draw, const float* logits, float top) {
    const float reach = reach_of(draw, logits, top);
    const u64 stream = scramble(scramble(draw.seed) + (u64(draw.prompt) << 32 | draw.position));
    return best_by(logits, [&](u32 token, float logit) {
        if (top - logit > reach) return -infinity();
        return fmaxf((logit - top) * draw.sharpness - logarithm(waiting_time(stream, token)), -0x1p127f);
    }).token;
}

extern "C" __global__ void __launch_bounds__(THREADS) sample(const SampleParameters given) {
    take_turn();
    const Draw draw = given.draws[blockIdx.x];
    const float* logits = given.logits + u64(blockIdx.x) * VOCABULARY;
    auto [token, top] = best_by(logits, [](u32, float logit) { return fminf(logit, infinity()); });  // a NaN wins
    if (fabsf(top) == infinity()) token = NOT_FINITE;
    else if (draw.sharpness > 0) token = draw_token(draw, logits, top);
    if (threadIdx.x == 0) {
        given.drawn[blockIdx.x] = token;
        if (draw.seat >= 0) given.latest[draw.seat] = token;
    }
}

// A negative token stands for the latest that was drawn for the seat ~token.
extern "C" __global__ void __launch_bounds__(THREADS) fill_in_tokens(const FillParameters given) {
    take_turn();
    const u32 row = blockIdx.x * THREADS + threadIdx.x;
    if (row < given.rows && given.tokens[row] < 0) given.tokens[row] = given.latest[~given.tokens[row]];
}
