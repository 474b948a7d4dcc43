// What the kernels of the gated delta rule share: the table, a slot's memory, the gates and the last norm.
#pragma once
#include "../math.cuh"

constexpr int CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_DIM;
constexpr int RESULT_WIDTH = VALUE_HEADS * HEAD_DIM;
constexpr int HISTORY = TAPS - 1;  // the earlier rows that the convolution sees
constexpr int RING_ROWS = TAPS + MAX_DRAFTS;
constexpr bool HAS_JOURNALS = MAX_DRAFTS > 0;

DEVICE int warp_id() { return uniform(threadIdx.x / WARP); }

// A key head serves a group of value heads. With two key heads, a and b, the value heads lie like this:
//
//     HAS_GROUPED_HEADS    a a b b
//     otherwise            a b a b
constexpr int GROUP = VALUE_HEADS / KEY_HEADS;
DEVICE int key_head_of(int head) { return HAS_GROUPED_HEADS ? head / GROUP : head % KEY_HEADS; }
DEVICE bool leads_group(int head) { return HAS_GROUPED_HEADS ? head % GROUP == 0 : head < KEY_HEADS; }
DEVICE int value_head_of(int key_head, int member) {
    return HAS_GROUPED_HEADS ? key_head * GROUP + member : member * KEY_HEADS + key_head;
}

// The first channel of a head.
DEVICE int query_channel(int key_head) { return key_head * HEAD_DIM; }
DEVICE int key_channel(int key_head) { return (KEY_HEADS + key_head) * HEAD_DIM; }
DEVICE int value_channel(int head) { return (2 * KEY_HEADS + head) * HEAD_DIM; }

// Neighbours that move in one access.
template <typename T, int N>
struct alignas(N * sizeof(T)) Vector {
    T items[N];

    DEVICE T& operator[](int i) { return items[i]; }
    DEVICE T operator[](int i) const { return items[i]; }

    static DEVICE Vector load(const T* first, int index) { return reinterpret_cast<const Vector*>(first)[index]; }
    DEVICE void store(T* first, int index) const { reinterpret_cast<Vector*>(first)[index] = *this; }
};

template <int N>
DEVICE float dot(const Vector<float, N>& a, const Vector<float, N>& b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) sum = fmaf(a[i], b[i], sum);
    return sum;
}

// A lane's part of one head of one row, where a warp holds all of it.
constexpr int LANE_VALUES = HEAD_DIM / WARP;
using LanePart = Vector<float, LANE_VALUES>;

// qdequant/models/layers/delta_rule.py describes the fields.
struct alignas(8) Entry {
    int first_row, rows, slot, start, snapshot_rows, snapshot_slot;

    // The last row stands in for those past the end, so that loads need no guard.
    DEVICE int readable_row(int index) const { return first_row + min(index, rows - 1); }
};

DEVICE Entry entry_at(const DeltaParameters& given, int index) {
    return reinterpret_cast<const Entry*>(given.table)[index];
}

// The position of a stored state, and how many drafts that follow it are in the journal.
struct alignas(8) Span {
    int position, drafts;

    // A new sequence has accepted none. Nor has one that skipped steps, which goes on from its stale state.
    DEVICE int accepted(int start) const {
        const u32 behind = u32(start) - u32(position);
        return start > 0 && behind <= min(u32(drafts), u32(MAX_DRAFTS)) ? behind : 0;
    }
};

// What the last step's drafts would do to a head's state: state = decay * state + corrections x key, for each in turn.
// The next step replays those that were accepted. Every value head has its own, so that only one block touches it.
struct alignas(LINE_BYTES) Journal {
    static constexpr int ROWS = HAS_JOURNALS ? MAX_DRAFTS : 1;  // C++ has no empty arrays
    float keys[ROWS][HEAD_DIM], corrections[ROWS][HEAD_DIM], decays[ROWS];
    Span span;
};

// The heads' journals follow it, if there can be drafts.
struct Slot {
    float states[VALUE_HEADS][HEAD_DIM][HEAD_DIM];  // by head, value and key
    // The convolution's inputs by position. A step's rows overwrite none that any of its blocks reads.
    float ring[RING_ROWS][CHANNELS];

    DEVICE float* row_at(u32 position) { return ring[position % RING_ROWS]; }

    DEVICE Journal& journal(int head) { return reinterpret_cast<Journal*>(this + 1)[head]; }

    DEVICE void mark(int head, Span span) {
        if constexpr (HAS_JOURNALS) journal(head).span = span;
    }

    // For a slot's new sequence. If a draft model skips steps, it reads rows that it never wrote, which must be finite.
    DEVICE void clear_ring(int channel) {
        if constexpr (HAS_JOURNALS) {
#pragma unroll 1
            for (auto& row : ring) row[channel] = 0;
        }
    }
};
static_assert(sizeof(Slot) + HAS_JOURNALS * VALUE_HEADS * sizeof(Journal) == SLOT_VALUES * sizeof(float));

// The layer's part of a slot.
DEVICE Slot& slot_at(const DeltaParameters& given, int index) {
    return *reinterpret_cast<Slot*>(given.slots + given.layer_offset + i64(index) * given.slot_stride);
}

DEVICE const float* mixed_row(const DeltaParameters& given, int row) {
    return given.mixed + i64(row) * given.mixed_stride;
}

DEVICE const float* z_of(const DeltaParameters& given, int row, int head) {
    return given.z + i64(row) * given.z_stride + head * HEAD_DIM;
}

DEVICE float* result_of(const DeltaParameters& given, int row, int head) {
    return given.result + i64(row) * RESULT_WIDTH + head * HEAD_DIM;
}

// The logarithm's error is absolute, and would swamp the slow decays. They take its series.
DEVICE float softplus(float x) {
    constexpr float SERIES_BELOW = 1.0f / 64;
    const float small = exponential(-fabsf(x));
    const float series = small * (1 - small * (1.0f / 2 - small * (1.0f / 3)));
    return fmaxf(x, 0) + (small < SERIES_BELOW ? series : logarithm(1 + small));
}

// One row's, for one head. Making them only loads, so that the wait comes where they are used.
class Gates {
public:
    DEVICE Gates(const DeltaParameters& given, int row, int head)
        : beta_input(given.beta[i64(row) * given.beta_stride + head]),
          alpha(given.alpha[i64(row) * given.alpha_stride + head]),
          bias(given.dt_bias[head]),
          rate(given.decay[head]) {}

    DEVICE float beta() const { return sigmoid(beta_input); }

    // The factor on the state.
    DEVICE float decay() const { return exponential(softplus(alpha + bias) * rate); }

private:
    const float beta_input, alpha, bias, rate;
};

DEVICE float query_scale() { return reciprocal_root(HEAD_DIM); }

// The factor on an output after its norm.
DEVICE float output_gate(float weight, float z) { return weight * (HAS_SIGMOID_GATE ? sigmoid(z) : silu(z)); }

DEVICE LanePart output_gate(LanePart weight, const LanePart& z) {
#pragma unroll
    for (int i = 0; i < LANE_VALUES; ++i) weight[i] = output_gate(weight[i], z[i]);
    return weight;
}

DEVICE LanePart norm_and_gate(LanePart output, const LanePart& gate, float epsilon) {
    const float factor = reciprocal_root(warp_sum(dot(output, output)) * (1.0f / HEAD_DIM) + epsilon);
#pragma unroll
    for (int i = 0; i < LANE_VALUES; ++i) output[i] *= factor * gate[i];
    return output;
}
