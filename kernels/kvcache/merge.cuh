// Merges partial results: first across a block's teams, then across the blocks that share a column.
// The order of every sum is fixed, so the bits do not depend on which block finishes last.
#pragma once
#include "work.cuh"

// A column's attention over some of the positions.
struct __align__(16) Partial {
    float sums[Values::DIM];
    float reference, weight;
};

using TeamPartials = Partial[TEAMS][COLUMNS];
using OneOctet = Spread<Values, 1>;

// One octet of a partial.
struct PartialOctet {
    Octet sums = {};
    float reference = NO_SCORE, weight = 0.0f;

    // A published partial must not come from this multiprocessor's L1 cache. Without that cache, a warp has to load
    // whole sectors, so the sums are published with all the octets' first quads before their second ones.
    template <bool PUBLISHED>
    static DEVICE int quad_index(int octet, int which) {
        return PUBLISHED ? which * Values::OCTETS + octet : 2 * octet + which;
    }

    template <bool PUBLISHED>
    static DEVICE PartialOctet load(const Partial& partial, int octet) {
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
    static DEVICE PartialOctet merge(const PartialOctet (&slices)[N]) {
        if constexpr (N == 1) return slices[0];
        PartialOctet merged;
#pragma unroll
        for (const PartialOctet& slice : slices) merged.reference = fmaxf(merged.reference, slice.reference);
#pragma unroll
        for (const PartialOctet& slice : slices) {
            const float factor = power_of_two(slice.reference - merged.reference);
            merged.weight = fmaf(slice.weight, factor, merged.weight);
#pragma unroll
            for (int j = 0; j < OCTET; ++j) merged.sums[j] = fmaf(slice.sums[j], factor, merged.sums[j]);
        }
        return merged;
    }
};

DEVICE PartialOctet merge_teams(const TeamPartials& partials, int teams, int column, int octet) {
    PartialOctet slices[TEAMS];
#pragma unroll
    for (int team = 0; team < TEAMS; ++team) {
        if (team == 0 || team < teams) slices[team] = PartialOctet::load<false>(partials[team][column], octet);
    }
    return PartialOctet::merge(slices);
}

DEVICE void publish(const TeamPartials& partials, int count, Partial* published) {
    for_each_column<OneOctet>(count, [&](int column, OneOctet spread, bool is_real) {
        if (is_real) merge_teams(partials, TEAMS, column, spread.first).store<true>(published[column], spread.first);
    });
}

// Whether the block is the last of its `parts` to have published. That one leaves the counter at zero.
DEVICE bool is_last_to_publish(u32* tickets, int parts) {
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && draw_ticket(tickets, parts - 1) == parts - 1);
}

// Merges all the published parts into `shares` rows of `partials`, and returns `shares`. The GPU is idle by now, so
// what counts is to wait for memory only once: every thread loads, and several parts at a time.
DEVICE int collect(TeamPartials& partials, int count, const Partial* published, int parts) {
    constexpr int BATCH = 4;
    const int column_bits = 32 - __clz(count - 1);
    const int shares = min(max(THREADS / Values::OCTETS >> column_bits, 1), TEAMS);
    for_each_column<OneOctet>(shares << column_bits, [&](int index, OneOctet spread, bool is_real) {
        const int share = index >> column_bits, column = index - (share << column_bits), octet = spread.first;
        if (!is_real || column >= count) return;
        PartialOctet total;
        for (int first = share; first < parts; first += BATCH * shares) {
            PartialOctet slices[1 + BATCH] = {total};
#pragma unroll
            for (int i = 0; i < BATCH; ++i) {
                const int part = first + i * shares;
                if (part < parts) slices[1 + i] = PartialOctet::load<true>(published[part * COLUMNS + column], octet);
            }
            total = PartialOctet::merge(slices);
        }
        total.store<false>(partials[share][column], octet);
    });
    __syncthreads();
    return shares;
}
