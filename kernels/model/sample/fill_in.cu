// Completes a step's decoding entries with what only the device knows, a thread to an entry. Twice does no harm.
#include "history.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) fill_in_tokens(const FillParameters given) {
    take_turn();
    const u32 index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= given.decodes || given.entries[index].rows == 0) return;
    Entry& entry = given.entries[index];
    int* tokens = given.tokens + entry.first_row;
    if (tokens[0] == PENDING) {
        entry.start = given.history.positions[entry.slot];
        tokens[0] = token_at(given.history, entry.slot, entry.start);
    }
    for (int row = 1; row < entry.rows; ++row) {
        // A draft that is still to be made may be anything, and a draft model may have more tokens than the target.
        int& draft = token_at(given.history, entry.slot, entry.start + row);
        tokens[row] = draft = min(u32(draft), given.vocab_size - 1);
    }
}
