// A block of `attend`, around a main loop. work.cuh says how the work is shared out.
//
// A Loop lies in shared memory. It has `queries` to `put` operands in, and its `run` waits for the centres and leaves
// each team's partials.
#pragma once
#include "../common/dependent.cuh"
#include "output.cuh"
#include "queries.cuh"

// In positions. A merge costs as much as several steps, and hardly more for having more parts.
constexpr int SHORTEST_SPLIT = 512, SHORTEST_PART = PREFILLS ? 256 : 128;
constexpr int PREFETCHED_TILES = 8;

template <typename Loop>
struct SharedStorage {
    union {
        Loop loop;
        TeamPartials partials;
    };
    Centers centers;

    static DEVICE SharedStorage& of_block() {
        static_assert(sizeof(SharedStorage) == SHARED_BYTES, "qdequant/kvcache/shapes.py computes the same size");
        extern __shared__ __align__(128) u8 dynamic_shared[];
        return at<SharedStorage>(dynamic_shared, 0);
    }
};

// In a model, the kernel ahead is a short `append` that leaves memory idle. The parts share out the first tiles.
DEVICE void prefetch_first_tiles(const BlockTask& task) {
    const int position = (task.view.old_begin / TILE + int(threadIdx.x) * task.parts + task.part) * TILE;
    if (PREFILLS || threadIdx.x >= PREFETCHED_TILES || position >= task.view.old_end) return;
    prefetch_in_bulk(task.head.old_tile<Keys>(task.page_at(position), position), PagePair::BYTES);
}

// Calls `visit(task)` if the block has one. The look-ups overlap with the kernel ahead.
template <bool READS_TILES, typename Visit>
DEVICE void with_task(const AttendParameters& given, Visit visit) {
    if (header().spill) take_turn();
    const u32 group_size = given.group_size, span = given.first_span + blockIdx.z;
    const Section section = section_of(given.memory);
    if (PREFILLS && header().prefills == 0) return;
    if (!PREFILLS && span >= section.spans) {
        take_turn();
        return clear_padding(given, header().rows + span - section.spans);
    }
    const WorkItem work =
        PREFILLS ? prefill_work(given.memory.kv_heads, group_size) : span_work(record<Span>(section.spans_at, span));
    const Entry entry = record<Entry>(section.entries_at, work.entry);
    // A graph that is replayed after an unlike plan skips whole entries: a part of one would leave its ticket drawn.
    if (entry.first_row + entry.rows > given.rows || blockIdx.z - work.part + work.parts > gridDim.z) return;

    const Columns columns = {work.first_column, min(int(entry.rows * group_size) - work.first_column, COLUMNS),
                             int(group_size), given.window, given.lookahead, entry.first_row, work.head * group_size,
                             first_new_position(entry)};
    if (columns.count <= 0) return;
    const VisibleRange view(columns, entry, given.ring_rows);
    const int length = view.end - view.begin;
    const int parts = length < SHORTEST_SPLIT ? 1 : min(min(work.parts, given.max_parts), length / SHORTEST_PART);
    if (work.part >= parts) return;
    const EpilogueArgs epilogue = {columns, Scoring::of(given.scale, given.softcap), work.part, parts, work.first_part};
    const CachedHead head(given.memory, section.overflow, entry.slot, work.head);
    const BlockTask task = {epilogue, given, entry, head, work.head, view};
    if constexpr (READS_TILES) prefetch_first_tiles(task);
    take_turn();
    visit(task);
}

DEVICE Partial* published_parts(const AttendParameters& given, const EpilogueArgs& epilogue) {
    return static_cast<Partial*>(given.published) + u64(epilogue.first_part) * COLUMNS;
}

template <typename Loop>
DEVICE void finish(const AttendParameters& given, const EpilogueArgs epilogue, SharedStorage<Loop>& shared) {
    int teams = TEAMS;
    if (epilogue.parts > 1) {
        publish(shared.partials, epilogue.columns.count, published_parts(given, epilogue) + epilogue.part * COLUMNS);
        if (MERGES_APART || !is_last_to_publish(given.tickets + epilogue.first_part, epilogue.parts)) return;
        teams = collect(shared.partials, epilogue.columns.count, published_parts(given, epilogue), epilogue.parts);
    }
    write_output(shared.partials, teams, given, epilogue, shared.centers);
}

template <typename Loop>
DEVICE void carry_out(const BlockTask& task) {
    __shared__ EpilogueArgs epilogue;  // the loop has no registers to keep it in
    if (threadIdx.x == 0) epilogue = task;
    SharedStorage<Loop>& shared = SharedStorage<Loop>::of_block();
    shared.centers.fetch(task);
    stage_queries(task, shared.loop.queries, shared.centers);  // first, or its loads would queue behind the tiles
    shared.loop.run(task, shared.centers, shared.partials);
    __syncthreads();
    finish(task.given, epilogue, shared);
}

template <typename Loop>
DEVICE void attend_with(const AttendParameters& given) {
    with_task<true>(given, [](const BlockTask& task) { carry_out<Loop>(task); });
    take_turn();
}

// A second launch on the same grid, for results too wide for one block to merge. Each part's block takes some columns.
template <typename Loop>
DEVICE void merge_apart(const AttendParameters& given) {
    with_task<false>(given, [&](BlockTask task) {
        const int share = (task.columns.count + task.parts - 1) / task.parts, first = task.part * share;
        if (task.parts == 1 || first >= task.columns.count) return;
        task.columns.first += first;
        task.columns.count = min(share, task.columns.count - first);

        SharedStorage<Loop>& shared = SharedStorage<Loop>::of_block();
        shared.centers.fetch(task);
        if (Keys::CENTERED && given.sinks) {  // for the products with the centre
            stage_queries(task, shared.loop.queries, shared.centers);
            __syncthreads();
        }
        wait_for_copies();
        const Partial* published = published_parts(given, task) + first;
        const int teams = collect(shared.partials, task.columns.count, published, task.parts);
        write_output(shared.partials, teams, given, task, shared.centers);
    });
    take_turn();
}
