// A warpgroup's running attention over its 64 columns. They are the rows of both products: scores = queries x
// transposed keys, and sums = weights x values. Lane (g, t) of warp w has columns 16w + g and 16w + g + 8:
//
//   element 4n + 2 * half + e    column g + 8 * half    position, or channel of a WgmmaOperand, 8n + 2t + e
//
// So two neighbouring n of the scores are the A operand for 16 positions, with no shuffle.
//
// Values that are too wide for one warpgroup's registers are cut into SLICES. Both then score the same columns.
#pragma once
#include "../centers.cuh"
#include "../merge.cuh"
#include "ring.cuh"

constexpr int SLICE_DIM = Values::DIM / SLICES, SLICE_GROUPS = Values::GROUPS / SLICES;

struct Queries : WgmmaOperand<Keys::GROUPS, COLUMNS> {
    DEVICE void put(int column, int octet, const Half2 (&pairs)[QUAD]) {
#pragma unroll
        for (int j = 0; j < QUAD; ++j) {
            reinterpret_cast<Half2*>(&pieces[octet / GROUP_LANES][j][column])[octet % GROUP_LANES] = pairs[j];
        }
    }
};

class WgmmaAttention {
public:
    // Loops over these arrays count, since one by range leaves them in local memory.
    DEVICE WgmmaAttention(const BlockTask& task, const Centers& centers) : task(task), centers(centers) {
#pragma unroll
        for (int i = 0; i < SLICE_DIM / 2; ++i) sums[i] = 0.0f;
    }

    DEVICE void start_scores(const Queries& queries, int first_column, const Stage<Keys>& keys) {
        begin_products();
#pragma unroll
        for (int k = 0; k < Keys::DIM / 16; ++k) {
            multiply_shared(scores, queries.by_channels(k, first_column), keys.by_channels(k), k > 0);
        }
        commit_products();
    }

    template <int GROUPS>
    DEVICE void start_sums(const WgmmaOperand<GROUPS, STEP>& values, int first_channel) {
        begin_products();
#pragma unroll
        for (int k = 0; k < STEP / 16; ++k) {
#pragma unroll
            for (int i = 0; i < VALUE_PRODUCTS; ++i) {
                constexpr int WIDTH = SLICE_DIM / VALUE_PRODUCTS;
                auto& share = reinterpret_cast<float(&)[WIDTH / 2]>(sums[i * WIDTH / 2]);
                multiply_transposed(share, weights[k], values.by_rows(k, first_channel + i * WIDTH));
            }
        }
        commit_products();
    }

    template <int PENDING>
    DEVICE void wait_for_scores() { wait_for_products<PENDING>(scores); }

    DEVICE void wait_for_sums() { wait_for_products<0>(sums); }

    // Turns the scores into weights in place. It leaves the sums alone, so their product may be in flight.
    DEVICE void exponentiate(int position) {
        const VisibleRange& view = task.view;
        const bool needs_mask =
            position < max(view.begin, view.common_begin) || position > min(view.end, view.common_end) - STEP;
        float factor = task.scoring.factor;
        if (needs_mask || task.scoring.capped || factor <= 0.0f) {
            finish_scores(position);
            factor = 1.0f;
        }
        move_references(factor);
#pragma unroll
        for (int i = 0; i < STEP / 2; ++i) {
            scores[i] = power_of_two(fmaf(scores[i], factor, -reference[half_of(i)]));
            weight[half_of(i)] += scores[i];
        }
    }

    // Rescales the sums and packs the weights for their product. No product may be in flight.
    DEVICE void take_weights() {
        if (has_moved) {
#pragma unroll
            for (int i = 0; i < SLICE_DIM / 2; ++i) sums[i] *= shrink[half_of(i)];
        }
#pragma unroll
        for (int i = 0; i < STEP / 4; ++i) weights[i / 4][i % 4] = pack_halves(scores[2 * i], scores[2 * i + 1]);
    }

    DEVICE void store(Partial* partials, int first_channel) const {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            Partial& partial = partials[column(half)];
#pragma unroll
            for (int i = 0; i < 2 * SLICE_GROUPS; ++i) {
                const int group = i / 2, e = i % 2;
                const float* quad = sums + 16 * group + 2 * half + e;
                reinterpret_cast<float4*>(partial.sums + first_channel + group * GROUP)[2 * lane_t() + e] = {
                    quad[0], quad[4], quad[8], quad[12]};
            }
            const float total = sum_across<4>(weight[half]);
            if (lane_t() == 0 && first_channel == 0) partial.reference = reference[half], partial.weight = total;
        }
    }

private:
    static DEVICE int half_of(int element) { return element / 2 % 2; }
    static DEVICE int column(int half) { return threadIdx.x / WARP * 16 % COLUMNS + 8 * half + lane_g(); }

    // The general way from products to exponents. Most steps only need a positive factor, which costs nothing later.
    DEVICE void finish_scores(int position) {
        const Columns& columns = task.columns;
        if (task.scoring.capped) {
            const float left_out[2] = {centers.product(column(0)), centers.product(column(1))};
#pragma unroll
            for (int i = 0; i < STEP / 2; ++i) scores[i] = task.scoring.cap(scores[i] + left_out[half_of(i)]);
        }
        int from[2], to[2];  // counted from this lane's first position
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int own = columns.position(column(half)), first = position + 2 * lane_t();
            from[half] = max(own + 1 - columns.window, 0) - first;
            to[half] = min(own + 1 + columns.lookahead, task.view.end) - first;
        }
#pragma unroll
        for (int i = 0; i < STEP / 2; ++i) {
            const int offset = i / 4 * 8 + i % 2;
            const bool is_seen = from[half_of(i)] <= offset && offset < to[half_of(i)];
            const float exponent = scores[i] * task.scoring.factor;
            scores[i] = is_seen ? exponent : masked_score();
        }
    }

    DEVICE void move_references(float factor) {
        float largest[2] = {scores[0], scores[2]};
#pragma unroll
        for (int i = 0; i < STEP / 2; ++i) largest[half_of(i)] = fmaxf(largest[half_of(i)], scores[i]);
        const auto would_overflow = [&](int half) { return largest[half] * factor - reference[half] > MAX_EXPONENT; };
        has_moved = __any_sync(ALL_LANES, would_overflow(0) || would_overflow(1));
        if (!has_moved) return;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float of_column = largest[half];
#pragma unroll
            for (int stride = 1; stride < 4; stride *= 2) {
                of_column = fmaxf(of_column, __shfl_xor_sync(ALL_LANES, of_column, stride));
            }
            const float moved = fmaxf(reference[half], of_column * factor - HEADROOM);
            shrink[half] = power_of_two(reference[half] - moved);
            reference[half] = moved;
            weight[half] *= shrink[half];
        }
    }

    const BlockTask& task;
    const Centers& centers;
    float scores[STEP / 2], sums[SLICE_DIM / 2];
    Half2 weights[STEP / 16][4];
    float reference[2] = {NO_SCORE, NO_SCORE}, shrink[2] = {};
    float weight[2] = {};  // of this lane's positions only
    bool has_moved;
};
