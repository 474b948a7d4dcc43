// What a block of attention does: which queries, over which positions.
//
// A column is one query head of one row; an entry's columns are ordered by row. A block of THREADS takes up to COLUMNS
// of them for one K/V head, and leaves a partial result for each of its TEAMS. qdequant/kvcache/shapes.py picks these.
#pragma once
#include "octets.cuh"
#include "scoring.cuh"

struct WorkItem {
    u32 entry;
    u32 head;
    int first_column;  // among the entry's
    int part, parts;   // of the positions
    u32 first_part;    // where the partial result of part 0 goes; the other parts follow
};

// For entries with few rows, `plan` has listed the parts. The grid is (column blocks, heads, spans).
DEVICE WorkItem span_work(const Span& span) {
    const u32 first_span = blockIdx.z - span.part, block = blockIdx.y * gridDim.x + blockIdx.x;
    return {span.entry, blockIdx.y, int(blockIdx.x * COLUMNS), span.part, span.parts,
            first_span * gridDim.x * gridDim.y + block * span.parts};
}

// Prefills own runs of column blocks, with at most one to spare. The grid is (column blocks x heads, 1, parts).
DEVICE WorkItem prefill_work(u32 kv_heads, u32 group_size) {
    const auto first_block = [&](u32 index) {
        return u32(u64(record<Prefill>(header().prefills_at, index).rows_before) * group_size / COLUMNS) + index;
    };
    const u32 block = (gridDim.x - 1 - blockIdx.x) / kv_heads;  // late rows see the most, so they start first
    const u32 index = search(header().prefills, block, first_block);
    return {record<Prefill>(header().prefills_at, index).entry, blockIdx.x % kv_heads,
            int((block - first_block(index)) * COLUMNS), int(blockIdx.z), int(gridDim.z), blockIdx.x * gridDim.z};
}

// A block's columns, and what each of them may see.
struct Columns {
    int first, count;
    int group_size;             // query heads per K/V head
    int window, lookahead;      // a query sees fewer than `window` positions back, and up to `lookahead` ahead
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

// The positions that a block's columns see, in four stretches of which any may be empty:
//
//   begin         old_begin           recent_begin    fresh_begin             end
//     | sink tokens |        pages         |     ring      | the step's own rows |
//
// With RING_BY_ROW, a column takes only its own `ring_rows` newest positions from the ring. The pages then reach on to
// `old_end`, and each column sees a position past `recent_begin` in just one of the two stretches.
struct VisibleRange {
    int begin, old_begin, recent_begin, old_end, fresh_begin, end;
    int common_begin, common_end;  // of the positions that every column sees
    int ring_rows;

    DEVICE VisibleRange(const Columns& columns, const Entry& entry, int ring_rows) : ring_rows(ring_rows) {
        const int earliest = columns.position(0), latest = columns.position(columns.count - 1);
        begin = max(earliest + 1 - columns.window, 0);
        end = min(latest + 1 + columns.lookahead, int(entry.length));
        fresh_begin = FRESH ? max(columns.first_position, begin) : end;
        old_begin = HAS_SINK_TOKENS ? min(max(SINK_TOKENS, begin), fresh_begin) : begin;
        recent_begin = HAS_RING ? min(max(int(entry.recent_start), old_begin), fresh_begin) : fresh_begin;
        if constexpr (RING_BY_ROW) recent_begin = max(recent_begin, earliest + 1 - ring_rows);
        old_end = RING_BY_ROW ? max(recent_begin, latest + 1 - ring_rows) : recent_begin;
        common_begin = latest + 1 - columns.window;
        common_end = earliest + 1 + columns.lookahead;
    }
};

// What a block must know to merge and write its results, after the main loop.
struct EpilogueArgs {
    Columns columns;
    Scoring scoring;
    int part, parts;
    u32 first_part;
};

// All that a block's main loop and its epilogue must know.
struct BlockTask : EpilogueArgs {
    const AttendParameters& given;
    Entry entry;
    CachedHead head;
    u32 head_index;
    VisibleRange view;

    DEVICE u32 page_at(int position) const { return page_id(entry, head.page_index(position)); }
    DEVICE u32 row_at(int position) const { return entry.first_row + (position - columns.first_position); }
};

// Shares `count` columns among the block, and calls `visit(column, spread, is_real)` for this thread's parts. Whole
// warps call it, so that it may shuffle: lanes past the end repeat the last column, and must not store.
template <typename RowSpread, typename Visit>
DEVICE void for_each_column(int count, Visit visit) {
    constexpr int ROW_LANES = RowSpread::ROW_LANES;
    for (u32 index = threadIdx.x; index - lane_id() < count * ROW_LANES; index += THREADS) {
        const int column = index / ROW_LANES;
        visit(min(column, count - 1), RowSpread(index % ROW_LANES), column < count);
    }
}
