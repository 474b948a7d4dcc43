// Norms and gates a prefill's outputs in place, and keeps its last inputs. A block has one chunk of one value head.
#include "chunks.cuh"

constexpr int WARP_ROWS = CHUNK / (FINISH_THREADS / WARP);

// For the state after `end` rows. Not in prepare.cu, where the prefill's first chunk still reads the ring.
DEVICE void complete_slot(const DeltaParameters& given, const Prefill& prefill, int end, int index) {
    Slot& slot = slot_at(given, index);
    const bool is_new = prefill.start == 0 || index != prefill.slot;
    const int first_channel = blockIdx.x * FINISH_THREADS + threadIdx.x;
    for (int channel = first_channel; channel < CHANNELS; channel += VALUE_HEADS * FINISH_THREADS) {
        if (is_new) slot.clear_ring(channel);
        for (int row = max(end - HISTORY, 0); row < end; ++row) {
            slot.row_at(prefill.start + row)[channel] = mixed_row(given, prefill.first_row + row)[channel];
        }
    }
    if (threadIdx.x == 0) slot.mark(blockIdx.x, {prefill.start + end, 0});
}

extern "C" __global__ void __launch_bounds__(FINISH_THREADS) delta_finish(const DeltaParameters given) {
    take_turn();
    const int head = blockIdx.x, first = warp_id() * WARP_ROWS;
    const Prefill prefill = prefill_of_chunk(given, blockIdx.y);
    const Chunk chunk(prefill, blockIdx.y);
    if (chunk.rows <= 0) return;

    const LanePart weight = LanePart::load(given.norm, lane_id());
    LanePart outputs[WARP_ROWS] = {}, z[WARP_ROWS] = {};
#pragma unroll
    for (int i = 0; i < WARP_ROWS; ++i) {
        if (first + i >= chunk.rows) continue;
        outputs[i] = LanePart::load(result_of(given, chunk.first_row + first + i, head), lane_id());
        z[i] = LanePart::load(z_of(given, chunk.first_row + first + i, head), lane_id());
    }
#pragma unroll
    for (int i = 0; i < WARP_ROWS; ++i) {
        const LanePart result = norm_and_gate(outputs[i], output_gate(weight, z[i]), given.epsilon);
        if (first + i < chunk.rows) result.store(result_of(given, chunk.first_row + first + i, head), lane_id());
    }
    if (chunk.offset == 0) complete_slot(given, prefill, prefill.rows, prefill.slot);
    if (chunk.offset + CHUNK == prefill.snapshot_rows) {
        complete_slot(given, prefill, prefill.snapshot_rows, prefill.snapshot_slot);
    }
}
