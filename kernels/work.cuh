// What a block of the attention kernel does: which queries, over which positions.
//
// A column is one query head of one row; an entry's columns are ordered by row. A block takes up to COLUMNS of them for
// one K/V head. Its warps form TEAMS teams of TEAM_WARPS. Teams share out the positions, STEP_TILES tiles at a time,
// and the warps of a team share out the columns, COLUMN_TILES times 8 each. The generated part of the source defines
// these, STAGES, BLOCKS_PER_SM, SHARED_BYTES and PROMPTS.
#pragma once
#include "layout.cuh"

constexpr int COLUMN_TILE = 8;
constexpr int WARP_COLUMNS = COLUMN_TILES * COLUMN_TILE;
constexpr int COLUMNS = TEAM_WARPS * WARP_COLUMNS;
constexpr int TEAM_THREADS = TEAM_WARPS * WARP;
constexpr int THREADS = TEAMS * TEAM_THREADS;
constexpr int STEP = STEP_TILES * TILE;
constexpr int MIN_PART = MIN_PART_POSITIONS;  // positions; a shorter part costs more to merge than it saves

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

// For entries with few rows, `plan` has listed the parts. The grid is (column blocks x heads, spans).
DEVICE Work span_work(u32 column_blocks) {
    const Span span = record<Span>(sizeof(Header), blockIdx.y);
    const u32 first_span = blockIdx.y - span.part;
    return {span.entry_at, blockIdx.x / column_blocks, int(blockIdx.x % column_blocks * COLUMNS), span.part, span.parts,
            first_span * gridDim.x + blockIdx.x * span.parts};
}

// Prompts own runs of column blocks, with at most one to spare. The grid is (heads x column blocks, parts).
DEVICE Work prompt_work(u32 kv_heads, u32 group_size) {
    const auto first_block = [&](u32 index) {
        return u32(u64(record<Prompt>(header().prompts_at, index).rows_before) * group_size / COLUMNS) + index;
    };
    const u32 block = (gridDim.x - 1 - blockIdx.x) / kv_heads;  // late rows see the most, so they start first
    const u32 index = search(header().prompts, block, first_block);
    return {record<Prompt>(header().prompts_at, index).entry_at, blockIdx.x % kv_heads,
            int((block - first_block(index)) * COLUMNS), int(blockIdx.y), int(gridDim.y), blockIdx.x * gridDim.y};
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

// STEP aligned positions in one format, of which those in [begin, end) count.
struct Step {
    int position, begin, end;
    bool is_recent;
};

// The steps over the positions that a block's columns see: first in the pages, then in the ring. A step that straddles
// `recent_start` is taken in both.
class Steps {
public:
    DEVICE Steps(const Columns& columns, int recent_start) {
        const int earliest = columns.position(0), latest = columns.position(columns.count - 1);
        begin = max(earliest + 1 - columns.window, 0);
        end = latest + 1;
        seen_by_all_begin = latest + 1 - columns.window;
        seen_by_all_end = earliest + 1;
        boundary = Keys::HAS_RING || Values::HAS_RING ? min(max(recent_start, begin), end) : end;
        old_steps = count(begin, boundary);
    }

    DEVICE int size() const { return old_steps + count(boundary, end); }

    DEVICE Step operator[](int index) const {
        if ((Keys::HAS_RING || Values::HAS_RING) && index >= old_steps) {
            return {(boundary & -STEP) + (index - old_steps) * STEP, boundary, end, true};
        }
        return {(begin & -STEP) + index * STEP, begin, boundary, false};
    }

    DEVICE bool needs_mask(const Step& step) const {
        return step.position < max(step.begin, seen_by_all_begin) ||
               step.position + STEP > min(step.end, seen_by_all_end);
    }

private:
    static DEVICE int count(u32 from, u32 to) { return from < to ? (to + STEP - 1) / STEP - from / STEP : 0; }

    int begin, boundary, end;
    int seen_by_all_begin, seen_by_all_end;
    int old_steps;
};
