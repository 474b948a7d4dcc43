// Makes float16 of positions, wherever they lie: among the sink tokens, the pages, the ring or the step's own rows.
#pragma once
#include "centers.cuh"
#include "quads.cuh"

// ROWS rows of float16, in the order of a 16-bit tile: unit c of a group's piece p is value p of quad c.
template <int GROUPS, int ROWS>
struct Float16Rows {
    uint4 pieces[GROUPS][QUAD][ROWS];
};

// One group of one position, as loaded.
template <typename F>
struct PackedGroup {
    u32 words[F::BITS];
    u16 scale;

    DEVICE void load(const u8* tile, int group, int token) {
        if constexpr (F::MATRIX_ROWS) {
#pragma unroll
            for (int piece = 0; piece < F::PIECES; ++piece) {
                const uint4 four = __ldg(reinterpret_cast<const uint4*>(tile + F::piece_at(group, piece, token)));
                u32* to = words + 4 * piece;
                to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
            }
        } else {
#pragma unroll
            for (int i = 0; i < F::BITS; ++i) {
                words[i] = __ldg(reinterpret_cast<const u32*>(tile + F::piece_at(group, 0, token)) + i);
            }
        }
        scale = __ldg(reinterpret_cast<const u16*>(tile + F::scale_at(group, token)));
    }

    // Value `j` of each quad.
    DEVICE uint4 piece(int j, Half2 scales) const {
        const auto pair = [&](int octet) { return multiply_halves(quads(octet).unpack(j), scales); };
        return {pair(0), pair(1), pair(2), pair(3)};
    }

    // The scale twice, or NaN if a value could overflow: an infinite score would pass for a masked one.
    DEVICE Half2 scales() const {
        constexpr float LARGEST_LEVEL = F::BITS == 8 ? F::ZERO_CODE - 1 : F::ZERO_CODE;
        constexpr float OVERFLOWS = LARGEST_HALF + 16.0f;
        constexpr Half2 BOTH = 0x00010001, NANS = 0x7fff7fff;
        return fabsf(half_to_float(scale)) < OVERFLOWS / LARGEST_LEVEL ? scale * BOTH : NANS;
    }

private:
    DEVICE QuadPair<F> quads(int octet) const {
        if constexpr (F::MATRIX_ROWS) {
            QuadPair<F> pair;
#pragma unroll
            for (int piece = 0; piece < F::PIECES; ++piece) pair.words[piece] = words[4 * piece + octet];
            return pair;
        } else {
            const int bit = octet * OCTET * F::BITS;
            return pair_quads<F>(stream_from(bit), stream_from(bit + QUAD * F::BITS));
        }
    }

    DEVICE u32 stream_from(int bit) const {
        return __funnelshift_r(words[bit / 32], words[min(bit / 32 + 1, F::BITS - 1)], bit);
    }
};

// TEAM neighbouring threads fill ROWS rows of side S, with its centre taken off. Each has some groups of one row.
template <typename S, int ROWS, int TEAM>
class Unpacker {
public:
    using Stage = Float16Rows<S::GROUPS, ROWS>;

    static DEVICE int row() { return threadIdx.x % ROWS; }

    // Gives the thread's row that position, or zeros if it is out of the task's view.
    static DEVICE void fill(const BlockTask& task, const Centers& centers, int position, Stage& stage) {
        const VisibleRange& view = task.view;
        if (position < view.begin || position >= view.end) {  // a weight of 0 would not silence a stale NaN
            for_own_pieces(stage, [](int, int, uint4& piece) { piece = {}; });
        } else if (FRESH && position >= view.fresh_begin) {
            const u32 fresh_row = task.row_at(position);
            const u8* tile = fresh_tile<S>(task.given.fresh, task.head_index, fresh_row);
            unpack<typename S::Fresh>(centers, tile, fresh_row, stage);
        } else if (S::HAS_SINK_TOKENS && position < view.old_begin) {
            center_sink_tokens(centers, task.head.sink_token_tile<S>(), position, stage);
        } else if (S::HAS_RING && position >= view.recent_begin) {
            unpack<typename S::Recent>(centers, task.head.recent_tile<S>(0, position), position, stage);
        } else {
            unpack<typename S::Old>(centers, task.head.old_tile<S>(task.page_at(position), position), position, stage);
        }
    }

private:
    static constexpr int ROW_THREADS = TEAM / ROWS, OWN_GROUPS = (S::GROUPS + ROW_THREADS - 1) / ROW_THREADS;

