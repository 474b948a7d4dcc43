// What the kernels of the gated delta rule share: the table, a slot's memory, the gates and the last norm.
#pragma once
#include "../math.cuh"

constexpr int CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * HEAD_DIM;
constexpr int RESULT_WIDTH = VALUE_HEADS * HEAD_DIM;
constexpr int HISTORY = TAPS - 1;  // the earlier rows that the convolution sees

DEVICE int warp_id() { return uniform(threadIdx.x / WARP); }

// The first channels that a value head reads.
DEVICE int query_channel(int head) { return head % KEY_HEADS * HEAD_DIM; }
DEVICE int key_channel(int head) { return (KEY_HEADS + head % KEY_HEADS) * HEAD_DIM; }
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
};

DEVICE Entry entry_at(const DeltaParameters& given, int index) {
    return reinterpret_cast<const Entry*>(given.table)[index];
}

struct Slot {
    float states[VALUE_HEADS][HEAD_DIM][HEAD_DIM];  // by head, value and key
    // The convolution's inputs by position. With a place to spare, a step's row overwrites none that the step reads.
    float ring[TAPS][CHANNELS];

    DEVICE float* row_at(u32 position) { return ring[position % TAPS]; }
};
static_assert(sizeof(Slot) == SLOT_VALUES * sizeof(float));

// The layer's part of a slot.
DEVICE Slot& slot_at(const DeltaParameters& given, int index) {
    return static_cast<Slot*>(given.slots)[index * given.layers + given.layer];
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

DEVICE LanePart norm_and_gate(LanePart output, const LanePart& weight, const LanePart& z, float epsilon) {
    const float factor = reciprocal_root(warp_sum(dot(output, output)) * (1.0f / HEAD_DIM) + epsilon);
#pragma unroll
    for (int i = 0; i < LANE_VALUES; ++i) output[i] *= factor * weight[i] * silu(z[i]);
    return output;
}
