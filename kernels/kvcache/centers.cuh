// Attention works on centred keys and values. This is what it keeps in shared memory to make up for that.
//
// The keys' centre moves all of a column's scores alike, so only a cap or a sink needs its product with the query. The
// values' centre joins the sums with their whole weight.
#pragma once
#include "codec.cuh"
#include "work.cuh"

class __align__(16) Centers {
public:
    DEVICE void fetch_values(const Head& head) {
        if constexpr (Values::CENTERED) {
            for (int i = threadIdx.x; i < Values::GROUPS * Alone::PIECES; i += THREADS) {
                const u8* piece = head.opening_tile<Values>() + Values::Opening::piece_at(0, i, CENTER_TOKEN);
                copy_async(values + Alone::piece_at(0, i, 0), piece);
            }
        }
    }

    // For this thread's share of `fetch_values`, with all its other copies.
    DEVICE void wait() const {
        if constexpr (Values::CENTERED) commit_copies(), wait_for_copies();
    }

    // Whole warps call it, with rotated queries.
    template <int N>
    DEVICE void multiply(const Head& head, int column, Spread<Keys, N> spread, const Octet (&query)[N], bool is_real) {
        constexpr int LANES = Spread<Keys, N>::LANES;
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            Octet center;
            read_octet<Keys::Opening>(head.opening_tile<Keys>(), CENTER_TOKEN, spread.octet(i), center);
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
            read_octet<Alone>(values, 0, octet, center);
#pragma unroll
            for (int j = 0; j < OCTET; ++j) sums[j] = fmaf(center[j], weight, sums[j]);
        }
    }

private:
    using Alone = TileFormat<Values::GROUPS, 16, 1>;

    u8 values[Alone::TILE_BYTES];
    float products[COLUMNS][Keys::ROTATIONS];
};
