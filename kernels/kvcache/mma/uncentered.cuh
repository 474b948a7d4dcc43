// Attention works on centred rows, so it must take the centre off the groups that were coded with it left in.
//
// This is a third source of a step's operands, beside those of operands.cuh: minus the centre where a group has the
// mark, and zero elsewhere. Most steps have no mark, and skip its products.
#pragma once
#include "../centers.cuh"
#include "fragments.cuh"
#include "runs.cuh"

template <typename R>
class UncenteredGroups {
public:
    static constexpr bool CHAINED_SCALES = false;

    DEVICE UncenteredGroups(const u8* tiles, const Centers& centers) : tiles(tiles), centers(centers) {}

    // Whether any of the step's groups of keys, or of values, is marked. Whole warps call these two.
    DEVICE bool in_keys() const { return any_marked<Keys, typename R::KeyFormat>(0); }
    DEVICE bool in_values() const { return any_marked<Values, typename R::ValueFormat>(R::VALUES_AT); }

    // Whether the group is marked, for this lane's token in that half of the tile.
    DEVICE bool has_key_mark(int tile, int group, int half) const {
        const int scale_at = R::KeyFormat::scale_at(group, half * HALF_TILE + lane_g());
        return at<u16>(tiles + tile * R::PAIR_BYTES, scale_at) & UNCENTERED_BIT;
    }

    DEVICE KeyGroup keys(int tile, int group) const {
        KeyGroup keys = {};
        if constexpr (Keys::CENTERED) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const bool mark = has_key_mark(tile, group, half);
#pragma unroll
                for (int j = 0; j < QUAD; ++j) {
                    const Half2 negated = centers.piece<Keys, Half2>(group, j, lane_t()) ^ SIGNS;
                    keys.operands[j / 2][j % 2 * 2 + half] = mark ? negated : 0;
                }
            }
        }
        return keys;
    }

    DEVICE ValueGroup values(int tile, int group) const {
        ValueGroup values = {};
        if constexpr (Values::CENTERED) {
#pragma unroll
            for (int j = 0; j < QUAD; ++j) {
                const u16 negated = centers.piece<Values, u16>(group, j, lane_g()) ^ SIGNS;
#pragma unroll
                for (int half = 0; half < 2; ++half) {
                    const int scales_at = R::ValueFormat::scale_at(group, half * HALF_TILE + 2 * lane_t());
                    const u32 marks = at<u32>(tiles + tile * R::PAIR_BYTES + R::VALUES_AT, scales_at) & MARKS;
                    values.operands[j / 2][half * 2 + j % 2] = marks * negated;  // into each half that has one
                }
            }
        }
        return values;
    }

private:
    static constexpr u32 MARKS = UNCENTERED_BIT * 0x00010001, SIGNS = 0x80008000;  // of a pair of float16

    // A stale mark outside the sequence costs only time, since its weight is 0 and a centre is finite.
    template <typename S, typename F>
    DEVICE bool any_marked(int side_at) const {
        if constexpr (S::CENTERED && F::SCALED) {
            constexpr int PAIRS = (F::TILE_BYTES - F::CODE_BYTES) / sizeof(Half2);
            u32 scales = 0;
#pragma unroll
            for (int first = 0; first < PAIRS; first += WARP) {
                const int own_at = side_at + F::CODE_BYTES + min(first + lane_id(), PAIRS - 1) * sizeof(Half2);
#pragma unroll
                for (int tile = 0; tile < R::TILES; ++tile) scales |= at<u32>(tiles + tile * R::PAIR_BYTES, own_at);
            }
            return __any_sync(ALL_LANES, scales & MARKS) && centers.has_marks();
        }
        return false;
    }

    const u8* tiles;
    const Centers& centers;
};
