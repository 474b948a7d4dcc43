// Hashed n-gram embeddings. qdequant/models/layers/ngrams.py says what they compute.
#include "row.cuh"

constexpr int WIDTH = STREAMS * HIDDEN_SIZE;
constexpr int HASHES = (NGRAM - 1) * HASHES_PER_NGRAM;
constexpr int NO_ENTRY = -1;

// What a sequence keeps of its last positions, each at `position % RING_ROWS`. Drafts overwrite none that is needed.
struct Ring {
    float inputs[RING_ROWS][WIDTH];  // of the convolution
    int tokens[RING_ROWS];
};

DEVICE Ring& ring_of(const NgramParameters& given, int slot) {
    return *reinterpret_cast<Ring*>(given.slots + given.layer_offset + i64(slot) * given.slot_stride);
}

// A sequence's positions, of which those from `entry.start` on are rows of the step, and the earlier ones in its ring.
struct Sequence {
    const NgramParameters& given;
    Entry entry;

    DEVICE int row_at(int position) const { return entry.first_row + position - entry.start; }

    DEVICE int token(int position) const {
        if (position < 0) return given.end_token;
        if (position < entry.start) return ring_of(given, entry.slot).tokens[position % RING_ROWS];
        return given.tokens[row_at(position)];
    }

    // That of the block's stream.
    DEVICE Row input(int position) const {
        const int first = blockIdx.y * HIDDEN_SIZE;
        if (position < 0) return Row();
        if (position < entry.start) return Row(ring_of(given, entry.slot).inputs[position % RING_ROWS] + first);
        return Row(given.inputs + i64(row_at(position)) * WIDTH + first);
    }

    DEVICE void keep(int begin, int end, Ring& ring) const {
        for (int position = begin; position < end; ++position) {
            const int at = (position + RING_ROWS) % RING_ROWS;
            input(position).store(ring.inputs[at] + blockIdx.y * HIDDEN_SIZE);
            if (threadIdx.x == 0 && blockIdx.y == 0) ring.tokens[at] = token(position);
        }
    }
};

// Whole warps call it. Rows of padding have none.
DEVICE int entry_of_row(const NgramParameters& given, int row) {
    int found = NO_ENTRY;
    for (int i = lane_id(); i < given.num_entries; i += WARP) {
        if (u32(row - given.entries[i].first_row) < given.entries[i].rows) found = i;
    }
    return warp_reduce(found, [](int a, int b) { return max(a, b); });
}

// The tokens before an end token count as that too.
DEVICE u64 hash_of(const Sequence& sequence, int position, int length) {
    const NgramParameters& given = sequence.given;
    u64 hash = sequence.token(position) * given.multipliers[0];
    bool has_ended = false;
    for (int back = 1; back < length; ++back) {
        const int token = has_ended ? given.end_token : sequence.token(position - back);
        has_ended = token == given.end_token;
        hash ^= token * given.multipliers[back];
    }
    return hash;
}

// A block to a row. The hashes of one length differ only in their modulus, and each has its own rows of the table.
extern "C" __global__ void __launch_bounds__(THREADS) hash_ngrams(const NgramParameters given) {
    take_turn();
    const int row = blockIdx.x, index = entry_of_row(given, row);
    for (int i = threadIdx.x; i < HASHES; i += THREADS) {
        u64 hash = 0;
        if (index != NO_ENTRY) {
            const Entry entry = given.entries[index];
            hash = hash_of({given, entry}, entry.start + row - entry.first_row, 2 + i / HASHES_PER_NGRAM);
        }
        given.ids[row * HASHES + i] = given.first_ids[i] + hash % given.moduli[i];
    }
}

DEVICE Row normalized(Row row, const float* weights, float epsilon) {
    row.normalize(Row(weights + blockIdx.y * HIDDEN_SIZE), epsilon);
    return row;
}

// From here on, the grid's y counts the streams. A stream takes the value as far as it agrees with its key.
extern "C" __global__ void __launch_bounds__(THREADS) gate_ngrams(const NgramParameters given) {
    constexpr float LEAST_AGREEMENT = 1e-6f;
    take_turn();
    const u64 row = blockIdx.x, own = row * STREAMS + blockIdx.y;
    Row stream = Row::load(given.streams, false, own), gated;
    const Row key(given.keys + row * given.key_stride + blockIdx.y * HIDDEN_SIZE);
    const Row query = normalized(stream, given.query_norm, given.epsilon);
    const float agreement = normalized(key, given.key_norm, given.epsilon).dot(query) * reciprocal_root(HIDDEN_SIZE);
    const float root = agreement * reciprocal_root(fmaxf(fabsf(agreement), LEAST_AGREEMENT));
    gated.add(Row(given.values + row * given.value_stride), sigmoid(root));
    stream.add(gated, 1);
    stream.store(given.streams, false, own);
    normalized(gated, given.input_norm, given.epsilon).store(given.inputs, false, own);
}

// The taps lie NGRAM positions apart, with the last on the row itself.
extern "C" __global__ void __launch_bounds__(THREADS) convolve_ngrams(const NgramParameters given) {
    take_turn();
    const int row = blockIdx.x, index = entry_of_row(given, row);
    if (index == NO_ENTRY) return;
    const Sequence sequence = {given, given.entries[index]};
    const int position = sequence.entry.start + row - sequence.entry.first_row;
    Row sum;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
        Row input = sequence.input(position - (TAPS - 1 - tap) * NGRAM);
        input.weigh(Row(given.taps + tap * WIDTH + blockIdx.y * HIDDEN_SIZE), 1);
        sum.add(input, 1);
    }
    Row stream = Row::load(given.streams, false, u64(row) * STREAMS + blockIdx.y);
    stream.update(sum, [](float value, float convolved) { return value + silu(convolved); });
    stream.store(given.streams, false, u64(row) * STREAMS + blockIdx.y);
}

// The grid's x counts the entries. A new sequence writes its whole ring, since a draft model may skip steps, and then
// reads rows that must be finite.
extern "C" __global__ void __launch_bounds__(THREADS) keep_ngrams(const NgramParameters given) {
    take_turn();
    const Sequence sequence = {given, given.entries[blockIdx.x]};
    const Entry& entry = sequence.entry;
    if (entry.rows == 0) return;
    const int end = entry.start + entry.rows, snapshot_end = entry.start + entry.snapshot_rows;
    if (entry.snapshot_rows) sequence.keep(snapshot_end - RING_ROWS, snapshot_end, ring_of(given, entry.snapshot_slot));
    sequence.keep(entry.start ? max(end - RING_ROWS, entry.start) : end - RING_ROWS, end, ring_of(given, entry.slot));
}
