// A team's queue of steps on their way from global to shared memory, still packed.
#pragma once
#include "work.cuh"

static_assert(STAGES == 2, "`take` alternates between two");

struct __align__(16) Stage {
    u8 tiles[OldRun::STEP_BYTES > RecentRun::STEP_BYTES ? OldRun::STEP_BYTES : RecentRun::STEP_BYTES];
};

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

// Serves steps `first`, `first + stride` and so on, fetching one ahead.
class Pipeline {
public:
    DEVICE Pipeline(const Head& head, const Entry& entry, const View& view, int first, int stride, Stage* stages)
        : head(head), entry(entry), view(view), stride(stride), stages(stages) {
        fetch(first, stages[0].tiles);
    }

    // Waits for `step`, the next in turn. Its tiles stay valid until the next call.
    DEVICE const u8* take(int step) {
        wait_for_copies();
        sync_team();
        fetch(step + stride, stages[slot].tiles);
        slot = slot ? 0 : 1;
        return stages[slot].tiles;
    }

private:
    DEVICE void fetch(int step, u8* tiles) const {
        if (step < view.recent.first_step) {
            const u32 position = view.old.position(step);
            copy_as_team<OldRun::STEP_BYTES>(tiles, head.page_tile<Keys>(page_of(entry, position), position));
        } else if (RING_PAIR_BYTES && step < view.recent.end_step()) {
            const u32 position = view.recent.position(step), page = page_of(entry, position);
            constexpr int KEY_BYTES = Keys::Recent::TILE_BYTES, VALUE_BYTES = Values::Recent::TILE_BYTES;
            copy_as_team<KEY_BYTES>(tiles, head.recent_tile<Keys>(page, entry.slot, position));
            copy_as_team<VALUE_BYTES>(tiles + KEY_BYTES, head.recent_tile<Values>(page, entry.slot, position));
        }
        commit_copies();
    }

    const Head& head;
    const Entry& entry;
    const View& view;
    const int stride;
    Stage* const stages;
    int slot = 1;  // of the step that was taken last
};
