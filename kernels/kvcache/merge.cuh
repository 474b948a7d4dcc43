// From partial results to output rows: first across a block's teams, then across the blocks that share a column.
// The order of every sum is fixed, so the bits do not depend on which block finishes last.
#pragma once
#include "octets.cuh"
#include "softmax.cuh"

using TeamPartials = Partial[TEAMS][COLUMNS];

// A prompt's block has many rows to load and store, and a decoding block few.
constexpr int ROW_OCTETS = PROMPTS ? BULK_OCTETS : 1;

// Shares `count` columns among the block, and calls `visit(column, spread, is_real)` for this thread's parts. Whole
// warps call it, so that it may shuffle: lanes past the end repeat the last column, and must not store.
template <int N, typename Visit>
DEVICE void for_each_column(int count, Visit visit) {
    constexpr int ROW_LANES = Spread<N>::ROW_LANES;
    for (u32 index = threadIdx.x; index - lane_id() < count * ROW_LANES; index += THREADS) {
        const int column = index / ROW_LANES;
        visit(min(column, count - 1), Spread<N>(index % ROW_LANES), column < count);
    }
}

// One octet of a partial.
struct Slice {
    Octet sums = {};
    float reference = NO_SCORE, weight = 0.0f;

    // A published partial must not come from this multiprocessor's L1 cache. Without that cache, a warp has to load
    // whole sectors, so the sums are published with all the octets' first quads before their second ones.
    template <bool PUBLISHED>
    static DEVICE int quad_index(int octet, int which) {
        return PUBLISHED ? which * OCTETS + octet : 2 * octet + which;
    }

    template <bool PUBLISHED>
    static DEVICE Slice load(const Partial& partial, int octet) {
        const auto quad = [&](int which) {
            const float4* from = reinterpret_cast<const float4*>(partial.sums) + quad_index<PUBLISHED>(octet, which);
            return PUBLISHED ? __ldcg(from) : *from;
        };
        const auto* ends = reinterpret_cast<const float2*>(&partial.reference);
        const float4 low = quad(0), high = quad(1);
        const float2 totals = PUBLISHED ? __ldcg(ends) : *ends;
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, totals.x, totals.y};
    }

    template <bool PUBLISHED>
    DEVICE void store(Partial& partial, int octet) const {
        auto* quads = reinterpret_cast<float4*>(partial.sums);
        quads[quad_index<PUBLISHED>(octet, 0)] = {sums[0], sums[1], sums[2], sums[3]};
        quads[quad_index<PUBLISHED>(octet, 1)] = {sums[4], sums[5], sums[6], sums[7]};
        if (octet == 0) partial.reference = reference, partial.weight = weight;
    }

    template <int N>
    static DEVICE Slice merge(const Slice (&slices)[N]) {
        if constexpr (N == 1) return slices[0];
        Slice merged;
#pragma unroll
        for (const Slice& slice : slices) merged.reference = fmaxf(merged.reference, slice.reference);
#pragma unroll
        for (const Slice& slice : slices) {
            const float factor = power_of_two(slice.reference - merged.reference);
            merged.weight = fmaf(slice.weight, factor, merged.weight);
#pragma unroll
            for (int j = 0; j < OCTET; ++j) merged.sums[j] = fmaf(slice.sums[j], factor, merged.sums[j]);
        }
        return merged;
    }
};

DEVICE Slice merge_teams(const TeamPartials& partials, int teams, int column, int octet) {
    Slice slices[TEAMS];
#pragma unroll
    for (int team = 0; team < TEAMS; ++team) {
        if (team == 0 || team < teams) slices[team] = Slice::load<false>(partials[team][column], octet);
    }
    return Slice::merge(slices);
}

