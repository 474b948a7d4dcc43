// A warp's running attention over its columns. Both products have the cache as their A operand and the columns as B:
// scores = keys x queries, and sums = transposed values x weights. A few columns then waste the least of a tensor core.
#pragma once
#include "fragments.cuh"
#include "work.cuh"

constexpr float LOG2_E = 1.44269504f;
constexpr float NO_SCORE = -1e30f;  // finite, so that differences of it are not NaN

// A weight is 2^(score - reference), in float16. The reference is set HEADROOM below the largest score so far, which
// keeps small weights out of the subnormals, and moves only when a weight would pass 2^MAX_EXPONENT. That is rare, so
// most steps need neither a maximum across lanes nor a rescaling.
constexpr float HEADROOM = 7.0f, MAX_EXPONENT = 15.0f;

// From a product of a query and a key to a base-2 exponent: `factor * (capped ? tanh(inner * product) : product)`.
struct Scoring {
    float factor, inner;
    bool capped;

    // `softcap` is 0 for none.
    DEVICE Scoring(float scale, float softcap) : inner(__fdividef(scale, softcap)), capped(softcap != 0.0f) {
        factor = (capped ? softcap : scale) * LOG2_E;
    }
};

// Queries in shared memory, as B operands: for each column tile and group, a lane has quads 2t and 2t + 1 of column g.
using QueryFragments = uint4[COLUMNS / COLUMN_TILE][GROUPS][WARP];

// A column's attention over some of the positions.
struct __align__(16) Partial {
    float sums[DIM];
    float reference, weight;
};

class Attention {
public:
    DEVICE Attention() {
#pragma unroll
        for (auto& pair : reference) pair[0] = pair[1] = NO_SCORE;
    }

    // Takes in the step of `run` at `position`, from one of the sources in operands.cuh.
    template <typename R, typename Operands>
    DEVICE void add(const Operands& operands, const QueryFragments& queries, const Scoring& scoring,
                    const Columns& columns, const R& run, int position, bool needs_mask) {
        Scores scores[R::TILES] = {};
        score<R::KeyFormat::SCALED>(operands, queries, scores);
        if (scoring.capped) for_each(scores, [&](float& score, int, int) { score = tanhf(score * scoring.inner); });
        for_each(scores, [&](float& score, int, int) { score *= scoring.factor; });
        if (needs_mask) {
#pragma unroll
            for (int tile = 0; tile < R::TILES; ++tile) mask(columns, run, position + tile * TILE, scores[tile]);
        }
        if (__any_sync(ALL_LANES, would_overflow(scores))) move_references(scores);
#pragma unroll
        for (int tile = 0; tile < R::TILES; ++tile) accumulate(operands, tile, scores[tile]);
    }

    // Writes one partial for each of the warp's columns.
    DEVICE void store(Partial* partials) const {
#pragma unroll
        for (int n = 0; n < COLUMN_TILES; ++n) {
#pragma unroll
            for (int c = 0; c < 2; ++c) {
                Partial& partial = partials[n * COLUMN_TILE + 2 * lane_t() + c];
#pragma unroll
                for (int group = 0; group < GROUPS; ++group) {
                    const auto& quad = sums[n][group];
                    reinterpret_cast<float4*>(partial.sums + group * GROUP)[lane_g()] = {
                        quad[0][c], quad[0][2 + c], quad[1][c], quad[1][2 + c]};
                }
                const float total = across_tokens(weight[n][c], [](float a, float b) { return a + b; });
                if (lane_g() == 0) partial.reference = reference[n][c], partial.weight = total;
            }
        }
    }

private:
    // Element 2 * half + c of column tile n belongs to token 8 * half + g and column 8n + 2t + c.
    using Scores = float[COLUMN_TILES][4];

