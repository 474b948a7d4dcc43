// Attention works on centred keys and values. This is what it keeps in shared memory to make up for that.
//
// The keys' centre moves all of a column's scores alike, so only a cap or a sink logit needs its product with the
// query. The values' centre joins the sums with their whole weight. Groups that were coded with the centre left in get
// it taken off.
#pragma once
#include "codec.cuh"
#include "work.cuh"

class __align__(16) Centers {
public:
    // Starts to copy the centres, as one group of copies. A wait for that group and a barrier must follow.
    DEVICE void fetch(const BlockTask& task) {
        fetch_side<Keys>(task.head, keys);
        fetch_side<Values>(task.head, values);
        commit_copies();
        if (threadIdx.x == 0) uncentered_bit = task.entry.uncentered_bit;
    }

    // Whether the lowest bits of this sequence's scales are marks.
    DEVICE bool has_marks() const { return uncentered_bit; }

    // A piece of a 16-bit tile: value `j` of each of a group's quads. T is the whole, or its `index`th part.
    template <typename S, typename T>
    DEVICE T piece(int group, int j, int index = 0) const {
        return at<T>(S::IS_VALUES ? values : keys, Alone<S>::piece_at(group, j, 0) + index * int(sizeof(T)));
    }

    // Stores a rotated query's product with the keys' centre. Whole warps call it.
    template <int N>
    DEVICE void multiply(const CachedHead& head, int column, Spread<Keys, N> spread, const Octet (&query)[N],
                         bool is_real) {
        constexpr int LANES = Spread<Keys, N>::LANES;
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            Octet center;
            read_octet<Keys::SinkTokens>(head.sink_token_tile<Keys>(), CENTER_TOKEN, spread.octet(i), center);
#pragma unroll
            for (int j = 0; j < OCTET; ++j) sum = fmaf(query[i][j], center[j], sum);
        }
        sum = sum_across<LANES>(sum);
        if (is_real && lane_id() % LANES == 0) products[column][spread.first * OCTET / Keys::ROTATION] = sum;
    }

    DEVICE float product(int column) const {
        float sum = 0.0f;
        if constexpr (Keys::CENTERED) {
#pragma unroll
            for (const float of_rotation : products[column]) sum += of_rotation;
        }
        return sum;
    }

    DEVICE void add_to_sums(Octet& sums, int octet, float weight) const {
        if constexpr (Values::CENTERED) {
            Octet center;
            read_octet<Alone<Values>>(values, 0, octet, center);
#pragma unroll
            for (int j = 0; j < OCTET; ++j) sums[j] = fmaf(center[j], weight, sums[j]);
        }
    }

private:
    template <typename S>
    using Alone = TileFormat<S::GROUPS, 16, 1>;

    template <typename S>
    static DEVICE void fetch_side(const CachedHead& head, u8* to) {
        if constexpr (S::CENTERED) {
            for (int i = threadIdx.x; i < S::GROUPS * Alone<S>::PIECES; i += THREADS) {
                const u8* piece = head.sink_token_tile<S>() + S::SinkTokens::piece_at(0, i, CENTER_TOKEN);
                copy_async(to + Alone<S>::piece_at(0, i, 0), piece);
            }
        }
    }

    u8 keys[Alone<Keys>::TILE_BYTES], values[Alone<Values>::TILE_BYTES];
    float products[COLUMNS][Keys::ROTATIONS];
    u32 uncentered_bit;
};