    static DEVICE int own_group(int i) { return i * ROW_THREADS + threadIdx.x % TEAM / ROWS; }

    // Calls `visit(i, group)` for the thread's groups of its row.
    template <typename Visit>
    static DEVICE void for_own_groups(Visit visit) {
#pragma unroll
        for (int i = 0; i < OWN_GROUPS; ++i) {
            const int group = own_group(i);
            if ((i + 1) * ROW_THREADS <= S::GROUPS || group < S::GROUPS) visit(i, group);
        }
    }

    // Calls `visit(group, j, piece)` for the thread's pieces of the stage.
    template <typename Visit>
    static DEVICE void for_own_pieces(Stage& stage, Visit visit) {
        for_own_groups([&](int, int group) {
#pragma unroll
            for (int j = 0; j < QUAD; ++j) visit(group, j, stage.pieces[group][j][row()]);
        });
    }

    // Writes one token of `tile` to the stage. `index` counts tokens from the start of any earlier tile.
    template <typename F>
    static DEVICE void unpack(const Centers& centers, const u8* tile, u32 index, Stage& stage) {
        const int token = index % TILE;
        if constexpr (F::SCALED) {
            PackedGroup<F> packed[OWN_GROUPS];
            for_own_groups([&](int i, int group) { packed[i].load(tile, group, token); });
            u32 marks = 0;
            for_own_groups([&](int i, int group) {
                const Half2 scales = packed[i].scales();
                marks |= (packed[i].scale & UNCENTERED_BIT) << i;
#pragma unroll
                for (int j = 0; j < QUAD; ++j) stage.pieces[group][j][row()] = packed[i].piece(j, scales);
            });
            if (S::CENTERED && marks && centers.has_marks()) center_groups(centers, marks, stage);
        } else {
            for_own_pieces(stage, [&](int group, int j, uint4& piece) {
                copy_async(reinterpret_cast<u8*>(&piece), tile + F::piece_at(group, j, token));
            });
            commit_copies();
            wait_for_copies();
        }
    }

    // Takes the centre off the thread's own groups that were coded with it left in. `marks` has a bit for each.
    static DEVICE void center_groups(const Centers& centers, u32 marks, Stage& stage) {
#pragma unroll 1
        for (int i = 0; marks; ++i, marks >>= 1) {
            if (!(marks & 1)) continue;
            const int group = own_group(i);
#pragma unroll
            for (int j = 0; j < QUAD; ++j) {
                uint4& piece = stage.pieces[group][j][row()];
                piece = less_center(centers, piece, group, j);
            }
        }
    }

    static DEVICE void center_sink_tokens(const Centers& centers, const u8* tile, int token, Stage& stage) {
        for_own_pieces(stage, [&](int group, int j, uint4& piece) {
            piece = less_center(centers, at<uint4>(tile, S::SinkTokens::piece_at(group, j, token)), group, j);
        });
    }

    static DEVICE uint4 less_center(const Centers& centers, const uint4 piece, int group, int j) {
        const uint4 center = S::CENTERED ? centers.piece<S, uint4>(group, j) : uint4{};
        const auto less = [](Half2 a, Half2 b) { return finite_or_nan(subtract_halves(a, b)); };
        return {less(piece.x, center.x), less(piece.y, center.y), less(piece.z, center.z), less(piece.w, center.w)};
    }
};
