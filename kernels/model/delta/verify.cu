// The whole rule for entries of a sure row and its drafts. Only the work on the state goes row by row, and no warp
// waits for another in it. Before and after, warp i has row i.
#include "decode.cuh"

constexpr int ROWS = 1 + MAX_DRAFTS;
constexpr int WARPS = DECODE_THREADS / WARP;
static_assert(WARPS >= ROWS);

struct Shared {
    Journal journal;  // the step before's
    float convolved[ROWS][PARTS][HEAD_DIM];
    float corrections[ROWS][HEAD_DIM], outputs[ROWS][HEAD_DIM];
    Factors factors[WARPS];
    float query_to_unit[ROWS];
};

// All of it, since to ask first how much is needed would put one wait for memory behind another.
DEVICE void fetch_journal(Journal& to, const Journal& from) {
    static_assert(sizeof(Journal) <= DECODE_THREADS * COPY_BYTES);
    const int at = threadIdx.x * COPY_BYTES;
    if (at < sizeof(Journal)) copy_async(reinterpret_cast<u8*>(&to) + at, reinterpret_cast<const u8*>(&from) + at);
    commit_copies();
}

// A warp's first team measures the query, and its second the key.
DEVICE void measure(Shared& shared, int row, float epsilon) {
    const int part = lane_id() < TEAM ? QUERY : KEY;
    const float to_unit = Strip::load(shared.convolved[row][part]).to_unit(epsilon);
    if (lane_id() == 0) shared.query_to_unit[row] = to_unit;
    if (lane_id() == TEAM) shared.factors[row].key_to_unit = to_unit;
}

DEVICE TeamPart update(State& state, const Shared& shared, int row) {
    const auto& convolved = shared.convolved[row];
    return state.update(Strip::load(convolved[KEY]), TeamPart::load(convolved[VALUE]), shared.factors[row]);
}

DEVICE TeamPart answer(const State& state, const Shared& shared, int row) {
    return state.answer(Strip::load(shared.convolved[row][QUERY]), shared.query_to_unit[row]);
}

// Takes the state after the first row. A row's answer and the next row's update read the same state, so they overlap.
DEVICE void run_rows(State& state, Shared& shared, int rows) {
#pragma unroll 1
    for (int row = 1; row < rows; ++row) {
        const TeamPart outputs = answer(state, shared, row - 1), corrections = update(state, shared, row);
        outputs.store(shared.outputs[row - 1]);
        corrections.store(shared.corrections[row]);
    }
    answer(state, shared, rows - 1).store(shared.outputs[rows - 1]);
}

DEVICE void keep_draft(Journal& journal, const Shared& shared, int row) {
    LanePart::load(shared.convolved[row][KEY], lane_id()).store(journal.keys[row - 1], lane_id());
    LanePart::load(shared.corrections[row], lane_id()).store(journal.corrections[row - 1], lane_id());
    if (lane_id() == 0) journal.decays[row - 1] = shared.factors[row].decay;
}

// Only one block fits a multiprocessor. The rows are bound by arithmetic, so if a sequence's early blocks could pile
// onto a few, they would take twice as long.
extern "C" __global__ void __launch_bounds__(DECODE_THREADS, 1) delta_verify(const DeltaParameters given) {
    __shared__ Shared shared;
    const int head = blockIdx.x, channel = own_channel(head), own_row = warp_id();
    if (blockIdx.y < given.guessed_slots) {
        Slot& guess = slot_at(given, blockIdx.y);
        prefetch_for(given, guess, head);
        prefetch_whole(guess.journal(head));
    }
    take_turn();
    const Entry entry = entry_at(given, blockIdx.y);
    if (entry.rows == 0) return;

    // All loads are issued before any is used. The state comes last, and the rows are prepared while it arrives.
    Slot& slot = slot_at(given, entry.slot);
    fetch_journal(shared.journal, slot.journal(head));
    const Window<ROWS> window(given, entry, slot, channel);
    const Gates gates(given, entry.readable_row(own_row), head);
    const bool has_row = own_row < entry.rows;
    LanePart z = {}, weight = {};
    if (has_row) z = LanePart::load(z_of(given, entry.first_row + own_row, head), lane_id());
    if (has_row) weight = LanePart::load(given.norm, lane_id());
    __syncthreads();  // so that no warp's small loads queue behind another's state
    State state(slot, head, entry.start);

    // Spare threads and warps take part, since a load that is first used past a branch would also wait for the state.
#pragma unroll
    for (int row = 0; row < ROWS; ++row) shared.convolved[row][own_part()][own_element()] = window.convolved(row);
    shared.factors[own_row].decay = gates.decay();
    shared.factors[own_row].beta = gates.beta();
    if (given.keeps_first_row && keeps_channel(head)) window.keep(slot, entry.start);
    __syncthreads();
    if (has_row) measure(shared, own_row, given.epsilon);
    wait_for_copies();
    __syncthreads();

    const int accepted = shared.journal.span.accepted(entry.start);
    state.replay(shared.journal, accepted);
    if (!given.keeps_first_row && accepted > 0) state.store(slot, head);
    update(state, shared, 0);
    if (given.keeps_first_row) state.store(slot, head);
    run_rows(state, shared, entry.rows);
    __syncthreads();

    if (!has_row) return;
    const LanePart outputs = LanePart::load(shared.outputs[own_row], lane_id());
    if (given.keeps_first_row && own_row > 0) keep_draft(slot.journal(head), shared, own_row);
    if (threadIdx.x == 0) {
        slot.mark(head, given.keeps_first_row ? Span{entry.start + 1, entry.rows - 1} : Span{entry.start, 0});
    }
    const LanePart result = norm_and_gate(outputs, output_gate(weight, z), given.epsilon);
    result.store(result_of(given, entry.first_row + own_row, head), lane_id());
}
