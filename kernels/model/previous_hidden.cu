// Gives each of a step's rows the hidden state of the position before it, a block to a row.
//
// An entry's first row finds that among its slot's kept states, a ring by position. It then keeps the entry's last
// rows there, since any of them may be the last that is accepted.
#include "../common/dependent.cuh"

constexpr int NO_ENTRY = -1;

DEVICE void copy_row(uint2* target, const uint2* source) {
    for (int i = threadIdx.x; i < ROW_VECTORS; i += THREADS) target[i] = source ? source[i] : uint2{0, 0};
}

DEVICE int entry_beginning_at(const PreviousParameters& given, int row) {
    __shared__ int found;
    if (threadIdx.x == 0) found = NO_ENTRY;
    __syncthreads();
    for (int i = threadIdx.x; i < given.num_entries; i += THREADS) {
        if (given.entries[i].rows && given.entries[i].first_row == row) found = i;
    }
    __syncthreads();
    return found;
}

extern "C" __global__ void __launch_bounds__(THREADS) previous_hidden(const PreviousParameters given) {
    take_turn();
    const int row = blockIdx.x, index = entry_beginning_at(given, row);
    const auto hidden = [&](int row) { return static_cast<const uint2*>(given.hidden) + i64(row) * ROW_VECTORS; };
    uint2* out = static_cast<uint2*>(given.out) + i64(row) * ROW_VECTORS;
    if (index == NO_ENTRY) return copy_row(out, given.hidden && row ? hidden(row - 1) : nullptr);

    const Entry entry = given.entries[index];
    const auto kept = [&](u32 position) {
        return static_cast<uint2*>(given.kept) + (i64(entry.slot) * KEPT_ROWS + position % KEPT_ROWS) * ROW_VECTORS;
    };
    copy_row(out, kept(entry.start + KEPT_ROWS - 1));
    if (!given.keeps) return;
    for (int i = max(entry.rows - KEPT_ROWS, 0); i < entry.rows; ++i) copy_row(kept(entry.start + i), hidden(row + i));
}
