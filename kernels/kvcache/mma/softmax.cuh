// A warp's running attention over its columns. Both products have the cache as their A operand and the columns as B:
// scores = keys x queries, and sums = transposed values x weights. A few columns then waste the least of a tensor core.
#pragma once
#include "../centers.cuh"
#include "../merge.cuh"
#include "fragments.cuh"
#include "teams.cuh"
#include "uncentered.cuh"

// Queries in shared memory, as B operands: for each column tile and group, a lane has quads 2t and 2t + 1 of column g.
struct QueryFragments {
    uint4 by_lane[COLUMNS / COLUMN_TILE][Keys::GROUPS][WARP];

    DEVICE void put(int column, int octet, const Half2 (&pairs)[QUAD]) {
        const int lane = column % COLUMN_TILE * GROUP_LANES + octet % GROUP_LANES;
        by_lane[column / COLUMN_TILE][octet / GROUP_LANES][lane] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
};

// Where the slices of a team add up their scores.
struct Exchange {
    float4 scores[SLICES][STEP_TILES * COLUMN_TILES][WARP];
};

class MmaAttention {
public:
    DEVICE MmaAttention(const QueryFragments& queries, const BlockTask& task, const Centers& centers,
                        Exchange* exchange)
        : queries(queries), columns(task.columns), view(task.view), scoring(task.scoring), centers(centers),
          exchange(exchange) {
#pragma unroll
        for (auto& pair : reference) pair[0] = pair[1] = NO_SCORE;
    }

    // Takes in the step of `run` at `position`, from one of the sources in operands.cuh.
    template <typename R, typename Operands>
    DEVICE void add(const Operands& operands, const UncenteredGroups<R>& uncentered, const R& run, int position,
                    bool needs_mask) {
        const bool has_uncentered_keys = !Operands::ALL_CENTERED && uncentered.in_keys();
        const bool has_uncentered_values = !Operands::ALL_CENTERED && uncentered.in_values();
        Scores scores[R::TILES] = {};
#pragma unroll
        for (int i = 0; i < SLICE_GROUPS<Keys>; ++i) score<R::KeyFormat::SCALED>(operands, i, scores);
        if (has_uncentered_keys) {
#pragma unroll 1
            for (int i = 0; i < SLICE_GROUPS<Keys>; ++i) score<false>(uncentered, i, scores);
        }
        if constexpr (SLICES > 1) add_slices(scores);
        if (scoring.capped) {
            for_each(scores, [&](float& score, int n, int c) {
                score = scoring.cap(score + centers.product(column(n, c)));
            });
        }
        for_each(scores, [&](float& score, int, int) { score *= scoring.factor; });
        if (needs_mask) {
#pragma unroll
            for (int tile = 0; tile < R::TILES; ++tile) mask(run, position + tile * TILE, scores[tile]);
        }
        if (__any_sync(ALL_LANES, would_overflow(scores))) move_references(scores);
        if (has_uncentered_values) {
#pragma unroll
            for (int tile = 0; tile < R::TILES; ++tile) accumulate<false>(uncentered, tile, scores[tile]);
        }
#pragma unroll
        for (int tile = 0; tile < R::TILES; ++tile) accumulate<true>(operands, tile, scores[tile]);
    }

    // Writes the warp's share of its team's partials.
    DEVICE void store(Partial* partials) const {
#pragma unroll
        for (int n = 0; n < COLUMN_TILES; ++n) {
#pragma unroll
            for (int c = 0; c < 2; ++c) {
                Partial& partial = partials[column(n, c)];
#pragma unroll
                for (int i = 0; i < SLICE_GROUPS<Values>; ++i) {
                    if (!slice_has<Values>(i)) break;
                    const auto& quad = sums[n][i];
                    reinterpret_cast<float4*>(partial.sums + slice_group(i) * GROUP)[lane_g()] = {
                        quad[0][c], quad[0][2 + c], quad[1][c], quad[1][2 + c]};
                }
                const float total = across_tokens(weight[n][c], [](float a, float b) { return a + b; });
                if (lane_g() == 0 && slice_id() == 0) partial.reference = reference[n][c], partial.weight = total;
            }
        }
    }

private:
    // Element 2 * half + c of column tile n belongs to token 8 * half + g and column 8n + 2t + c.
    using Scores = float[COLUMN_TILES][4];

