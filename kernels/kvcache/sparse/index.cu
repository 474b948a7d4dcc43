// The indexer of sparse attention, which picks each row's blocks in three launches.
//
// A block's key is the mean of its positions' raw keys, normalized, and turned as its first position. The pages keep
// both kinds in float16, so a sequence may be forked or taken back anywhere. A block's key lies in its last page:
//
//     | the layer's heads | a raw key for each position | a key for each block |
#include "../../model/math.cuh"
#include "../rope.cuh"
#include "blocks.cuh"
#include "top_blocks.cuh"

constexpr int INDEX_GROUPS = (INDEX_WIDTH + GROUP - 1) / GROUP, INDEX_DIM = INDEX_GROUPS * GROUP;  // of a padded row
constexpr int HEAD_TILE = 8, HEAD_TILES = (INDEX_HEADS + HEAD_TILE - 1) / HEAD_TILE;

class IndexKeys {
public:
    DEVICE IndexKeys(const IndexParameters& given, const Entry& entry)
        : given(given), entry(entry), page_size(1u << given.memory.page_shift) {}

    DEVICE u16* raw(u32 position) const { return in_page_of(position) + (position & page_size - 1) * INDEX_DIM; }

    DEVICE u16* of_block(u32 block) const {
        const u32 last = block * BLOCK_POSITIONS + BLOCK_POSITIONS - 1;
        return in_page_of(last) + (page_size + (last & page_size - 1) / BLOCK_POSITIONS) * INDEX_DIM;
    }

private:
    DEVICE u16* in_page_of(u32 position) const {
        const u32 page = page_id(entry, position >> given.memory.page_shift);
        return reinterpret_cast<u16*>(given.memory.pool + page * given.memory.page_bytes + given.index_in_page);
    }

    const IndexParameters& given;
    const Entry& entry;
    const u32 page_size;
};

// A lane's channels of a head: `lane_id()`, and every 32nd after it.
using LaneChannels = float[INDEX_GROUPS];

DEVICE int own_channel(int i) { return i * WARP + lane_id(); }

DEVICE float projected(const Rows& rows, u32 row, u32 head, int channel) {
    return channel < INDEX_WIDTH ? ProjectedHead(rows, row, head, nullptr).values[channel] : 0;
}

DEVICE void store_normalized_and_turned(const LaneChannels& values, const float* weights, u32 position,
                                        const Rope& rope, u16* out) {
    __shared__ float normalized[INDEX_DIM];
    float squares = 0;
#pragma unroll
    for (const float value : values) squares = fmaf(value, value, squares);
    const float factor = reciprocal_root(warp_sum(squares) * (1.0f / INDEX_WIDTH) + rope.epsilon);
#pragma unroll
    for (int i = 0; i < INDEX_GROUPS; ++i) {
        normalized[own_channel(i)] = own_channel(i) < INDEX_WIDTH ? values[i] * factor * weights[own_channel(i)] : 0;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < INDEX_GROUPS; ++i) {
        const int channel = own_channel(i);
        float value = normalized[channel];
        if (channel < TURNED) {
            const u32 angle = rope.frequencies[channel % PAIRS] * position;
            value = turn(value, normalized[(channel + PAIRS) % TURNED], channel < PAIRS, angle) * rope.magnitude;
        }
        out[channel] = float_to_half(value);
    }
}

// The step's own raw keys are still on their way to the pages, so they come from the projection, rounded alike.
DEVICE void append_key(const IndexParameters& given, const SparseRow& row) {
    const IndexKeys keys(given, row.entry);
    const auto raw = [&](u32 back, int i) {
        if (back > blockIdx.x - row.entry.first_row) return keys.raw(row.position - back)[own_channel(i)];
        return float_to_half(projected(given.k, blockIdx.x - back, 0, own_channel(i)));
    };
#pragma unroll
    for (int i = 0; i < INDEX_GROUPS; ++i) keys.raw(row.position)[own_channel(i)] = raw(0, i);
    if ((row.position + 1) % BLOCK_POSITIONS) return;
    LaneChannels mean = {};
#pragma unroll 4
    for (int back = 0; back < BLOCK_POSITIONS; ++back) {
#pragma unroll
        for (int i = 0; i < INDEX_GROUPS; ++i) mean[i] += half_to_float(raw(back, i)) * (1.0f / BLOCK_POSITIONS);
    }
    const u32 block = row.whole_blocks() - 1;
    store_normalized_and_turned(mean, given.k_norm, block * BLOCK_POSITIONS, given.rope, keys.of_block(block));
}

