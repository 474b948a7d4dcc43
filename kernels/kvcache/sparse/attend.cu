// Sparse attention. A block takes one row's columns of one K/V head, and reads only the positions that the row has
// picked. Its warps take turns at gathering 16 of those into a float16 tile.
//
// The grid is (column blocks x parts, heads, rows).
#include "../attend.cuh"
#include "../mma/operands.cuh"
#include "../mma/softmax.cuh"
#include "../unpack.cuh"
#include "blocks.cuh"

constexpr int PICKED_POSITIONS = PICKED_BLOCKS * BLOCK_POSITIONS, NO_POSITION = -1;

// The positions that a row sees, numbered from 0.
class SeenPositions {
public:
    DEVICE SeenPositions(const int* picks, int own)
        : picks(picks), skipped(max((own + 1) / BLOCK_POSITIONS - PICKED_BLOCKS, 0) * BLOCK_POSITIONS),
          count(own + 1 - skipped) {}

    DEVICE int operator[](int index) const {
        if (index >= count) return NO_POSITION;
        if (skipped == 0 || index >= PICKED_POSITIONS) return index + skipped;
        return picks[index / BLOCK_POSITIONS] * BLOCK_POSITIONS + index % BLOCK_POSITIONS;
    }

    const int* const picks;
    const int skipped, count;
};

// A run over those numbers. None is past the row's own position, so its mask hides only what lies past the last.
using SeenRun = Run<Stretch::OWN, Keys::Fresh, Values::Fresh, 1>;

struct GatheredTiles {
    Float16Rows<Keys::GROUPS, TILE> keys;
    Float16Rows<Values::GROUPS, TILE> values;
};

struct SparseLoop {
    QueryFragments queries;
    GatheredTiles tiles[TEAMS];

    DEVICE void run(const BlockTask& task, const Centers& centers, TeamPartials& partials) {
        const SeenPositions seen(task.given.picks + u64(blockIdx.z) * PICKED_BLOCKS, task.columns.position(0));
        const SeenRun run(0, seen.count, 0, 0);
        const int stride = TEAMS * task.parts * TILE;
        int first = (uniform(team_id()) * task.parts + task.part) * TILE, position = seen[first + lane_id() % TILE];
        wait_for_copies();
        __syncthreads();

        MmaAttention attention(queries, task, centers, nullptr);
        GatheredTiles& own = tiles[team_id()];
        const u8* bytes = reinterpret_cast<const u8*>(&own);
#pragma unroll 1
        for (; first < seen.count; first += stride) {
            const int next = seen[first + stride + lane_id() % TILE];
            Unpacker<Keys, TILE, WARP>::fill(task, centers, position, own.keys);
            Unpacker<Values, TILE, WARP>::fill(task, centers, position, own.values);
            __syncwarp();
            const UncenteredGroups<SeenRun> none(bytes, centers);
            attention.add(PackedStep<SeenRun>(bytes), none, run, first, first + TILE > seen.count);
            __syncwarp();
            position = next;
        }
        __syncthreads();  // the partials take the place of this struct
        attention.store(partials[team_id()]);
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) attend(const AttendParameters given) {
    if (header().spill) take_turn();
    if (blockIdx.z >= header().rows) {
        take_turn();
        return clear_padding(given, blockIdx.z);
    }
    const SparseRow row(given.memory, blockIdx.z);
    const int group_size = given.group_size, part = blockIdx.x % given.max_parts;
    const int first_head = blockIdx.x / given.max_parts * COLUMNS;
    const Columns columns = {int(blockIdx.z - row.entry.first_row) * group_size + first_head,
                             min(group_size - first_head, COLUMNS), group_size, given.window, 0, row.entry.first_row,
                             blockIdx.y * group_size, first_new_position(row.entry)};
    const int steps = (SeenPositions(nullptr, row.position).count + TILE - 1) / TILE;
    const int parts = min((steps + TEAMS - 1) / TEAMS, given.max_parts);
    const u32 first_part = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x - part;
    const EpilogueArgs epilogue = {columns, Scoring::of(given.scale, given.softcap), part, parts, first_part};
    const CachedHead head(given.memory, nullptr, row.entry.slot, blockIdx.y);
    const BlockTask task = {epilogue, given, row.entry, head, blockIdx.y, {columns, row.entry, given.ring_rows}};
    take_turn();
    if (part < parts) carry_out<SparseLoop>(task);
}
