// From partial results to output rows: first across a block's teams, then across the blocks that share a column.
// The order of every sum is fixed, so the bits do not depend on which block finishes last.
#pragma once
#include "octets.cuh"
#include "softmax.cuh"

using TeamPartials = Partial[TEAMS][COLUMNS];

// Calls `visit(column, octet, is_real)` on the octets of `count` columns, shared among the block. Whole warps
// call it, so that it may shuffle: lanes past the end repeat the last column, and must not store.
template <typename Visit>
DEVICE void for_each_octet(int count, Visit visit) {
    for (u32 index = threadIdx.x; index - lane_id() < count * OCTETS; index += THREADS) {
        const int column = index / OCTETS;
        visit(min(column, count - 1), index % OCTETS, column < count);
    }
}

// One octet of a partial.
struct Slice {
    Octet sums = {};
    float reference = NO_SCORE, weight = 0.0f;

    // Another block's partial must not come from this multiprocessor's L1 cache.
    template <bool FROM_OTHER_BLOCK>
    static DEVICE Slice load(const Partial& partial, int octet) {
        const auto* sums = reinterpret_cast<const float4*>(partial.sums + octet * OCTET);
        const auto* ends = reinterpret_cast<const float2*>(&partial.reference);
        const float4 low = FROM_OTHER_BLOCK ? __ldcg(sums) : sums[0];
        const float4 high = FROM_OTHER_BLOCK ? __ldcg(sums + 1) : sums[1];
        const float2 totals = FROM_OTHER_BLOCK ? __ldcg(ends) : *ends;
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, totals.x, totals.y};
    }

    DEVICE void store(Partial& partial, int octet) const {
        auto* to = reinterpret_cast<float4*>(partial.sums + octet * OCTET);
        to[0] = {sums[0], sums[1], sums[2], sums[3]};
        to[1] = {sums[4], sums[5], sums[6], sums[7]};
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
    for_each_octet(count, [&](int column, int octet, bool is_real) {
        if (is_real) merge_teams(partials, TEAMS, column, octet).store(published[column], octet);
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
    for_each_octet(shares << column_bits, [&](int index, int octet, bool is_real) {
        const int share = index >> column_bits, column = index - (share << column_bits);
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
        total.store(partials[share][column], octet);
    });
    __syncthreads();
    return shares;
}

struct Sinks {
    const void* logits;  // null for none
    FloatType type;
};

DEVICE void write_output(const TeamPartials& partials, int teams, const Columns& columns, const Sinks& sinks,
                         const Output& out) {
    for_each_octet(columns.count, [&](int column, int octet, bool is_real) {
        Slice total = merge_teams(partials, teams, column, octet);
        if (sinks.logits) {
            const float logit = load_value(sinks.logits, sinks.type, columns.head(column));
            total.weight += power_of_two(logit * LOG2_E - total.reference);
        }
        const float inverse = __fdividef(1.0f, total.weight);
        Octet result[1];
#pragma unroll
        for (int j = 0; j < OCTET; ++j) result[0][j] = total.sums[j] * inverse;
        if constexpr (Values::ROTATED) rotate(result);
        if (is_real) out.store(columns.row(column), columns.head(column), octet * OCTET, result[0]);
    });
}
