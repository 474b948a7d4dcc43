// The kernel of `attend`. work.cuh says how the work is shared out, and softmax.cuh how a warp does its share.
#include "merge.cuh"
#include "operands.cuh"
#include "pipeline.cuh"

template <bool TEAM_UNPACKS>
struct Inputs {
    QueryFragments queries;
    Stage stages[TEAMS][STAGES];

    template <typename R>
    DEVICE const PackedStep<R>& operands(const PackedStep<R>& packed) { return packed; }
};

template <>
struct Inputs<true> : Inputs<false> {
    UnpackedStep unpacked;

    template <typename R>
    DEVICE const UnpackedStep& operands(const PackedStep<R>& packed) {
        unpacked.fill(packed);
        return unpacked;
    }
};

union Shared {
    Inputs<(TEAM_WARPS > 1)> inputs;
    TeamPartials partials;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "qdequant/kvcache/shapes.py computes the same size");

// Rotated keys need rotated queries. Columns past the block's last are zeros.
DEVICE void stage_queries(const Rows& q, const Columns& columns, QueryFragments& queries) {
    for_each_column<ROW_OCTETS>(COLUMNS, [&](int column, Spread<ROW_OCTETS> spread, bool is_real) {
        Octet octets[ROW_OCTETS] = {};
        if (column < columns.count) load_octets(q, columns.row(column), columns.head(column), spread, octets);
        if (Keys::ROTATED && __any_sync(ALL_LANES, column < columns.count)) rotate(octets);
        if (!is_real) return;
#pragma unroll
        for (int i = 0; i < ROW_OCTETS; ++i) {
            const Octet& x = octets[i];
            const int octet = spread.octet(i), lane = column % COLUMN_TILE * GROUP_LANES + octet % GROUP_LANES;
            const auto pair = [&](int j) { return finite_or_nan(pack_halves(x[j], x[QUAD + j])); };
            queries[column / COLUMN_TILE][octet / GROUP_LANES][lane] = {pair(0), pair(1), pair(2), pair(3)};
        }
    });
}

// One team's way through its steps: every `stride`th one.
struct Walk {
    const View& view;
    const Columns& columns;
    const Scoring& scoring;
    Shared& shared;
    Pipeline& pipeline;
    int step, stride;

    template <typename R>
    DEVICE void through(const R& run, Attention& attention) {
#pragma unroll 1
        for (const int end_step = run.end_step(); step < end_step; step += stride) {
            const int position = run.position(step);
            const bool needs_mask = view.needs_mask(run, position);
            PackedStep<R> packed(pipeline.take(step));
            if (needs_mask) packed.hide_values_outside(run, position);
            attention.add(shared.inputs.operands(packed), shared.inputs.queries, scoring, columns, run, position,
                          needs_mask);
        }
    }
};

// Leaves each team's result in `shared.partials`. The teams of all `parts` blocks take turns at the steps.
DEVICE void attend_to_part(const Head& head, const Entry& entry, const View& view, int part, int parts, const Rows& q,
                           const Columns& columns, const Scoring& scoring, Shared& shared) {
    // The first warps stage the queries, so they take the last turn, which may come up once less.
    const int first = (TEAMS - 1 - team_id()) * parts + part, stride = TEAMS * parts;
    stage_queries(q, columns, shared.inputs.queries);  // first, or its loads would queue behind all the tiles
    Pipeline pipeline(head, entry, view, first, stride, shared.inputs.stages[team_id()]);
    __syncthreads();

    Attention attention;
    Walk walk = {view, columns, scoring, shared, pipeline, first, stride};
    walk.through(view.old, attention);
    if constexpr (RING_PAIR_BYTES > 0) walk.through(view.recent, attention);
    __syncthreads();  // the partials take the place of the inputs
    attention.store(shared.partials[team_id()] + first_warp_column());
    __syncthreads();
}

// Each plane of the grid past the spans clears one row of padding.
DEVICE void clear_padding(u32 rows, const Output& out) {
    const u32 row = header().rows + (blockIdx.z - header().spans);
    if (row >= rows || blockIdx.x != 0 || blockIdx.y != 0) return;
    for (u32 index = threadIdx.x; index < out.heads * OCTETS; index += THREADS) {
        out.store(row, index / OCTETS, index % OCTETS * OCTET, Octet{});
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) attend(const AttendParameters given) {
    extern __shared__ Shared dynamic_shared[];
    Shared& shared = dynamic_shared[0];
    const u32 kv_heads = given.memory.kv_heads, group_size = given.group_size, rows = given.rows;
    const Output out = {given.out, given.q.type, kv_heads * group_size};

    if (PROMPTS && header().prompts == 0) return;
    if (!PROMPTS && blockIdx.z >= header().spans) return clear_padding(rows, out);
    const Work work = PROMPTS ? prompt_work(kv_heads, group_size) : span_work();
    const Entry entry = record<Entry>(work.entry_at);
    const int entry_rows = row_count(work.entry_at);
    // A graph that is replayed after an unlike plan skips whole entries: a part of one would leave its ticket drawn.
    if (entry.first_row + entry_rows > rows || blockIdx.z - work.part + work.parts > gridDim.z) return;

    const Columns columns = {work.first_column, min(int(entry_rows * group_size) - work.first_column, COLUMNS),
                             int(group_size), given.window, entry.first_row, work.head * group_size,
                             int(entry.length) - entry_rows};
    if (columns.count <= 0) return;
    const View view(columns, entry.recent_start);
    const int parts = max(min(min(work.parts, given.max_parts), view.recent.end_step() / MIN_PART_STEPS), 1);
    if (work.part >= parts) return;

    attend_to_part(Head(given.memory, work.head), entry, view, work.part, parts, given.q, columns,
                   Scoring(given.scale, given.softcap), shared);
    int teams = TEAMS;
    if (parts > 1) {
        Partial* published = static_cast<Partial*>(given.published) + u64(work.first_part) * COLUMNS;
        const bool is_last = publish(shared.partials, columns.count, published + work.part * COLUMNS,
                                     given.tickets + work.first_part, parts);
        if (!is_last) return;
        teams = collect(shared.partials, columns.count, published, parts);
    }
    write_output(shared.partials, teams, columns, {given.sinks, given.sink_type}, out);
}