// Publishes the block's result. True in the block that is the last of its `parts` to do so, which leaves the ticket
// counter at zero for the next launch.
DEVICE bool publish(const TeamPartials& partials, int count, Partial* published, u32* tickets, int parts) {
    for_each_column<1>(count, [&](int column, Spread<1> spread, bool is_real) {
        if (is_real) merge_teams(partials, TEAMS, column, spread.first).store<true>(published[column], spread.first);
    });
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && draw_ticket(tickets, parts - 1) == parts - 1);
}

// Merges all the published parts into `shares` rows of `partials`, and returns `shares`. The GPU is idle by now, so
// what counts is to wait for memory only once: every thread loads, and several parts at a time.
DEVICE int collect(TeamPartials& partials, int count, const Partial* published, int parts) {
    constexpr int BATCH = 4;
    const int column_bits = 32 - __clz(count - 1);
    const int shares = min(max(THREADS / OCTETS >> column_bits, 1), TEAMS);
    for_each_column<1>(shares << column_bits, [&](int index, Spread<1> spread, bool is_real) {
        const int share = index >> column_bits, column = index - (share << column_bits), octet = spread.first;
        if (!is_real || column >= count) return;
        Slice total;
        for (int first = share; first < parts; first += BATCH * shares) {
            Slice slices[1 + BATCH] = {total};
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const int part = first + i * shares;
                if (part < parts) slices[1 + i] = Slice::load<true>(published[part * COLUMNS + column], octet);
            }
            total = Slice::merge(slices);
        }
        total.store<false>(partials[share][column], octet);
    });
    __syncthreads();
    return shares;
}

struct Sinks {
    const void* logits;  // null for none
    FloatType type;

    DEVICE float exponent(u32 head) const { return load_value(logits, type, head) * LOG2_E; }
};

// What has overflowed becomes NaN. A mean of the largest float16 values may pass them by its rounding alone.
template <int N>
DEVICE void keep_in_range(Octet (&octets)[N], FloatType type) {
    constexpr float ROUNDING = 1.0f + 0x1p-9f, FAR_BEYOND_ANY_VALUE = 1e30f;
    const float limit = type == FLOAT16 ? LARGEST_HALF : FAR_BEYOND_ANY_VALUE, nan = __uint_as_float(0x7fffffff);
    float largest = 0.0f;
#pragma unroll
    for (int i = 0; i < N * OCTET; ++i) largest = fmaxf(largest, fabsf(octets[i / OCTET][i % OCTET]));
    if (largest <= limit) return;
#pragma unroll
    for (int i = 0; i < N * OCTET; ++i) {
        float& value = octets[i / OCTET][i % OCTET];
        if (fabsf(value) > limit) value = fabsf(value) <= limit * ROUNDING ? copysignf(limit, value) : nan;
    }
}

DEVICE void write_output(const TeamPartials& partials, int teams, const Columns& columns, const Sinks& sinks,
                         const Output& out) {
    for_each_column<ROW_OCTETS>(columns.count, [&](int column, Spread<ROW_OCTETS> spread, bool is_real) {
        const u32 row = columns.row(column), head = columns.head(column);
        Slice slices[ROW_OCTETS];
#pragma unroll
        for (int i = 0; i < ROW_OCTETS; ++i) slices[i] = merge_teams(partials, teams, column, spread.octet(i));
        float weight = slices[0].weight;
        if (sinks.logits) weight += power_of_two(sinks.exponent(head) - slices[0].reference);
        const float inverse = __fdividef(1.0f, weight);
        Octet result[ROW_OCTETS];
#pragma unroll
        for (int i = 0; i < ROW_OCTETS; ++i) {
#pragma unroll
            for (int j = 0; j < OCTET; ++j) result[i][j] = slices[i].sums[j] * inverse;
        }
        if constexpr (Values::ROTATED) rotate(result);
        if (!is_real) return;
        keep_in_range(result, out.type);
#pragma unroll
        for (int i = 0; i < ROW_OCTETS; ++i) out.store(row, head, spread.octet(i) * OCTET, result[i]);
    });
}