    static DEVICE int column(int n, int c) { return first_warp_column() + n * COLUMN_TILE + 2 * lane_t() + c; }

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

    // Adds the products with the warp's `i`th group of the keys.
    template <bool SCALED, typename Operands, int TILES>
    DEVICE void score(const Operands& operands, int i, Scores (&scores)[TILES]) const {
        if (!slice_has<Keys>(i)) return;
        const int group = slice_group(i);
        KeyGroup keys[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) keys[tile] = operands.keys(tile, group);
#pragma unroll
        for (int n = 0; n < COLUMN_TILES; ++n) {
            const uint4 query = queries.by_lane[first_warp_column() / COLUMN_TILE + n][group][lane_id()];
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                score_group<SCALED, Operands::CHAINED_SCALES>(keys[tile], query, scores[tile][n]);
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

    // Adds up the slices' scores. Every slice adds in the same order, so that all go on with the same bits.
    template <int TILES>
    DEVICE void add_slices(Scores (&scores)[TILES]) const {
#pragma unroll
        for (int i = 0; i < TILES * COLUMN_TILES; ++i) {
            const float(&own)[4] = scores[i / COLUMN_TILES][i % COLUMN_TILES];
            exchange->scores[slice_id()][i][lane_id()] = {own[0], own[1], own[2], own[3]};
        }
        sync_team();
#pragma unroll
        for (int i = 0; i < TILES * COLUMN_TILES; ++i) {
            float(&total)[4] = scores[i / COLUMN_TILES][i % COLUMN_TILES];
#pragma unroll
            for (int slice = 0; slice < SLICES; ++slice) {
                const float4 part = exchange->scores[slice][i][lane_id()];
                const float parts[4] = {part.x, part.y, part.z, part.w};
#pragma unroll
                for (int j = 0; j < 4; ++j) total[j] = slice ? total[j] + parts[j] : parts[j];
            }
        }
    }

    template <typename R>
    DEVICE void mask(const R& run, int tile_position, Scores& scores) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int position = tile_position + half * HALF_TILE + lane_g();
            const Ages ages = run.ages(columns, view, position);
            // Counted from the lane's first column, so that no register goes to the numbers of its others.
            const int from = columns.first_at(position + ages.least) - column(0, 0);
            const int to = (run.has(position) ? columns.first_at(position + ages.end) : 0) - column(0, 0);
#pragma unroll
            for (int n = 0; n < COLUMN_TILES; ++n) {
#pragma unroll
                for (int c = 0; c < 2; ++c) {
                    const int own = n * COLUMN_TILE + c;
                    if (own < from || own >= to) scores[n][2 * half + c] = masked_score();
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

    template <bool ADDS_WEIGHTS, typename Operands>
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
                    if constexpr (ADDS_WEIGHTS) weight[n][c] += pair[c];
                }
                weights[n][half] = transpose_matrix(pack_halves(pair[0], pair[1]));
            }
        }
#pragma unroll
        for (int i = 0; i < SLICE_GROUPS<Values>; ++i) {
            if (!slice_has<Values>(i)) break;
            const ValueGroup values = operands.values(tile, slice_group(i));
#pragma unroll
            for (int n = 0; n < COLUMN_TILES; ++n) {
                multiply_add(sums[n][i][0], values.operands[0], weights[n][0], weights[n][1]);
                multiply_add(sums[n][i][1], values.operands[1], weights[n][0], weights[n][1]);
            }
        }
    }

    const QueryFragments& queries;
    const Columns& columns;
    const VisibleRange& view;
    const Scoring& scoring;
    const Centers& centers;
    Exchange* const exchange;

    // All for columns 8n + 2t + c. Element [j / 2][j % 2 * 2 + c] of a group's sums is value j of quad g.
    float sums[COLUMN_TILES][SLICE_GROUPS<Values>][2][4] = {};
    float reference[COLUMN_TILES][2];
    float weight[COLUMN_TILES][2] = {};  // of this lane's tokens only
};
