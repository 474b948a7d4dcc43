// Two sources of a step's `mma` operands, which answer `keys(tile, group)` and `values(tile, group)` alike.
#pragma once
#include "fragments.cuh"
#include "uncentered.cuh"

// Unpacks on demand, from a stage straight into registers: for a warp that is alone to need them.
template <typename R>
class PackedStep {
public:
    static constexpr bool CHAINED_SCALES = false, ALL_CENTERED = false;

    DEVICE explicit PackedStep(const u8* tiles) : tiles(tiles) {
#pragma unroll
        for (auto& halves : keep) halves[0] = halves[1] = ~0u;
    }

    DEVICE void hide_values_outside(const R& run, int position) {
#pragma unroll
        for (int half = 0; half < 2 * R::TILES; ++half) {
            const int pair = position + half * HALF_TILE + 2 * lane_t();
            keep[half / 2][half % 2] = (run.has(pair) ? 0x0000ffff : 0) | (run.has(pair + 1) ? 0xffff0000 : 0);
        }
    }

    DEVICE KeyGroup keys(int tile, int group) const {
        return load_keys<typename R::KeyFormat>(tiles + tile * R::PAIR_BYTES, group);
    }

    DEVICE float key_scale(int tile, int group, int half) const {
        return load_key_scale<typename R::KeyFormat>(tiles + tile * R::PAIR_BYTES, group, half);
    }

    DEVICE ValueGroup values(int tile, int group) const {
        const u8* values = tiles + tile * R::PAIR_BYTES + R::VALUES_AT;
        return load_values<typename R::ValueFormat>(values, group, keep[tile]);
    }

private:
    const u8* tiles;
    u32 keep[R::TILES][2];
};

// Operands in shared memory: for warps that share out a team's columns. Each unpacks only some of the groups.
class UnpackedStep {
public:
    // A group's key scale is divided by the next group's. Scaling the running scores by it then puts them in the next
    // group's units, so that they can stay in the accumulators, and no registers go to a sum for each group.
    static constexpr bool CHAINED_SCALES = true;
    static constexpr bool ALL_CENTERED = true;  // since `fill` has seen to the marked groups

    template <typename R>
    DEVICE void fill(const PackedStep<R>& packed, const UncenteredGroups<R>& uncentered) {
        static_assert(R::TILES <= 2, "the four lanes of a token share out its scales");
#pragma unroll
        for (int first = 0; first < max(Keys::GROUPS, Values::GROUPS); first += COLUMN_WARPS) {
            const int group = first + team_warp_anew(), scale_tile = lane_t() / 2, half = lane_t() % 2;
            const bool has_keys = side_has<Keys>(first, group), has_values = side_has<Values>(first, group);
            // All the loads come before the stores, so that their waits overlap.
            const auto scale_of = [&](int of) { return packed.key_scale(min(scale_tile, R::TILES - 1), of, half); };
            const float scale = has_keys ? chained_scale(group, scale_of) : 0.0f;
            KeyGroup keys[R::TILES];
            ValueGroup values[R::TILES];
#pragma unroll
            for (int tile = 0; tile < R::TILES; ++tile) {
                if (has_keys) keys[tile] = packed.keys(tile, group);
                if (has_values) values[tile] = packed.values(tile, group);
            }
#pragma unroll
            for (int tile = 0; tile < R::TILES; ++tile) {
                if (has_keys) put(keys[tile].operands, key_operands[tile][group]);
                if (has_values) put(values[tile].operands, value_operands[tile][group]);
            }
            if (has_keys && scale_tile < R::TILES) key_scales[scale_tile][group][lane_g()][half] = scale;
        }
        if (uncentered.in_keys()) center_keys(packed, uncentered);
        if (uncentered.in_values()) center_values(uncentered);
        sync_team();
    }

    DEVICE KeyGroup keys(int tile, int group) const {
        const float2 scales = *reinterpret_cast<const float2*>(key_scales[tile][group][lane_g()]);
        KeyGroup keys = {{}, {scales.x, scales.y}};
        get(key_operands[tile][group], keys.operands);
        return keys;
    }

