// What step.cu and verify.cu share, so that a row has the same bits in both. A block has one value head of one decoding
// entry, with its state in registers.
//
// A team of 8 lanes holds all the keys of a value, in quads, so that each of its loads is one cache line:
//
//     keys   0-3  4-7  ...  28-31 | 32-35  ...  60-63 | ...
//     lane    0    1   ...    7   |   0    ...    7   | ...
#pragma once
#include "rule.cuh"

constexpr int QUAD = 4;
constexpr int TEAM = 8;
constexpr int TEAMS = DECODE_THREADS / TEAM;
constexpr int TEAM_VALUES = HEAD_DIM / TEAMS;
constexpr int LANE_QUADS = HEAD_DIM / (TEAM * QUAD);
using Quad = Vector<float, QUAD>;

// A thread has one channel of a part. Those that are spare repeat the values' loads.
enum Part { QUERY, KEY, VALUE, SPARE };
constexpr int PARTS = DECODE_THREADS / HEAD_DIM;
static_assert(PARTS > SPARE);

DEVICE int own_value(int index) { return index * TEAMS + threadIdx.x / TEAM; }
DEVICE int own_quad(int index) { return index * TEAM + threadIdx.x % TEAM; }

DEVICE int own_part() { return threadIdx.x / HEAD_DIM; }
DEVICE int own_element() { return threadIdx.x % HEAD_DIM; }

DEVICE int own_channel(int head) {
    const int part = own_part(), key_head = key_head_of(head);
    const int shared = part == QUERY ? query_channel(key_head) : key_channel(key_head);
    return (part < VALUE ? shared : value_channel(head)) + own_element();
}

// Value heads share the channels of queries and keys, which only the first of them writes to the ring.
DEVICE bool keeps_channel(int head) { return own_part() == VALUE || (own_part() < VALUE && leads_group(head)); }

DEVICE float team_sum(float value) {
#pragma unroll
    for (int distance = TEAM / 2; distance; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <typename T>
DEVICE void prefetch_whole(const T& object) {
    constexpr int LINES = sizeof(T) / LINE_BYTES;
    static_assert(LINES <= DECODE_THREADS);
    if (threadIdx.x < LINES) prefetch_to_l2(reinterpret_cast<const u8*>(&object) + threadIdx.x * LINE_BYTES);
}

// The table cannot be read yet, so this takes a guess at the slot. A wrong one only wastes the traffic.
DEVICE void prefetch_for(const DeltaParameters& given, const Slot& slot, int head) {
    const int channel = own_channel(head);
    prefetch_to_l2(given.convolution + channel * TAPS);
    prefetch_whole(slot.states[head]);
    if (lane_id() < RING_ROWS) prefetch_to_l2(&slot.ring[lane_id()][channel]);
    prefetch_whole(*reinterpret_cast<const float(*)[HEAD_DIM]>(given.norm));
    if (threadIdx.x == 0) {
        prefetch_to_l2(given.table);
        prefetch_to_l2(given.dt_bias + head);
        prefetch_to_l2(given.decay + head);
    }
}

// One channel of the convolution, for an entry of up to ROWS rows.
template <int ROWS>
class Window {
public:
    DEVICE Window(const DeltaParameters& given, const Entry& entry, Slot& slot, int channel) : channel(channel) {
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            inputs[HISTORY + row] = mixed_row(given, row == 0 ? entry.first_row : entry.readable_row(row))[channel];
        }
#pragma unroll
        for (int tap = 0; tap < HISTORY; ++tap) {
            const int position = entry.start - HISTORY + tap;
            inputs[tap] = position < 0 ? 0 : slot.row_at(position)[channel];
        }
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) weights[tap] = given.convolution[channel * TAPS + tap];
    }

    DEVICE float convolved(int row) const {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) sum = fmaf(inputs[row + tap], weights[tap], sum);
        return silu(sum);
    }

    // All ROWS go to the ring. Those past the entry's end lie where the sequence writes again before it reads.
    DEVICE void keep(Slot& slot, int start) const {
        if (start == 0) slot.clear_ring(channel);
#pragma unroll
        for (int row = 0; row < ROWS; ++row) slot.row_at(start + row)[channel] = inputs[HISTORY + row];
    }

private:
    const int channel;
    float inputs[HISTORY + ROWS], weights[TAPS];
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
        float sum = dot(quads[0], other.quads[0]);
#pragma unroll
        for (int i = 1; i < LANE_QUADS; ++i) sum += dot(quads[i], other.quads[i]);
        return team_sum(sum);
    }

    // The factor that gives it unit length.
    DEVICE float to_unit(float epsilon) const { return reciprocal_root(times(*this) + epsilon); }

    DEVICE void scale_and_add(float scale, float weight, const Strip& other) {
#pragma unroll
        for (int i = 0; i < LANE_QUADS; ++i) {
#pragma unroll
            for (int j = 0; j < QUAD; ++j) quads[i][j] = fmaf(weight, other.quads[i][j], scale * quads[i][j]);
        }
    }
};

// A team's part of a vector that runs along the values.
struct TeamPart {
    float items[TEAM_VALUES];

    static DEVICE TeamPart load(const float* first) {
        TeamPart part;
#pragma unroll
        for (int i = 0; i < TEAM_VALUES; ++i) part.items[i] = first[own_value(i)];
        return part;
    }

    DEVICE void store(float* first) const {
#pragma unroll
        for (int i = 0; i < TEAM_VALUES; ++i) {
            if (threadIdx.x % TEAM == 0) first[own_value(i)] = items[i];
        }
    }
};

// A row's numbers for one head, beside its vectors.
struct alignas(Quad) Factors {
    float key_to_unit, decay, beta;
};

// A lane's part of a head's state.
class State {
public:
    DEVICE State(const Slot& slot, int head, int start) {
        if (start == 0) return;
#pragma unroll
        for (int i = 0; i < TEAM_VALUES; ++i) strips[i] = Strip::load(slot.states[head][own_value(i)]);
    }

    DEVICE void store(Slot& slot, int head) const {
#pragma unroll
        for (int i = 0; i < TEAM_VALUES; ++i) strips[i].store(slot.states[head][own_value(i)]);
    }

    // Takes in a row, and gives its corrections.
    DEVICE TeamPart update(const Strip& key, const TeamPart& values, const Factors& factors) {
        TeamPart corrections;
#pragma unroll
        for (int i = 0; i < TEAM_VALUES; ++i) {
            const float missed = fmaf(strips[i].times(key), -factors.key_to_unit * factors.decay, values.items[i]);
            corrections.items[i] = missed * (factors.beta * factors.key_to_unit);
        }
        correct(key, corrections, factors.decay);
        return corrections;
    }

    DEVICE void replay(const Journal& journal, int drafts) {
#pragma unroll 1
        for (int i = 0; i < drafts; ++i) {
            correct(Strip::load(journal.keys[i]), TeamPart::load(journal.corrections[i]), journal.decays[i]);
        }
    }

    DEVICE TeamPart answer(const Strip& query, float query_to_unit) const {
        TeamPart outputs;
#pragma unroll
        for (int i = 0; i < TEAM_VALUES; ++i) {
            outputs.items[i] = strips[i].times(query) * (query_to_unit * query_scale());
        }
        return outputs;
    }

private:
    DEVICE void correct(const Strip& key, const TeamPart& corrections, float decay) {
#pragma unroll
        for (int i = 0; i < TEAM_VALUES; ++i) strips[i].scale_and_add(decay, corrections.items[i], key);
    }

    Strip strips[TEAM_VALUES] = {};
};
