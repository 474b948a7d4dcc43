// What a block of the attention kernel does: which queries, over which positions.
//
// A column is one query head of one row; an entry's columns are ordered by row. A block takes up to COLUMNS of them for
// one K/V head. Its warps form TEAMS teams of TEAM_WARPS. Teams take turns at the positions, a step of STEP_TILES tiles
// each, and the warps of a team share out the columns, COLUMN_TILES times 8 each. qdequant/kvcache/shapes.py picks these.
#pragma once
#include "layout.cuh"

constexpr int WARP_COLUMNS = COLUMN_TILES * COLUMN_TILE;
constexpr int COLUMNS = TEAM_WARPS * WARP_COLUMNS;
constexpr int TEAM_THREADS = TEAM_WARPS * WARP;
constexpr int THREADS = TEAMS * TEAM_THREADS;
constexpr int MIN_PART_STEPS = 256 / (STEP_TILES * TILE);  // a shorter part costs more to merge than it saves

static_assert(TEAMS == 1 || TEAM_WARPS == 1, "a team is a warp or the block, which have barriers");

DEVICE int team_id() { return TEAMS == 1 ? 0 : threadIdx.x / TEAM_THREADS; }
DEVICE int team_thread() { return threadIdx.x % TEAM_THREADS; }
DEVICE int first_warp_column() { return team_thread() / WARP * WARP_COLUMNS; }

DEVICE void sync_team() {
    if constexpr (TEAM_WARPS == 1) __syncwarp();
    else __syncthreads();
}

struct Work {
    u32 entry_at;
    u32 head;
    int first_column;  // among the entry's
    int part, parts;   // of the positions
    u32 first_part;    // where the partial result of part 0 goes; the other parts follow
};

// For entries with few rows, `plan` has listed the parts. The grid is (column blocks, heads, spans).
DEVICE Work span_work() {
    const Span span = record<Span>(sizeof(Header), blockIdx.z);
    const u32 first_span = blockIdx.z - span.part, block = blockIdx.y * gridDim.x + blockIdx.x;
    return {span.entry_at, blockIdx.y, int(blockIdx.x * COLUMNS), span.part, span.parts,
            first_span * gridDim.x * gridDim.y + block * span.parts};
}

// Prompts own runs of column blocks, with at most one to spare. The grid is (column blocks x heads, 1, parts).
DEVICE Work prompt_work(u32 kv_heads, u32 group_size) {
    const auto first_block = [&](u32 index) {
        return u32(u64(record<Prompt>(header().prompts_at, index).rows_before) * group_size / COLUMNS) + index;
    };
    const u32 block = (gridDim.x - 1 - blockIdx.x) / kv_heads;  // late rows see the most, so they start first
    const u32 index = search(header().prompts, block, first_block);
    return {record<Prompt>(header().prompts_at, index).entry_at, blockIdx.x % kv_heads,
            int((block - first_block(index)) * COLUMNS), int(blockIdx.z), int(gridDim.z), blockIdx.x * gridDim.z};
}

// A block's columns, and what each of them may see.
struct Columns {
    int first, count;
    int group_size;  // query heads per K/V head
    int window;
    u32 first_row, first_head;  // of the entry's column 0
    int first_position;         // likewise

    DEVICE u32 row(int column) const { return first_row + u32(first + column) / group_size; }
    DEVICE u32 head(int column) const { return first_head + u32(first + column) % group_size; }
    DEVICE int position(int column) const { return first_position + u32(first + column) / group_size; }

    // The first column whose position is at least `position`, or some number beyond the same end of the block's.
    DEVICE int first_at(int position) const {
        return max(min(i64(position - first_position) * group_size - first, i64(COLUMNS)), 0ll);
    }
};

// Positions [begin, end) in formats K and V, as aligned steps of N tiles that are numbered from `first_step`.
template <typename K, typename V, int N>
struct Run {
    using KeyFormat = K;
    using ValueFormat = V;
    static constexpr int TILES = N, STEP = N * TILE;
    static constexpr int PAIR_BYTES = K::TILE_BYTES + V::TILE_BYTES, STEP_BYTES = N * PAIR_BYTES;
    int begin, end, first_step;

    DEVICE int end_step() const {
        return first_step + (begin < end ? u32(end + STEP - 1) / STEP - u32(begin) / STEP : 0);
    }
    DEVICE int position(int step) const { return (begin & -STEP) + (step - first_step) * STEP; }
    DEVICE bool has(int position) const { return begin <= position && position < end; }
};

using OldRun = Run<Keys::Old, Values::Old, STEP_TILES>;
using RecentRun = Run<Keys::Recent, Values::Recent, 1>;  // its tiles are wider, and would need larger stages

// The positions that a block's columns see: first in the pages, then in the ring. A tile that straddles `recent_start`
// is taken in both.
struct View {
    OldRun old;
    RecentRun recent;
    int common_begin, common_end;  // of the positions that every column sees

    DEVICE View(const Columns& columns, int recent_start) {
        const int earliest = columns.position(0), latest = columns.position(columns.count - 1);
        const int begin = max(earliest + 1 - columns.window, 0), end = latest + 1;
        const int boundary = RING_PAIR_BYTES ? min(max(recent_start, begin), end) : end;
        old = {begin, boundary, 0};
        recent = {boundary, end, old.end_step()};
        common_begin = latest + 1 - columns.window;
        common_end = earliest + 1;
    }

    template <typename R>
    DEVICE bool needs_mask(const R& run, int position) const {
        return position < max(run.begin, common_begin) || position > min(run.end, common_end) - R::STEP;
    }
};