// The grid's x counts the rows, and its y the key and then each query head.
extern "C" __global__ void __launch_bounds__(WARP) append_index(const IndexParameters given) {
    take_turn();
    if (blockIdx.x >= header().rows) return;
    const SparseRow row(given.memory, blockIdx.x);
    if (blockIdx.y == 0) return append_key(given, row);
    if (row.sees_all()) return;
    const u32 head = blockIdx.y - 1;
    LaneChannels query;
#pragma unroll
    for (int i = 0; i < INDEX_GROUPS; ++i) query[i] = projected(given.q, blockIdx.x, head, own_channel(i));
    u16* out = given.queries + (u64(blockIdx.x) * INDEX_HEADS + head) * INDEX_DIM;
    store_normalized_and_turned(query, given.q_norm, row.position, given.rope, out);
}

// Lane (g, t) has octet t of each group of one key or query. `mma` pairs the channels of both alike.
struct Octets {
    uint4 groups[INDEX_GROUPS] = {};

    DEVICE void load(const u16* row) {
#pragma unroll
        for (int i = 0; i < INDEX_GROUPS; ++i) groups[i] = reinterpret_cast<const uint4*>(row + i * GROUP)[lane_t()];
    }
};

// The scores of blocks g and g + 8 of a tile: their positive products with the row's heads, summed.
DEVICE float2 score_tile(const Octets& upper, const Octets& lower, const Octets (&queries)[HEAD_TILES]) {
    float2 scores = {};
#pragma unroll
    for (const Octets& heads : queries) {
        float products[4] = {};
#pragma unroll
        for (int i = 0; i < INDEX_GROUPS; ++i) {
            const uint4 a = upper.groups[i], b = lower.groups[i], query = heads.groups[i];
            multiply_add(products, {a.x, b.x, a.y, b.y}, query.x, query.y);
            multiply_add(products, {a.z, b.z, a.w, b.w}, query.z, query.w);
        }
        scores.x += fmaxf(products[0], 0) + fmaxf(products[1], 0);
        scores.y += fmaxf(products[2], 0) + fmaxf(products[3], 0);
    }
    return {sum_across<QUAD>(scores.x), sum_across<QUAD>(scores.y)};
}

// The grid's x counts the launch's rows. The warps along its y take turns at tiles of 16 blocks.
extern "C" __global__ void __launch_bounds__(SCORE_THREADS) score_blocks(const IndexParameters given) {
    constexpr int WARPS = SCORE_THREADS / WARP;
    take_turn();
    const u32 index = given.first_row + blockIdx.x;
    if (index >= header().rows) return;
    const SparseRow row(given.memory, index);
    const u32 blocks = row.whole_blocks(), first_tile = blockIdx.y * WARPS + threadIdx.x / WARP;
    if (row.sees_all() || first_tile * TILE >= blocks) return;
    Octets queries[HEAD_TILES];
#pragma unroll
    for (int n = 0; n < HEAD_TILES; ++n) {
        const int head = n * HEAD_TILE + lane_g();
        if (head < INDEX_HEADS) queries[n].load(given.queries + (u64(index) * INDEX_HEADS + head) * INDEX_DIM);
    }
    const IndexKeys keys(given, row.entry);
    float* scores = given.scores + u64(blockIdx.x) * given.max_blocks;
    for (u32 first = first_tile * TILE; first < blocks; first += gridDim.y * WARPS * TILE) {
        const u32 upper_block = first + lane_g(), lower_block = upper_block + TILE / 2;
        Octets upper, lower;
        upper.load(keys.of_block(min(upper_block, blocks - 1)));
        lower.load(keys.of_block(min(lower_block, blocks - 1)));
        const float2 own = score_tile(upper, lower, queries);
        if (lane_t() == 0 && upper_block < blocks) scores[upper_block] = own.x;
        if (lane_t() == 0 && lower_block < blocks) scores[lower_block] = own.y;
    }
}

// A block to each of the launch's rows.
extern "C" __global__ void __launch_bounds__(PICK_THREADS) pick_blocks(const IndexParameters given) {
    take_turn();
    const u32 index = given.first_row + blockIdx.x;
    if (index >= header().rows) return;
    const SparseRow row(given.memory, index);
    if (row.sees_all()) return;
    const u32* scores = reinterpret_cast<const u32*>(given.scores) + u64(blockIdx.x) * given.max_blocks;
    list_best(scores, row.whole_blocks(), given.picks + u64(index) * PICKED_BLOCKS);
}
