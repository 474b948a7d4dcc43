// The whole rule for entries of one row. A block has one value head of one entry, with its state in registers.
//
// A team of 8 lanes holds all the keys of a value, in quads, so that each of its loads is one cache line:
//
//     keys   0-3  4-7  ...  28-31 | 32-35  ...  60-63 | ...
//     lane    0    1   ...    7   |   0    ...    7   | ...
#include "rule.cuh"

constexpr int QUAD = 4;
constexpr int TEAM = 8;
constexpr int TEAMS = STEP_THREADS / TEAM;
constexpr int TEAM_VALUES = HEAD_DIM / TEAMS;
constexpr int LANE_QUADS = HEAD_DIM / (TEAM * QUAD);
constexpr int LINE_VALUES = 32;  // in a line of the cache
constexpr int STATE_LINES = HEAD_DIM * HEAD_DIM / LINE_VALUES;
using Quad = Vector<float, QUAD>;

enum Part { QUERY, KEY, VALUE, PARTS };
static_assert(STEP_THREADS >= PARTS * HEAD_DIM);

struct alignas(Quad) Shared {
    float convolved[PARTS][HEAD_DIM];
    float output[HEAD_DIM];
};

DEVICE int own_value(int index) { return index * TEAMS + threadIdx.x / TEAM; }
DEVICE int own_quad(int index) { return index * TEAM + threadIdx.x % TEAM; }

// The threads that are left over repeat the values' work.
DEVICE int own_part() { return min(int(threadIdx.x / HEAD_DIM), int(VALUE)); }

DEVICE int own_channel(int head) {
    const int part = own_part();
    const int first = part == QUERY ? query_channel(head) : part == KEY ? key_channel(head) : value_channel(head);
    return first + threadIdx.x % HEAD_DIM;
}

DEVICE float team_sum(float value) {
#pragma unroll
    for (int distance = TEAM / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// The table cannot be read yet, so this guesses that entry i has slot i. A wrong guess only wastes the traffic.
DEVICE void prefetch_for(const DeltaParameters& given, int index, int head) {
    const int channel = own_channel(head);
    const Slot& slot = slot_at(given, index);
    prefetch_to_l2(given.convolution + channel * TAPS);
    if (threadIdx.x < STATE_LINES) prefetch_to_l2(slot.states[head][0] + threadIdx.x * LINE_VALUES);
    if (lane_id() < TAPS) prefetch_to_l2(&slot.ring[lane_id()][channel]);
    if (threadIdx.x < LANE_VALUES) prefetch_to_l2(given.norm + threadIdx.x * LINE_VALUES);
    if (threadIdx.x == 0) {
        prefetch_to_l2(given.table);
        prefetch_to_l2(given.dt_bias + head);
        prefetch_to_l2(given.decay + head);
    }
}

// One channel of the convolution.
struct Window {
    float inputs[TAPS], weights[TAPS];

    DEVICE Window(const DeltaParameters& given, const Entry& entry, int channel) {
        inputs[HISTORY] = mixed_row(given, entry.first_row)[channel];
#pragma unroll
        for (int tap = 0; tap < HISTORY; ++tap) {
            const int position = entry.start - HISTORY + tap;
            inputs[tap] = position < 0 ? 0 : slot_at(given, entry.slot).row_at(position)[channel];
        }
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) weights[tap] = given.convolution[channel * TAPS + tap];
    }

    DEVICE float convolved() const {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) sum = fmaf(inputs[tap], weights[tap], sum);
        return silu(sum);
    }
};

// A lane's part of a vector that runs along the keys.
struct Strip {
    Quad quads[LANE_QUADS];

    static DEVICE Strip load(const float* first) {
        Strip strip;
#pragma unroll
        for (int i = 0; i < LANE_QUADS; ++i) strip.quads[i] = Quad::load(first, own_quad(i));
        return strip;
    }

    DEVICE void store(float* first) const {
#pragma unroll
        for (int i = 0; i < LANE_QUADS; ++i) quads[i].store(first, own_quad(i));
    }

    DEVICE float times(const Strip& other) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < LANE_QUADS; ++i) sum += dot(quads[i], other.quads[i]);
        return team_sum(sum);
    }

    DEVICE void scale_and_add(float scale, float weight, const Strip& other) {
#pragma unroll
        for (int i = 0; i < LANE_QUADS; ++i) {
#pragma unroll
            for (int j = 0; j < QUAD; ++j) quads[i][j] = fmaf(weight, other.quads[i][j], scale * quads[i][j]);
        }
    }
};

DEVICE void update(Strip (&state)[TEAM_VALUES], const Shared& shared, float decay, float beta, float epsilon) {
    const Strip key = Strip::load(shared.convolved[KEY]);
    const float to_unit = reciprocal_root(key.times(key) + epsilon);
#pragma unroll
    for (int i = 0; i < TEAM_VALUES; ++i) {
        const float recalled = state[i].times(key) * to_unit * decay;
        const float delta = (shared.convolved[VALUE][own_value(i)] - recalled) * beta;
        state[i].scale_and_add(decay, delta * to_unit, key);
    }
}

DEVICE void answer(const Strip (&state)[TEAM_VALUES], Shared& shared, float epsilon) {
    const Strip query = Strip::load(shared.convolved[QUERY]);
    const float factor = reciprocal_root(query.times(query) + epsilon) * query_scale();
#pragma unroll
    for (int i = 0; i < TEAM_VALUES; ++i) {
        const float output = state[i].times(query) * factor;
        if (threadIdx.x % TEAM == 0) shared.output[own_value(i)] = output;
    }
}

extern "C" __global__ void __launch_bounds__(STEP_THREADS, 2) delta_step(const DeltaParameters given) {
    __shared__ Shared shared;
    const int head = blockIdx.x, channel = own_channel(head);
    if (blockIdx.y < given.guessed_slots) prefetch_for(given, blockIdx.y, head);
    take_turn();
    const Entry entry = entry_at(given, blockIdx.y);
    if (entry.rows == 0) return;

    // All loads are issued before any is used, and the small ones first.
    Slot& slot = slot_at(given, entry.slot);
    const Window window(given, entry, channel);
    const Gates gates(given, entry.first_row, head);
    const bool finishes = threadIdx.x < WARP;
    LanePart z = {}, weight = {};
    if (finishes) z = LanePart::load(z_of(given, entry.first_row, head), lane_id());
    if (finishes) weight = LanePart::load(given.norm, lane_id());
    Strip state[TEAM_VALUES] = {};
    if (entry.start > 0) {
#pragma unroll
        for (int i = 0; i < TEAM_VALUES; ++i) state[i] = Strip::load(slot.states[head][own_value(i)]);
    }

    if (threadIdx.x < PARTS * HEAD_DIM) {
        shared.convolved[own_part()][threadIdx.x % HEAD_DIM] = window.convolved();
        if (own_part() == VALUE || head < KEY_HEADS) slot.row_at(entry.start)[channel] = window.inputs[HISTORY];
    }
    const float decay = gates.decay(), beta = gates.beta();
    __syncthreads();

    update(state, shared, decay, beta, given.epsilon);
#pragma unroll
    for (int i = 0; i < TEAM_VALUES; ++i) state[i].store(slot.states[head][own_value(i)]);
    answer(state, shared, given.epsilon);
    __syncthreads();

    if (finishes) {
        const LanePart result = norm_and_gate(LanePart::load(shared.output, lane_id()), weight, z, given.epsilon);
        result.store(result_of(given, entry.first_row, head), lane_id());
    }
}
