// Operands of `wgmma` in shared memory, and the ring of stages in which one side of the cache arrives.
#pragma once
#include "../../common/hopper.cuh"
#include "../unpack.cuh"

constexpr int GROUP_COLUMNS = 64;  // of a warpgroup that multiplies
constexpr int MULTIPLYING_THREADS = 2 * WARPGROUP;
static_assert(COLUMNS * SLICES == 2 * GROUP_COLUMNS, "the two warpgroups share out the columns, or else the values");

// A piece of eight neighbouring rows is one of the 8 x 8 matrices that `wgmma` reads.
template <int GROUPS, int ROWS>
struct WgmmaOperand : Float16Rows<GROUPS, ROWS> {
    static constexpr int PIECE_STRIDE = ROWS * sizeof(uint4), MATRIX_BYTES = 8 * sizeof(uint4);
    using Float16Rows<GROUPS, ROWS>::pieces;

    // The descriptor for a product that sums over channels: the `k`th 16 of them, from row `first_row` on.
    DEVICE u64 by_channels(int k, int first_row = 0) const {
        return describe_operand(&pieces[0][0][first_row], PIECE_STRIDE, MATRIX_BYTES) + 2 * k * ROWS;
    }

    // The descriptor for a product that sums over rows: the `k`th 16 of them, from channel `first_channel` on.
    DEVICE u64 by_rows(int k, int first_channel) const {
        return describe_operand(pieces, MATRIX_BYTES, PIECE_STRIDE) + 16 * k + first_channel / 8 * ROWS;
    }
};

template <typename S>
using Stage = WgmmaOperand<S::GROUPS, STEP>;

// The barriers at which one side's stages change hands. A block's steps are counted by `turn`, from 0.
struct StageBarriers {
    Barrier filled[STAGES], emptied[STAGES];

    DEVICE void set_up() {
#pragma unroll
        for (int i = 0; i < STAGES; ++i) {
            filled[i].expect(WARPGROUP / WARP);
            emptied[i].expect(MULTIPLYING_THREADS / WARP);
        }
    }

    DEVICE void wait_until_empty(u32 turn) { emptied[turn % STAGES].wait((turn / STAGES + 1) % 2); }
    DEVICE void mark_full(u32 turn) { filled[turn % STAGES].arrive_as_warp(); }
    DEVICE void wait_until_full(u32 turn) { filled[turn % STAGES].wait(turn / STAGES % 2); }
    DEVICE void mark_empty(u32 turn) { emptied[turn % STAGES].arrive_as_warp(); }
};

// The parts' blocks take turns at steps of STEP positions, which begin at a tile's edge.
struct Steps {
    int first, stride, count;

    DEVICE explicit Steps(const BlockTask& task) {
        first = (task.view.begin & -TILE) + task.part * STEP;
        stride = task.parts * STEP;
        count = u32(task.view.end - first + stride - 1) / stride;
    }

    DEVICE int position(int turn) const { return first + turn * stride; }
};
