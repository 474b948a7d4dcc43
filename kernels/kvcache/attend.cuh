// A block of `attend`, around a main loop. work.cuh says how the work is shared out.
//
// A Loop lies in shared memory. It has `queries` to `put` operands in, and its `run` leaves each team's partials.
#pragma once
#include "output.cuh"

constexpr int SHORTEST_PART = 256;  // positions: fewer cost more to merge than they save

template <typename Loop>
struct Shared {
    union {
        Loop loop;
        TeamPartials partials;
    };
    Centers centers;
};

// Rotated keys need rotated queries. Columns past the block's last are zeros.
template <typename Queries>
DEVICE void stage_queries(const Rows& q, const Task& task, bool needs_product, Queries& queries, Centers& centers) {
    constexpr int N = ROW_OCTETS<Keys>;
    const Columns& columns = task.columns;
    for_each_column<Spread<Keys, N>>(COLUMNS, [&](int column, Spread<Keys, N> spread, bool is_real) {
        Octet octets[N] = {};
        if (column < columns.count) load_octets(q, columns.row(column), columns.head(column), spread, octets);
        if (Keys::ROTATED && __any_sync(ALL_LANES, column < columns.count)) rotate<Keys>(octets);
        if (Keys::CENTERED && needs_product) centers.multiply(task.head, column, spread, octets, is_real);
        if (!is_real) return;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const auto pair = [&](int j) { return finite_or_nan(pack_halves(octets[i][j], octets[i][QUAD + j])); };
            queries.put(column, spread.octet(i), {pair(0), pair(1), pair(2), pair(3)});
        }
    });
}

// Each plane of the grid past the spans clears one row of padding.
DEVICE void clear_padding(u32 row, u32 rows, const Output<Values>& out) {
    if (row >= rows || blockIdx.x != 0 || blockIdx.y != 0) return;
    for (u32 index = threadIdx.x; index < out.heads * Values::OCTETS; index += THREADS) {
        out.store(row, index / Values::OCTETS, index % Values::OCTETS * OCTET, Octet{});
    }
}

template <typename Loop>
DEVICE void attend_with(const AttendParameters& given) {
    static_assert(sizeof(Shared<Loop>) == SHARED_BYTES, "qdequant/kvcache/shapes.py computes the same size");
    extern __shared__ __align__(128) u8 dynamic_shared[];
    Shared<Loop>& shared = at<Shared<Loop>>(dynamic_shared, 0);
    const u32 kv_heads = given.memory.kv_heads, group_size = given.group_size, span = given.first_span + blockIdx.z;
    const Output<Values> out = {given.out, given.q.type, kv_heads * group_size};
    const Section section = section_of(given.memory);

    if (PROMPTS && header().prompts == 0) return;
    if (!PROMPTS && span >= section.spans) return clear_padding(header().rows + span - section.spans, given.rows, out);
    const Work work = PROMPTS ? prompt_work(kv_heads, group_size) : span_work(record<Span>(section.spans_at, span));
    const Entry entry = record<Entry>(section.entries_at, work.entry);
    // A graph that is replayed after an unlike plan skips whole entries: a part of one would leave its ticket drawn.
    if (entry.first_row + entry.rows > given.rows || blockIdx.z - work.part + work.parts > gridDim.z) return;

    const Columns columns = {work.first_column, min(int(entry.rows * group_size) - work.first_column, COLUMNS),
                             int(group_size), given.window, given.lookahead, entry.first_row, work.head * group_size,
                             first_new_position(entry)};
    if (columns.count <= 0) return;
    const View view(columns, entry);
    const int parts = max(min(min(work.parts, given.max_parts), (view.end - view.begin) / SHORTEST_PART), 1);
    if (work.part >= parts) return;
    const Task task = {entry, Head(given.memory, section.annex, entry.slot, work.head), given.fresh, work.head,
                       columns, view, Scoring(given.scale, given.softcap), work.part, parts};

    // The queries come first, or their loads would queue behind all the tiles.
    stage_queries(given.q, task, task.scoring.capped || given.sinks, shared.loop.queries, shared.centers);
    shared.centers.fetch_values(task.head);
    shared.loop.run(task, shared.centers, shared.partials);
    if constexpr (Values::CENTERED) commit_copies(), wait_for_copies();
    __syncthreads();

    int teams = TEAMS;
    if (parts > 1) {
        Partial* published = static_cast<Partial*>(given.published) + u64(work.first_part) * COLUMNS;
        const bool is_last = publish(shared.partials, columns.count, published + work.part * COLUMNS,
                                     given.tickets + work.first_part, parts);
        if (!is_last) return;
        teams = collect(shared.partials, columns.count, published, parts);
    }
    write_output(shared.partials, teams, columns, task.scoring, {given.sinks, given.sink_type}, shared.centers, out);
}
