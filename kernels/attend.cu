// The kernel of `attend`. work.cuh says how the work is shared out, and softmax.cuh how a warp does its share.
#include "merge.cuh"

union Shared {
    struct {
        QueryFragments queries;
        Stage stages[TEAMS][STAGES];
    } inputs;
    TeamPartials partials;
};
static_assert(sizeof(Shared) == SHARED_BYTES, "qdequant/kvcache/shapes.py computes the same size");

template <typename F>
DEVICE void copy_tiles(u8* to, const u8* from) {
    constexpr int BYTES = STEP_TILES * F::TILE_BYTES, ROUND = TEAM_THREADS * COPY_BYTES;
    const int offset = team_thread() * COPY_BYTES;
#pragma unroll
    for (int done = 0; done < BYTES; done += ROUND) {
        if (done + ROUND <= BYTES || offset < BYTES - done) copy_async(to + offset + done, from + offset + done);
    }
}

DEVICE void fetch(const Head& head, const Entry& entry, const Step& step, Stage& stage) {
    const u32 page = page_of(entry, step.position);
    if (step.is_recent) {
        copy_tiles<Keys::Recent>(stage.keys, head.recent_tile<Keys>(page, entry.slot, step.position));
        copy_tiles<Values::Recent>(stage.values, head.recent_tile<Values>(page, entry.slot, step.position));
    } else {
        copy_tiles<Keys::Old>(stage.keys, head.page_tile<Keys>(page, step.position));
        copy_tiles<Values::Old>(stage.values, head.page_tile<Values>(page, step.position));
    }
}

// Rotated keys need rotated queries. Columns past the block's last are zeros.
DEVICE void stage_queries(const Rows& q, const Columns& columns, QueryFragments& queries) {
    for_each_octet(COLUMNS, threadIdx.x, THREADS, [&](int column, int octet, bool) {
        Octet octets[1] = {};
        if (column < columns.count) q.load(columns.row(column), columns.head(column), octet * OCTET, 0, octets);
        if constexpr (Keys::ROTATED) rotate(octets);
        const Octet& x = octets[0];
        const int lane = column % COLUMN_TILE * GROUP_LANES + octet % GROUP_LANES;
        queries[column / COLUMN_TILE][octet / GROUP_LANES][lane] = {
            pack_halves(x[0], x[4]), pack_halves(x[1], x[5]), pack_halves(x[2], x[6]), pack_halves(x[3], x[7])};
    });
    __syncthreads();
}

// Runs steps [first, last) and leaves each team's result in `shared.partials`.
DEVICE void run_steps(const Head& head, const Entry& entry, const Steps& steps, int first, int last, const Rows& q,
                      const Columns& columns, const Scoring& scoring, Shared& shared) {
    Stage* stages = shared.inputs.stages[team_id()];
    const auto prefetch = [&](int index, int slot) {
        if (index < last) fetch(head, entry, steps[index], stages[slot]);
        commit_copies();
    };
    first += team_id();
#pragma unroll 1
    for (int slot = 0; slot < STAGES - 1; ++slot) prefetch(first + slot * TEAMS, slot);
    stage_queries(q, columns, shared.inputs.queries);

    Attention attention;
    int slot = 0, free_slot = STAGES - 1;
#pragma unroll 1
    for (int index = first; index < last; index += TEAMS) {
        wait_for_copies<STAGES - 2>();
        sync_team();
        prefetch(index + (STAGES - 1) * TEAMS, free_slot);
        const Step step = steps[index];
        const Stage& stage = stages[slot];
        const QueryFragments& queries = shared.inputs.queries;
        const bool masked = steps.needs_mask(step);
        if (step.is_recent) attention.add<Keys::Recent, Values::Recent>(stage, queries, scoring, columns, step, masked);
        else attention.add<Keys::Old, Values::Old>(stage, queries, scoring, columns, step, masked);
        free_slot = slot;
        slot = slot == STAGES - 1 ? 0 : slot + 1;
    }
    __syncthreads();  // the partials take the place of the inputs
    attention.store(shared.partials[team_id()] + first_warp_column());
    __syncthreads();
}

// Each row of the grid past the spans clears one row of padding.
DEVICE void clear_padding(u32 rows, const Output& out) {
    const u32 row = header().rows + (blockIdx.y - header().spans);
    if (row >= rows || blockIdx.x != 0) return;
    for (u32 index = threadIdx.x; index < out.heads * OCTETS; index += THREADS) {
        out.store(row, index / OCTETS, index % OCTETS * OCTET, Octet{});
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    attend(u8* pool, u8* rings, u32 layer, u32 kv_heads, u32 rows, u32 group_size, const void* q, FloatType type,
           i64 q_row_stride, i64 q_head_stride, void* output, float scale, float softcap, int window,
           const void* sink_logits, FloatType sink_type, u32* tickets, Partial* published, u32 column_blocks,
           int max_parts) {
    extern __shared__ Shared dynamic_shared[];
    Shared& shared = dynamic_shared[0];
    const Output out = {output, type, kv_heads * group_size};

    if (PROMPTS && header().prompts == 0) return;
    if (!PROMPTS && blockIdx.y >= header().spans) return clear_padding(rows, out);
    const Work work = PROMPTS ? prompt_work(kv_heads, group_size) : span_work(column_blocks);
    const Entry entry = record<Entry>(work.entry_at);
    const int entry_rows = row_count(work.entry_at);
    // A graph that is replayed after an unlike plan skips whole entries: a part of one would leave its ticket drawn.
    if (entry.first_row + entry_rows > rows || blockIdx.y - work.part + work.parts > gridDim.y) return;

    const Columns columns = {work.first_column, min(int(entry_rows * group_size) - work.first_column, COLUMNS),
                             int(group_size), window, entry.first_row, work.head * group_size,
                             int(entry.length) - entry_rows};
    if (columns.count <= 0) return;
    const Steps steps(columns, entry.recent_start);
    const int parts = max(min(min(work.parts, max_parts), steps.size() / (MIN_PART / STEP)), 1);
    if (work.part >= parts) return;

    const int first = u32(steps.size() * work.part) / parts, last = u32(steps.size() * (work.part + 1)) / parts;
    run_steps(Head(pool, rings, layer, work.head), entry, steps, first, last, {q, type, q_row_stride, q_head_stride},
              columns, {scale, softcap}, shared);
    if (parts > 1) {
        published += u64(work.first_part) * COLUMNS;
        const bool is_last = publish(shared.partials, columns.count, published + work.part * COLUMNS,
                                     tickets + work.first_part, parts);
        if (!is_last) return;
        collect(shared.partials, columns.count, published, parts);
    }
    write_output(shared.partials, columns, {sink_logits, sink_type}, out);
}
