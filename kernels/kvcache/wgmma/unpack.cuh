// The warpgroup that fills one side's stages. A thread takes one position, wherever it lies, and makes float16 of it.
#pragma once
#include "../quads.cuh"
#include "ring.cuh"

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

template <typename S>
class Unpacker {
public:
    static DEVICE void fill_all(const Task& task, Stage<S> (&stages)[STAGES], Gates& gates) {
        const Steps steps(task);
#pragma unroll 1
        for (int turn = 0; turn < steps.count; ++turn) {
            gates.wait_until_empty(turn);
            fill(task, steps.position(turn) + row(), stages[u32(turn) % STAGES]);
            fence_for_products();
            gates.mark_full(turn);
        }
    }

private:
    static constexpr int ROW_THREADS = WARPGROUP / STEP, OWN_GROUPS = (S::GROUPS + ROW_THREADS - 1) / ROW_THREADS;

    static DEVICE int row() { return threadIdx.x % STEP; }

    // Calls `visit(i, group)` for the thread's groups of its row.
    template <typename Visit>
    static DEVICE void for_own_groups(Visit visit) {
#pragma unroll
        for (int i = 0; i < OWN_GROUPS; ++i) {
            const int group = i * ROW_THREADS + threadIdx.x % WARPGROUP / STEP;
            if ((i + 1) * ROW_THREADS <= S::GROUPS || group < S::GROUPS) visit(i, group);
        }
    }

    // Calls `visit(group, j, piece)` for the thread's pieces of the stage.
    template <typename Visit>
    static DEVICE void for_own_pieces(Stage<S>& stage, Visit visit) {
        for_own_groups([&](int, int group) {
#pragma unroll
            for (int j = 0; j < QUAD; ++j) visit(group, j, stage.pieces[group][j][row()]);
        });
    }

    static DEVICE void fill(const Task& task, int position, Stage<S>& stage) {
        const View& view = task.view;
        if (position < view.begin || position >= view.end) {  // a weight of 0 would not silence a stale NaN
            for_own_pieces(stage, [](int, int, uint4& piece) { piece = {}; });
        } else if (FRESH && position >= view.fresh_begin) {
            const u32 fresh_row = task.row_at(position);
            unpack<typename S::Fresh>(fresh_tile<S>(task.given.fresh, task.head_index, fresh_row), fresh_row, stage);
        } else if (S::HAS_OPENING && position < view.old_begin) {
            center_opening(task.head.opening_tile<S>(), position, stage);
        } else if (S::HAS_RING && position >= view.recent_begin) {
            unpack<typename S::Recent>(task.head.recent_tile<S>(0, position), position, stage);
        } else {
            unpack<typename S::Old>(task.head.old_tile<S>(task.page_at(position), position), position, stage);
        }
    }

    // `index` counts tokens from the start of any earlier tile.
    template <typename F>
    static DEVICE void unpack(const u8* tile, u32 index, Stage<S>& stage) {
        const int token = index % TILE;
        if constexpr (F::SCALED) {
            PackedGroup<F> packed[OWN_GROUPS];
            for_own_groups([&](int i, int group) { packed[i].load(tile, group, token); });
            for_own_groups([&](int i, int group) {
                const Half2 scales = packed[i].scales();
#pragma unroll
                for (int j = 0; j < QUAD; ++j) stage.pieces[group][j][row()] = packed[i].piece(j, scales);
            });
        } else {
            for_own_pieces(stage, [&](int group, int j, uint4& piece) {
                copy_async(reinterpret_cast<u8*>(&piece), tile + F::piece_at(group, j, token));
            });
            commit_copies();
            wait_for_copies();
        }
    }

    static DEVICE void center_opening(const u8* opening, int token, Stage<S>& stage) {
        for_own_pieces(stage, [&](int group, int j, uint4& piece) {
            const uint4 x = at<uint4>(opening, S::Opening::piece_at(group, j, token));
            const uint4 center = at<uint4>(opening, S::Opening::piece_at(group, j, CENTER_TOKEN));
            const auto less = [](Half2 a, Half2 b) { return finite_or_nan(subtract_halves(a, b)); };
            piece = {less(x.x, center.x), less(x.y, center.y), less(x.z, center.z), less(x.w, center.w)};
        });
    }
};
