// The whole rule for entries of one row.
#include "decode.cuh"

constexpr int GATE = SPARE;  // the part that holds the outputs' gates

struct alignas(Quad) Shared {
    float parts[PARTS][HEAD_DIM];
    float output[HEAD_DIM];
};

extern "C" __global__ void __launch_bounds__(DECODE_THREADS, 2) delta_step(const DeltaParameters given) {
    __shared__ Shared shared;
    const int head = blockIdx.x, channel = own_channel(head);
    if (blockIdx.y < given.guessed_slots) {
        Slot& guess = slot_at(given, blockIdx.y);
        prefetch_for(given, guess, head);
        if (HAS_JOURNALS && threadIdx.x == 0) prefetch_to_l2(&guess.journal(head).span);
    }
    take_turn();
    const Entry entry = entry_at(given, blockIdx.y);
    if (entry.rows == 0) return;

    // All loads are issued before any is used, and the small ones first. The compiler easily undoes that, so after a
    // change here, look at the SASS.
    Slot& slot = slot_at(given, entry.slot);
    const Span span = HAS_JOURNALS ? slot.journal(head).span : Span{};
    const Window<1> window(given, entry, slot, channel);
    const Gates gates(given, entry.first_row, head);
    const bool makes_gate = own_part() == GATE;
    const float z = makes_gate ? z_of(given, entry.first_row, head)[own_element()] : 0;
    const float weight = makes_gate ? given.norm[own_element()] : 0;
    State state(slot, head, entry.start);

    if (own_part() < GATE) {
        shared.parts[own_part()][own_element()] = window.convolved(0);
        if (keeps_channel(head)) window.keep(slot, entry.start);
    } else if (makes_gate) {
        shared.parts[GATE][own_element()] = output_gate(weight, z);
    }
    const float decay = gates.decay(), beta = gates.beta();
    const int accepted = span.accepted(entry.start);
    __syncthreads();

    // Only a step that follows accepted drafts waits for the journal.
    if (accepted > 0) {
        prefetch_whole(slot.journal(head));
        state.replay(slot.journal(head), accepted);
    }
    if (threadIdx.x == 0) slot.mark(head, {entry.start + 1, 0});

    const Strip key = Strip::load(shared.parts[KEY]);
    state.update(key, TeamPart::load(shared.parts[VALUE]), {key.to_unit(given.epsilon), decay, beta});
    state.store(slot, head);
    const Strip query = Strip::load(shared.parts[QUERY]);
    state.answer(query, query.to_unit(given.epsilon)).store(shared.output);
    __syncthreads();

    if (threadIdx.x >= WARP) return;
    const LanePart output = LanePart::load(shared.output, lane_id());
    const LanePart result = norm_and_gate(output, LanePart::load(shared.parts[GATE], lane_id()), given.epsilon);
    result.store(result_of(given, entry.first_row, head), lane_id());
}