    DEVICE ValueGroup values(int tile, int group) const {
        ValueGroup values;
        get(value_operands[tile][group], values.operands);
        return values;
    }

private:
    using ByLane = uint4[2][WARP];

    // Whether side S has the warp's `group`, in the round that starts with group `first`.
    template <typename S>
    static DEVICE bool side_has(int first, int group) { return first + COLUMN_WARPS <= S::GROUPS || group < S::GROUPS; }

    template <typename ScaleOf>
    static DEVICE float chained_scale(int group, ScaleOf scale_of) {
        constexpr float NEARLY_ZERO = 0x1p-60f;  // far below any float16, yet no quotient overflows
        const auto nonzero = [&](int group) {
            const float scale = scale_of(group);
            return scale == 0.0f ? NEARLY_ZERO : scale;
        };
        const float next = nonzero(min(group + 1, Keys::GROUPS - 1));
        return __fdividef(nonzero(group), group + 1 < Keys::GROUPS ? next : 1.0f);
    }

    // These two mend the warp's own groups in place, since the sums leave no registers for products of their own.
    // A marked group of keys takes its scale in, and has the scale 1 from then on.
    template <typename R>
    DEVICE void center_keys(const PackedStep<R>& packed, const UncenteredGroups<R>& uncentered) {
#pragma unroll 1
        for (int group = team_warp_anew(); group < Keys::GROUPS; group += COLUMN_WARPS) {
#pragma unroll 1
            for (int tile = 0; tile < R::TILES; ++tile) {
                Half2 operands[2][4];
                get(key_operands[tile][group], operands);
                const KeyGroup less_center = uncentered.keys(tile, group);
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    const int half = i % 2;
                    if (!uncentered.has_key_mark(tile, group, half)) continue;
                    const float scale = packed.key_scale(tile, group, half);
                    Half2& pair = operands[i / 4][i % 4];
                    pair = fma_halves(pair, pack_halves(scale, scale), less_center.operands[i / 4][i % 4]);
                    pair = finite_or_nan(pair);
                }
                put(operands, key_operands[tile][group]);
                const int half = lane_t() % 2;
                const auto scale_of = [&](int of) {
                    return uncentered.has_key_mark(tile, of, half) ? 1.0f : packed.key_scale(tile, of, half);
                };
                if (tile == lane_t() / 2) key_scales[tile][group][lane_g()][half] = chained_scale(group, scale_of);
            }
        }
    }

    template <typename R>
    DEVICE void center_values(const UncenteredGroups<R>& uncentered) {
#pragma unroll 1
        for (int group = team_warp_anew(); group < Values::GROUPS; group += COLUMN_WARPS) {
#pragma unroll 1
            for (int tile = 0; tile < R::TILES; ++tile) {
                Half2 operands[2][4];
                get(value_operands[tile][group], operands);
                const ValueGroup less_center = uncentered.values(tile, group);
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    operands[i / 4][i % 4] = add_halves(operands[i / 4][i % 4], less_center.operands[i / 4][i % 4]);
                }
                put(operands, value_operands[tile][group]);
            }
        }
    }

    static DEVICE void put(const Half2 (&operands)[2][4], ByLane& to) {
#pragma unroll
        for (int i = 0; i < 2; ++i) to[i][lane_id()] = {operands[i][0], operands[i][1], operands[i][2], operands[i][3]};
    }

    static DEVICE void get(const ByLane& from, Half2 (&operands)[2][4]) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const uint4 four = from[i][lane_id()];
            operands[i][0] = four.x, operands[i][1] = four.y, operands[i][2] = four.z, operands[i][3] = four.w;
        }
    }

    ByLane key_operands[STEP_TILES][Keys::GROUPS], value_operands[STEP_TILES][Values::GROUPS];
    float key_scales[STEP_TILES][Keys::GROUPS][HALF_TILE][2];
};