    template <typename Combine>
    static DEVICE float across_tokens(float value, Combine combine) {
#pragma unroll
        for (int stride = 4; stride < WARP; stride *= 2) {
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, stride));
        }
        return value;
    }

    template <int TILES, typename Visit>
    static DEVICE void for_each(Scores (&scores)[TILES], Visit visit) {
#pragma unroll
        for (Scores& tile : scores) {
#pragma unroll
            for (int n = 0; n < COLUMN_TILES; ++n) {
#pragma unroll
                for (int i = 0; i < 4; ++i) visit(tile[n][i], n, i % 2);
            }
        }
    }

    template <bool SCALED, typename Operands, int TILES>
    static DEVICE void score(const Operands& operands, const QueryFragments& queries, Scores (&scores)[TILES]) {
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            KeyGroup keys[TILES];
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) keys[tile] = operands.keys(tile, group);
#pragma unroll
            for (int n = 0; n < COLUMN_TILES; ++n) {
                const uint4 query = queries[first_warp_column() / COLUMN_TILE + n][group][lane_id()];
#pragma unroll
                for (int tile = 0; tile < TILES; ++tile) {
                    score_group<SCALED, Operands::CHAINED_SCALES>(keys[tile], query, scores[tile][n]);
                }
            }
        }
    }

    template <bool SCALED, bool CHAINED>
    static DEVICE void score_group(const KeyGroup& keys, const uint4& query, float (&scores)[4]) {
        float unscaled[4] = {};
        float(&products)[4] = SCALED && !CHAINED ? unscaled : scores;
        multiply_add(products, keys.operands[0], query.x, query.y);
        multiply_add(products, keys.operands[1], query.z, query.w);
        if constexpr (SCALED) {
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const float scale = keys.scales[i / 2];
                scores[i] = CHAINED ? scores[i] * scale : fmaf(unscaled[i], scale, scores[i]);
            }
        }
    }

    template <typename R>
    static DEVICE void mask(const Columns& columns, const R& run, int tile_position, Scores& scores) {
        const float minus_infinity = __uint_as_float(0xff800000);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int position = tile_position + half * HALF_TILE + lane_g();
            const int from = columns.first_at(position);
            const int to = run.has(position) ? columns.first_at(position + columns.window) : 0;
#pragma unroll
            for (int n = 0; n < COLUMN_TILES; ++n) {
#pragma unroll
                for (int c = 0; c < 2; ++c) {
                    const int column = first_warp_column() + n * COLUMN_TILE + 2 * lane_t() + c;
                    if (column < from || column >= to) scores[n][2 * half + c] = minus_infinity;
                }
            }
        }
    }

    template <int TILES>
    DEVICE bool would_overflow(Scores (&scores)[TILES]) const {
        bool overflows = false;
        for_each(scores, [&](float score, int n, int c) { overflows |= score - reference[n][c] > MAX_EXPONENT; });
        return overflows;
    }

    template <int TILES>
    DEVICE void move_references(const Scores (&scores)[TILES]) {
#pragma unroll
        for (int n = 0; n < COLUMN_TILES; ++n) {
#pragma unroll
            for (int c = 0; c < 2; ++c) {
                float largest = NO_SCORE;
#pragma unroll
                for (const Scores& tile : scores) largest = fmaxf(largest, fmaxf(tile[n][c], tile[n][2 + c]));
                largest = across_tokens(largest, [](float a, float b) { return fmaxf(a, b); });
                const float moved = fmaxf(reference[n][c], largest - HEADROOM);
                const float factor = power_of_two(reference[n][c] - moved);
                reference[n][c] = moved;
                weight[n][c] *= factor;
#pragma unroll
                for (auto& quad : sums[n]) {
                    quad[0][c] *= factor, quad[0][2 + c] *= factor, quad[1][c] *= factor, quad[1][2 + c] *= factor;
                }
            }
        }
    }

    template <typename Operands>
    DEVICE void accumulate(const Operands& operands, int tile, const Scores& scores) {
        Half2 weights[COLUMN_TILES][2];
#pragma unroll
        for (int n = 0; n < COLUMN_TILES; ++n) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                float pair[2];
#pragma unroll
                for (int c = 0; c < 2; ++c) {
                    pair[c] = power_of_two(scores[n][2 * half + c] - reference[n][c]);
                    weight[n][c] += pair[c];
                }
                weights[n][half] = transpose_matrix(pack_halves(pair[0], pair[1]));
            }
        }
#pragma unroll
        for (int group = 0; group < GROUPS; ++group) {
            const ValueGroup values = operands.values(tile, group);
#pragma unroll
            for (int n = 0; n < COLUMN_TILES; ++n) {
                multiply_add(sums[n][group][0], values.operands[0], weights[n][0], weights[n][1]);
                multiply_add(sums[n][group][1], values.operands[1], weights[n][0], weights[n][1]);
            }
        }
    }

    // All for columns 8n + 2t + c. Element [j / 2][j % 2 * 2 + c] of a group's sums is value j of quad g.
    float sums[COLUMN_TILES][GROUPS][2][4] = {};
    float reference[COLUMN_TILES][2];
    float weight[COLUMN_TILES][2] = {};  // of this lane's tokens only
};
