// From a block's merged sums to rows of the result.
#pragma once
#include "centers.cuh"
#include "merge.cuh"

DEVICE Output<Values> output_of(const AttendParameters& given) {
    return {given.out, given.q.type, given.memory.kv_heads * given.group_size};
}

// The `sinks` of `attend`: a logit for each query head, which joins the softmax's denominator only.
struct SinkLogits {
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

DEVICE void write_output(const TeamPartials& partials, int teams, const AttendParameters& given,
                         const EpilogueArgs& epilogue, const Centers& centers) {
    const Columns& columns = epilogue.columns;
    const Scoring& scoring = epilogue.scoring;
    const SinkLogits sinks = {given.sinks, given.sink_logit_type};
    const Output<Values> out = output_of(given);
    constexpr int N = PREFILLS ? Values::BULK_OCTETS : 1;  // a prefill's block has many rows, and a decoding block few
    for_each_column<Spread<Values, N>>(columns.count, [&](int column, Spread<Values, N> spread, bool is_real) {
        const u32 row = columns.row(column), head = columns.head(column);
        PartialOctet slices[N];
#pragma unroll
        for (int i = 0; i < N; ++i) slices[i] = merge_teams(partials, teams, column, spread.octet(i));
        float weight = slices[0].weight;
        if (sinks.logits) {
            const float left_out = scoring.capped ? 0.0f : centers.product(column) * scoring.factor;
            weight += power_of_two(sinks.exponent(head) - left_out - slices[0].reference);
        }
        const float inverse = __fdividef(1.0f, weight);
        Octet result[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
            centers.add_to_sums(slices[i].sums, spread.octet(i), slices[i].weight);
#pragma unroll
            for (int j = 0; j < OCTET; ++j) result[i][j] = slices[i].sums[j] * inverse;
        }
        if constexpr (Values::ROTATED) rotate<Values>(result);
        if (!is_real) return;
        keep_in_range(result, out.type);
#pragma unroll
        for (int i = 0; i < N; ++i) out.store(row, head, spread.octet(i) * OCTET, result[i]);
    });
}

// Writes zeros to a row of padding. The grid has a plane for each such row.
DEVICE void clear_padding(const AttendParameters& given, u32 row) {
    if (row >= given.rows || blockIdx.x != 0 || blockIdx.y != 0) return;
    const Output<Values> out = output_of(given);
    for (u32 index = threadIdx.x; index < out.heads * Values::OCTETS; index += THREADS) {
        out.store(row, index / Values::OCTETS, index % Values::OCTETS * OCTET, Octet{});
    }
}
