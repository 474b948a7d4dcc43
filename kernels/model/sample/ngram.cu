// Drafts from a sequence's own text, a block to a sequence. It finds the earlier place that ends most as the text does,
// and of equal ones the latest, and copies what followed there.
#include "../math.cuh"
#include "history.cuh"
#include "result.cuh"

constexpr int BATCH = 8;  // loads that overlap

struct Text {
    const History& history;
    int slot;
    int first, last;  // of the positions that the ring still has

    DEVICE int& operator[](int position) const { return token_at(history, slot, position); }

    // How many of the tokens up to `end` are the text's last ones.
    DEVICE int match_length(int end) const {
        const int most = min(end + 1 - first, MAX_MATCH);
        int length = 0;
        for (int start = 0; length == start && start < most; start += BATCH) {
            bool is_equal[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) is_equal[i] = (*this)[end - start - i] == (*this)[last - start - i];
#pragma unroll
            for (int i = 0; i < BATCH; ++i) length += is_equal[i] && length == start + i;
        }
        return min(length, most);
    }
};

// A length and an end, ordered by the first and then by the second.
using Match = u64;
DEVICE Match match_of(int length, int end) { return u64(length) << 32 | u32(end); }
DEVICE int length_of(Match match) { return match >> 32; }

DEVICE Match best_of_own_places(const Text& text) {
    const int last_token = text[text.last];
    Match best = match_of(0, text.last - 1);
    for (int top = text.last - 1 - int(threadIdx.x); top >= text.first; top -= BATCH * THREADS) {
        u32 candidates = 0;
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
            const int end = top - i * THREADS;
            if (end >= text.first && text[end] == last_token) candidates |= 1 << i;
        }
        for (int i = 0; candidates >> i; ++i) {
            const int end = top - i * THREADS;
            if (candidates >> i & 1) best = max(best, match_of(text.match_length(end), end));
            if (length_of(best) == MAX_MATCH) return best;
        }
    }
    return best;
}

extern "C" __global__ void __launch_bounds__(THREADS) draft_ngram(const NgramParameters given) {
    take_turn();
    const SampleRow& row = given.rows[blockIdx.x];
    if (row.num_drafts < 0 || row.target >= 0) return;
    const int last = given.history.positions[row.slot];
    const Text text = {given.history, row.slot, max(last + MAX_DRAFTS + 1 - given.history.size, 0), last};
    const auto better = [](Match a, Match b) { return max(a, b); };
    const Match best = block_reduce<THREADS>(best_of_own_places(text), Match(0), better);

    // A place so near that the drafts run into themselves repeats its period.
    const int end = u32(best), draft = threadIdx.x;
    if (draft < MAX_DRAFTS) text[last + 1 + draft] = text[end + 1 + draft % (last - end)];
    if (threadIdx.x == 0) static_cast<Sample*>(given.results)[blockIdx.x].match_length = length_of(best);
}
