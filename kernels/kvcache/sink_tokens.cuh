// Sink tokens are a sequence's first positions, which are kept in float16. All later ones are coded around a centre
// that is estimated from them. (The `sinks` of `attend` are something else: see `SinkLogits`.)
#pragma once
#include "row_fragment.cuh"

// Each channel's mean, without the first position and without the channel's extremes: any of those may be untypical.
// So few rows also show a mean where there is none, so a group's is shrunk by how much of it may be noise.
template <typename F>
DEVICE void estimate_center(const u8* tile, int octet, Octet& center) {
    constexpr int SAMPLES = SINK_TOKENS - 1, KEPT = SAMPLES - 2;
    constexpr float NOISE_PER_VARIANCE = 2.0f;  // the best of those tried on a real model
    Octet rows[SAMPLES];
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) read_octet<F>(tile, 1 + i, octet, rows[i]);

    float signal = 0.0f, squares = 0.0f;
#pragma unroll
    for (int j = 0; j < OCTET; ++j) {
        float sum = 0.0f, low = rows[0][j], high = low, spread = 0.0f;
#pragma unroll
        for (const Octet& row : rows) sum += row[j], low = fminf(low, row[j]), high = fmaxf(high, row[j]);
        const float mean = center[j] = __fmul_rn(sum - low - high, 1.0f / KEPT);
#pragma unroll
        for (const Octet& row : rows) spread = fmaf(row[j] - mean, row[j] - mean, spread);
        squares += fmaf(low - mean, mean - low, fmaf(high - mean, mean - high, spread));
        signal = fmaf(mean, mean, signal);
    }
    const float noise = __fmul_rn(sum_across<GROUP_LANES>(squares), NOISE_PER_VARIANCE / (KEPT - 1));
    const float noise_share = __fdiv_rn(noise, sum_across<GROUP_LANES>(signal));
    const bool is_clear = noise_share < 1.0f;  // and not NaN
#pragma unroll
    for (float& value : center) value = is_clear ? value * (1.0f - noise_share) : 0.0f;
}

// A thread's place among those of its block that have the same octet of the same entry.
struct Team {
    u32 rank, size;
};

// Writes this thread's octet of the entry's new sink tokens, which its team shares out, and of the centre, which is
// zero until all of them are there. Whole blocks call it. Teams of other blocks write the same bytes, so each may read
// at once. `load(row, position, fragment, octets)` gives the step's rows.
template <typename S, typename Load>
DEVICE void write_sink_tokens(const CachedHead& head, const Entry& entry, u32 row_limit,
                              const RowFragment<S, 1>& fragment, Team team, Load load) {
    using F = typename S::SinkTokens;
    const int first_position = first_new_position(entry);
    const bool wanted = first_position < SINK_TOKENS;
    if (!__syncthreads_or(wanted)) return;
    const u32 new_tokens = wanted ? min(entry.rows, u32(SINK_TOKENS - first_position)) : 0;
    u8* tile = head.sink_token_tile<S>();
#pragma unroll 1
    for (u32 row = team.rank; __any_sync(ALL_LANES, row < new_tokens); row += team.size) {
        Octet octets[1];
        load(min(entry.first_row + row, row_limit - 1), first_position + row, fragment, octets);
        if constexpr (S::ROTATED) rotate<S>(octets);
        if (row < new_tokens) store_octet<F>(tile, first_position + row, fragment.first, quantize<S, F>(octets[0]));
    }
    __syncthreads();
    Octet center = {};
    if constexpr (S::CENTERED) estimate_center<F>(tile, fragment.first, center);
    const Quantized stored = entry.length >= SINK_TOKENS ? quantize<S, F>(center) : Quantized{};
    if (wanted) store_octet<F>(tile, CENTER_TOKEN, fragment.first, stored);
}

// A thread's octets of a sequence's centre.
template <typename S, int N>
class Center {
public:
    DEVICE Center(const CachedHead& head, Spread<S, N> spread) {
        if constexpr (S::CENTERED) {
#pragma unroll
            for (int i = 0; i < N; ++i) {
                load_pieces<F>(head.sink_token_tile<S>(), CENTER_TOKEN, spread.octet(i), words[i]);
            }
        }
    }

    DEVICE void subtract(const Octet (&from)[N], Octet (&result)[N]) const {
#pragma unroll
        for (int i = 0; i < N; ++i) {
#pragma unroll
            for (int j = 0; j < OCTET; ++j) result[i][j] = from[i][j];
            add(-1.0f, i, result[i]);
        }
    }

    // The first rows may be unlike the rest, as padding is, and RoPE turns keys away from them. So a group that the
    // centre would make larger keeps it, and gets `uncentered_bit` as its mark.
    DEVICE void take_where_it_helps(Octet (&octets)[N], u32 uncentered_bit, u32 (&marks)[N]) const {
        constexpr float TOLERATED_GROWTH = 1.25f;  // of the sum of squares: each marked group slows attention
        if constexpr (S::CENTERED) {
#pragma unroll
            for (int i = 0; i < N; ++i) {
                float squares = 0.0f, centered_squares = 0.0f;
#pragma unroll
                for (int j = 0; j < OCTET; ++j) {
                    const float value = octets[i][j], centered = value - at(i, j);
                    squares = fmaf(value, value, squares);
                    centered_squares = fmaf(centered, centered, centered_squares);
                }
                const float excess = sum_across<GROUP_LANES>(fmaf(squares, -TOLERATED_GROWTH, centered_squares));
                marks[i] = excess > 0.0f ? uncentered_bit : 0;
                add(marks[i] ? 0.0f : -1.0f, i, octets[i]);
            }
        }
    }

    DEVICE void add_to_unmarked(Octet (&octets)[N], const u32 (&marks)[N]) const {
#pragma unroll
        for (int i = 0; i < N; ++i) add(marks[i] ? 0.0f : 1.0f, i, octets[i]);
    }

private:
    using F = typename S::SinkTokens;

    DEVICE float at(int i, int j) const { return half_to_float(code_in<F>(words[i], j)); }

    DEVICE void add(float factor, int i, Octet& octet) const {
        if constexpr (S::CENTERED) {
#pragma unroll
            for (int j = 0; j < OCTET; ++j) octet[j] = fmaf(factor, at(i, j), octet[j]);
        }
    }

    u32 words[N][F::PIECES];  // as loaded, so that nothing waits for them before they are used
};
