// `attend` by `mma`. teams.cuh says how the warps share a block's work, and softmax.cuh how each does its share.
#include "../attend.cuh"
#include "operands.cuh"
#include "pipeline.cuh"
#include "softmax.cuh"

// What the warps of a team pass to each other, by how they share the work.
template <bool BY_COLUMNS, bool BY_SLICES>
struct TeamMemory {
    template <typename R>
    DEVICE const PackedStep<R>& operands(const PackedStep<R>& packed, const UncenteredGroups<R>&) { return packed; }
    DEVICE Exchange* exchange() { return nullptr; }
};

template <>
struct TeamMemory<true, false> : TeamMemory<false, false> {
    UnpackedStep unpacked[TEAMS];

    template <typename R>
    DEVICE const UnpackedStep& operands(const PackedStep<R>& packed, const UncenteredGroups<R>& uncentered) {
        unpacked[team_id()].fill(packed, uncentered);
        return unpacked[team_id()];
    }
};

template <>
struct TeamMemory<false, true> : TeamMemory<false, false> {
    Exchange exchanges[TEAMS];

    DEVICE Exchange* exchange() { return exchanges + team_id(); }
};

struct MmaLoop : TeamMemory<(COLUMN_WARPS > 1), (SLICES > 1)> {
    QueryFragments queries;
    Stage stages[TEAMS][STAGES];

    // The teams of all the parts' blocks take turns at the steps.
    DEVICE void run(const BlockTask& task, const Centers& centers, TeamPartials& partials) {
        // The first warps have staged the queries, so they take the last turn, which may come up once less.
        const int stride = TEAMS * task.parts;
        int step = (TEAMS == 1 ? 0 : TEAMS - 1 - uniform(team_id())) * task.parts + task.part;
        const Runs runs(task.view, task.row_at(task.view.fresh_begin));
        Pipeline pipeline(task, runs, step, stride, stages[team_id()]);
        wait_for_copies<1>();  // for the centres, and not yet for the first step
        __syncthreads();

        MmaAttention attention(queries, task, centers, exchange());
        const auto walk = [&]<typename R>(const R& run) {
#pragma unroll 1
            for (const int end_step = run.end_step(); step < end_step; step += stride) {
                const int position = run.position(step);
                const bool needs_mask = run.needs_mask(task.view, position);
                const u8* tiles = pipeline.take(step);
                PackedStep<R> packed(tiles);
                if (needs_mask) packed.hide_values_outside(run, position);
                const UncenteredGroups<R> uncentered(tiles, centers);
                attention.add(operands(packed, uncentered), uncentered, run, position, needs_mask);
            }
        };
        if constexpr (HAS_SINK_TOKENS) walk(runs.sink_tokens);
        walk(runs.old);
        if constexpr (HAS_RING) walk(runs.recent);
        if constexpr (FRESH) walk(runs.fresh);
        __syncthreads();  // the partials take the place of this struct
        attention.store(partials[team_id()]);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) attend(const AttendParameters given) {
    attend_with<MmaLoop>(given);
}

extern "C" __global__ void __launch_bounds__(THREADS) merge_parts(const AttendParameters given) {
    if constexpr (MERGES_APART) merge_apart<MmaLoop>(given);
}
