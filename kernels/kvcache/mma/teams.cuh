// How a block's warps share its work.
//
// They form TEAMS teams, which take turns at the positions, a step of STEP_TILES tiles each. Within a team, either
// COLUMN_WARPS warps share out the columns, COLUMN_TILES times 8 each, or SLICES warps share out the groups of a row
// that is too wide for one warp's registers.
#pragma once
#include "../work.cuh"

constexpr int TEAM_THREADS = COLUMN_WARPS * SLICES * WARP;

static_assert(COLUMN_WARPS == 1 || SLICES == 1);
static_assert(THREADS == TEAMS * TEAM_THREADS && COLUMNS == COLUMN_WARPS * COLUMN_TILES * COLUMN_TILE);

DEVICE int team_id() { return TEAMS == 1 ? 0 : threadIdx.x / TEAM_THREADS; }
DEVICE int team_thread() { return threadIdx.x % TEAM_THREADS; }
DEVICE int first_warp_column() { return COLUMN_WARPS == 1 ? 0 : team_thread() / WARP * COLUMN_TILES * COLUMN_TILE; }

// The warp's number in its team, read anew. The compiler would otherwise keep each address that follows from it in a
// register for the whole loop, and a prefill's sums leave too few.
DEVICE int team_warp_anew() {
    u32 thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread % TEAM_THREADS / WARP;
}

DEVICE void sync_team() {
    if constexpr (TEAM_THREADS == WARP) __syncwarp();
    else if constexpr (TEAMS == 1) __syncthreads();
    else sync_at<TEAM_THREADS>(1 + team_id());
}

template <typename S>
constexpr int SLICE_GROUPS = (S::GROUPS + SLICES - 1) / SLICES;

DEVICE int slice_id() { return SLICES == 1 ? 0 : team_thread() / WARP; }

// The warp's `i`th group, and whether side S has that one.
DEVICE int slice_group(int i) { return i * SLICES + slice_id(); }

template <typename S>
DEVICE bool slice_has(int i) { return (i + 1) * SLICES <= S::GROUPS || slice_group(i) < S::GROUPS; }
