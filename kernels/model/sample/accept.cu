// Accepts each sequence's drafts for as long as they are the tokens that the model has sampled itself.
#include "history.cuh"
#include "result.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) accept_drafts(const AcceptParameters given) {
    take_turn();
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= given.num_rows || given.rows[index].num_drafts < 0) return;
    const SampleRow& row = given.rows[index];
    const History& history = given.history;
    Sample* samples = static_cast<Sample*>(given.results) + index;
    const int position = row.position + (row.is_pending ? history.positions[row.slot] : 0);

    // If a draft's own row gave no token, the draft waits for the next step, which ends the request in the usual way.
    int accepted = 0;
    while (accepted < row.num_drafts && samples[accepted].token == token_at(history, row.slot, position + accepted) &&
           samples[accepted + 1].token >= 0) {
        ++accepted;
    }
    for (int i = accepted + 1; i <= row.num_drafts; ++i) samples[i].token = REJECTED;
    token_at(history, row.slot, position + accepted) = max(samples[accepted].token, 0);
    history.positions[row.slot] = position + accepted;
    given.rejected[row.slot] = row.num_drafts - accepted;
}
