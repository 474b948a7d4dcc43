// A team's queue of steps on their way from global to shared memory, still packed.
#pragma once
#include "runs.cuh"

static_assert(STAGES == 2, "`take` alternates between two");

struct __align__(16) Stage {
    u8 tiles[STAGE_BYTES];
};
static_assert(SinkTokenRun::STEP_BYTES <= STAGE_BYTES && OldRun::STEP_BYTES <= STAGE_BYTES);
static_assert(RecentRun::STEP_BYTES <= STAGE_BYTES && (!FRESH || FreshRun::STEP_BYTES <= STAGE_BYTES));

template <int BYTES>
DEVICE void copy_as_team(u8* to, const u8* from) {
    constexpr int ROUND = TEAM_THREADS * COPY_BYTES;
    const int offset = team_thread() * COPY_BYTES;
    to += offset, from = settled(from + offset);
#pragma unroll
    for (int done = 0; done < BYTES; done += ROUND) {
        if (done + ROUND <= BYTES || offset < BYTES - done) copy_async(to + done, from + done);
    }
}

// Copies a step whose keys and values may lie apart.
template <typename R>
DEVICE void copy_sides(u8* to, const u8* keys, const u8* values) {
    copy_as_team<R::KeyFormat::TILE_BYTES>(to, keys);
    if constexpr (!LATENT) copy_as_team<R::ValueFormat::TILE_BYTES>(to + R::VALUES_AT, values);
}

// Serves steps `first`, `first + stride` and so on, fetching one ahead.
class Pipeline {
public:
    DEVICE Pipeline(const BlockTask& task, const Runs& runs, int first, int stride, Stage* stages)
        : task(task), runs(runs), stride(stride), stages(stages) {
        if (HAS_SINK_TOKENS && first < runs.old.first_step) fetch_sink_tokens(stages[0].tiles);
        else fetch(first, stages[0].tiles);
        commit_copies();
    }

    // Waits for `step`, the next in turn. Its tiles stay valid until the next call.
    DEVICE const u8* take(int step) {
        wait_for_copies();
        sync_team();
        fetch(step + stride, stages[slot].tiles);
        commit_copies();
        slot = slot ? 0 : 1;
        return stages[slot].tiles;
    }

private:
    DEVICE void fetch_sink_tokens(u8* tiles) const {
        const u32 page = Keys::HAS_SINK_TOKENS && Values::HAS_SINK_TOKENS ? 0 : task.page_at(0);
        copy_sides<SinkTokenRun>(tiles, task.head.sink_token_tile<Keys>(page), task.head.sink_token_tile<Values>(page));
    }

    DEVICE void fetch(int step, u8* tiles) const {
        const CachedHead& head = task.head;
        if (step < runs.recent.first_step) {
            const u32 position = runs.old.position(step);
            copy_as_team<OldRun::STEP_BYTES>(tiles, head.old_tile<Keys>(task.page_at(position), position));
        } else if (HAS_RING && step < runs.fresh.first_step) {
            const u32 position = runs.recent.position(step);
            const u32 page = Keys::HAS_RING && Values::HAS_RING ? 0 : task.page_at(position);
            const u8* keys = head.recent_tile<Keys>(page, position);
            copy_sides<RecentRun>(tiles, keys, head.recent_tile<Values>(page, position));
        } else if (FRESH && step < runs.fresh.end_step()) {
            const u32 row = task.row_at(runs.fresh.position(step));
            copy_as_team<FreshRun::STEP_BYTES>(tiles, fresh_tile<Keys>(task.given.fresh, task.head_index, row));
        }
    }

    const BlockTask& task;
    const Runs& runs;
    const int stride;
    Stage* const stages;
    int slot = 1;  // of the step that was taken last
};
