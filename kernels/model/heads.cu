// From the projections of q, k and v to float16 heads: the norms of q and k, and RoPE. A warp takes one head.
//
// A lane's share is two runs of two channels, which hold two of the pairs that RoPE turns:
//
//     neighbours         | a0 a1 b0 b1 | a0 a1 b0 b1 | ...       (a0, a1) and (b0, b1) turn
//     halves             | a0 a1 | a0 a1 | ... | b0 b1 | b0 b1 | ...       (a0, b0) and (a1, b1) turn
//
// The channels from TURNED on lie as neighbours, and stay as they are.
#include "math.cuh"

constexpr int SHARES = HEAD_DIM / 4;
constexpr int LANE_SHARES = (SHARES + WARP - 1) / WARP;
constexpr float RADIANS_PER_UNIT = 6.283185307f / 4294967296.0f;

template <typename Visit>
DEVICE void for_own_shares(Visit visit) {
#pragma unroll
    for (int i = 0; i < LANE_SHARES; ++i) {
        const int number = i * WARP + lane_id();
        if (SHARES % WARP == 0 || number < SHARES) visit(i, number);
    }
}

DEVICE bool is_turned(int number) { return number < TURNED / 4; }

// Where a share's runs begin.
DEVICE int2 runs_of(int number) {
    if (BY_HALVES && is_turned(number)) return {2 * number, TURNED / 2 + 2 * number};
    return {4 * number, 4 * number + 2};
}

// An angle counts 2^32 to the circle, so it wraps for free and is as exact at a late position as at an early one.
DEVICE void turn(float& x, float& y, u32 angle, float magnitude) {
    const float radians = int(angle) * RADIANS_PER_UNIT;
    const float cosine = __cosf(radians) * magnitude, sine = __sinf(radians) * magnitude, old_x = x;
    x = old_x * cosine - y * sine;
    y = old_x * sine + y * cosine;
}

struct Head {
    float2 a[LANE_SHARES], b[LANE_SHARES];

    DEVICE explicit Head(const float* values) {
        for_own_shares([&](int i, int number) {
            a[i] = *reinterpret_cast<const float2*>(values + runs_of(number).x);
            b[i] = *reinterpret_cast<const float2*>(values + runs_of(number).y);
        });
    }

    DEVICE void normalize(const Head& weight, float epsilon) {
        float squares = 0;
        for_own_shares([&](int i, int) {
            squares += a[i].x * a[i].x + a[i].y * a[i].y + b[i].x * b[i].x + b[i].y * b[i].y;
        });
        const float factor = reciprocal_root(warp_sum(squares) * (1.0f / HEAD_DIM) + epsilon);
        for_own_shares([&](int i, int) {
            a[i] = {a[i].x * factor * weight.a[i].x, a[i].y * factor * weight.a[i].y};
            b[i] = {b[i].x * factor * weight.b[i].x, b[i].y * factor * weight.b[i].y};
        });
    }

    DEVICE void rotate(const uint2 (&angles)[LANE_SHARES], float magnitude) {
        for_own_shares([&](int i, int number) {
            if (!is_turned(number)) return;
            turn(a[i].x, BY_HALVES ? b[i].x : a[i].y, angles[i].x, magnitude);
            turn(BY_HALVES ? a[i].y : b[i].x, b[i].y, angles[i].y, magnitude);
        });
    }

    DEVICE void store(u16* halves) const {
        for_own_shares([&](int i, int number) {
            *reinterpret_cast<Half2*>(halves + runs_of(number).x) = pack_halves(a[i].x, a[i].y);
            *reinterpret_cast<Half2*>(halves + runs_of(number).y) = pack_halves(b[i].x, b[i].y);
        });
    }
};

DEVICE const float* head_of(const Strided& array, u32 row, u32 head) {
    return static_cast<const float*>(array.data) + u64(row) * array.row_stride + head * array.head_stride;
}

extern "C" __global__ void __launch_bounds__(THREADS) prepare_heads(const HeadParameters given) {
    const u32 row = blockIdx.x, number = blockIdx.y * (THREADS / WARP) + threadIdx.x / WARP;
    const u32 first_key = given.heads, first_value = first_key + given.kv_heads, count = first_value + given.kv_heads;
    const bool is_query = number < first_key, is_value = number >= first_value;
    const float* norm = is_query ? given.q_norm : given.k_norm;
    if (row == 0 && norm) for_own_shares([&](int, int share) { prefetch_to_l2(norm + 4 * share); });
    take_turn();
    if (number >= count) return;

    Head head(is_query   ? head_of(given.q, row, number)
              : is_value ? head_of(given.v, row, number - first_value)
                         : head_of(given.k, row, number - first_key));
    if (!is_value) {
        const u32 position = given.positions[row];
        uint2 angles[LANE_SHARES];
        for_own_shares([&](int i, int share) {
            const uint2 steps = reinterpret_cast<const uint2*>(given.frequencies)[is_turned(share) ? share : 0];
            angles[i] = {steps.x * position, steps.y * position};
        });
        if (norm) head.normalize(Head(norm), given.epsilon);
        head.rotate(angles, given.magnitude);
    }
    head.store(given.out + (u64(row) * count + number) * HEAD_DIM);
}
