// Carries the state through a prefill's chunks. Its values do not mix, so each warp has 16 of one head to itself.
//
// Everything is transposed, with those values as a tile's rows: each product's sums are then the next one's left
// factor as they lie in the registers. Rows g and g + 8 are the values 2g and 2g + 1, which move as a pair.
#include "chunks.cuh"

constexpr int BLOCK_VALUES = SCAN_WARPS * TILE;
constexpr int FETCHERS = FETCH_WARPS * WARP;  // the block's last threads, which only fill the stages
constexpr int THREADS = SCAN_WARPS * WARP + FETCHERS;
constexpr int COPY_VALUES = COPY_BYTES / sizeof(float);
using Pair = Vector<float, Tile::LANE_ROWS>;

struct Stage {
    KeyRecord of_key;
    HeadRecord of_head;
    float values[CHUNK][BLOCK_VALUES + COPY_VALUES];  // padded against bank conflicts
};
static_assert(sizeof(Stage) == STAGE_BYTES);

DEVICE int own_head() { return blockIdx.x / (HEAD_DIM / BLOCK_VALUES); }
DEVICE int first_block_value() { return blockIdx.x % (HEAD_DIM / BLOCK_VALUES) * BLOCK_VALUES; }

// Once for each chunk. Then its stage is full, and that of the chunk before is free.
DEVICE void meet() { sync_at<THREADS>(0); }

// The compiler makes a branch of an `if`, and then does not overlap the stores with the products.
DEVICE void store_if(bool condition, float* to, const Pair& pair) {
    asm volatile("{\n.reg .pred holds;\nsetp.ne.u32 holds, %0, 0;\n@holds st.global.v2.f32 [%1], {%2, %3};\n}"
                 ::"r"(u32(condition)), "l"(to), "f"(pair[0]), "f"(pair[1]) : "memory");
}

template <int COUNT, typename Visit>
DEVICE void share_among_fetchers(Visit visit) {
    const int fetcher = threadIdx.x - SCAN_WARPS * WARP;
#pragma unroll
    for (int first = 0; first < COUNT; first += FETCHERS) {
        if (first + FETCHERS <= COUNT || first + fetcher < COUNT) visit(first + fetcher);
    }
}

template <typename Record>
DEVICE void fetch_record(Record& to, const Record& from) {
    share_among_fetchers<sizeof(Record) / COPY_BYTES>([&](int i) {
        copy_async(reinterpret_cast<u8*>(&to) + i * COPY_BYTES, reinterpret_cast<const u8*>(&from) + i * COPY_BYTES);
    });
}

DEVICE void fetch_chunk(const DeltaParameters& given, const Chunk& chunk, Stage& stage) {
    constexpr int ROW_COPIES = BLOCK_VALUES / COPY_VALUES;
    fetch_record(stage.of_key, key_record(given, chunk.number, key_head_of(own_head())));
    fetch_record(stage.of_head, head_record(given, chunk.number, own_head()));
    share_among_fetchers<CHUNK * ROW_COPIES>([&](u32 i) {
        const int row = i / ROW_COPIES, value = i % ROW_COPIES * COPY_VALUES;
        const float* from = result_of(given, chunk.readable_row(row), own_head()) + first_block_value() + value;
        copy_async(reinterpret_cast<u8*>(&stage.values[row][value]), reinterpret_cast<const u8*>(from));
    });
}

DEVICE void fetch_prefill(const DeltaParameters& given, const Prefill& prefill, Stage* stages) {
    constexpr int AHEAD = STAGES - 1;
#pragma unroll 1
    for (int i = 0; i < prefill.chunks() + AHEAD; ++i) {
        if (i >= AHEAD) {
            asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
            meet();
        }
        if (i < prefill.chunks()) fetch_chunk(given, Chunk(prefill, prefill.first_chunk + i), stages[i % STAGES]);
        commit_copies();
    }
}

class Scan {
public:
    DEVICE Scan(const DeltaParameters& given, const Prefill& prefill)
        : given(given), pair(threadIdx.x / WARP * HALF_TILE + lane_g()) {
        if (prefill.start > 0) for_each_of_state(prefill.slot, [](float& held, const float& kept) { held = kept; });
        scale = choose_scale(prefill);
#pragma unroll
        for (Tile& tile : state) tile.scale(scale);
    }

    DEVICE void advance(const Chunk& chunk, const Stage& stage) {
        Tile recalled[CHUNK_TILES], outputs[CHUNK_TILES];
#pragma unroll
        for (int k = 0; k < KEY_TILES; ++k) {
            const Operand old = state[k].as_left();
#pragma unroll
            for (int i = 0; i < CHUNK_TILES; ++i) {
                recalled[i].add_product(old, right_transposed(stage.of_key.keys, i, k));
                outputs[i].add_product(old, right_transposed(stage.of_key.queries, i, k));
            }
        }
#pragma unroll
        for (Tile& tile : state) tile.scale(stage.of_head.remaining[CHUNK - 1]);

        Operand missed[CHUNK_TILES];
#pragma unroll
        for (int i = 0; i < CHUNK_TILES; ++i) missed[i] = subtract_from_values(stage, i, recalled[i]);
#pragma unroll
        for (int i = 0; i < CHUNK_TILES; ++i) update(stage, i, missed);
#pragma unroll
        for (int i = 0; i < CHUNK_TILES; ++i) write_outputs(chunk, stage, i, missed, outputs[i]);
    }

    DEVICE void store(int slot) {
        for_each_of_state(slot, [&](float held, float& in_slot) { in_slot = held * reciprocal(scale); });
    }

private:
    DEVICE int first_value() const { return first_block_value() + Tile::LANE_ROWS * pair; }

    template <typename Visit>
    DEVICE void for_each_of_state(int slot, Visit visit) {
        float(*const stored)[HEAD_DIM] = slot_at(given, slot).states[own_head()] + first_value();
#pragma unroll
        for (int k = 0; k < KEY_TILES; ++k) {
            Tile::for_each([&](int r, int c) { visit(state[k](r, c), stored[r][k * TILE + Tile::column(c)]); });
        }
    }

    // A row adds at most the squares of its values to those of the state. So the root of all of them bounds the state
    // throughout, and twice that bounds R and the deltas. A power of two brings the bound near the top of float16.
    DEVICE float choose_scale(const Prefill& prefill) {
        constexpr float SCALED_BOUND = 1 << 14, LEAST_ENERGY = 1e-30f;
        constexpr u32 EXPONENT_BITS = 0x7f800000;
        float energy = LEAST_ENERGY;
        for (int i = lane_id(); i < prefill.chunks(); i += WARP) {
            energy += head_record(given, prefill.first_chunk + i, own_head()).energy;
        }
        for_each_of_state(prefill.slot, [&](float held, float&) { energy = fmaf(held, held, energy); });
        return __uint_as_float(__float_as_uint(SCALED_BOUND * reciprocal_root(warp_sum(energy))) & EXPONENT_BITS);
    }

    DEVICE Operand subtract_from_values(const Stage& stage, int i, Tile recalled) const {
#pragma unroll
        for (int c = 0; c < Tile::LANE_COLUMNS; ++c) {
            const int row = i * TILE + Tile::column(c);
            const Pair values = Pair::load(stage.values[row], pair);
#pragma unroll
            for (int r = 0; r < Tile::LANE_ROWS; ++r) {
                recalled(r, c) = values[r] * scale - stage.of_head.remaining[row] * recalled(r, c);
            }
        }
        return recalled.as_left();
    }

    // Tile i of the triangle's product with R, times TRIANGLE_SCALE.
    static DEVICE Tile apply(const Matrix<CHUNK, CHUNK>& triangle, int i, const Operand (&missed)[CHUNK_TILES]) {
        Tile sums;
#pragma unroll
        for (int j = 0; j < CHUNK_TILES; ++j) {
            if (j <= i) sums.add_product(missed[j], right_transposed(triangle, i, j));
        }
        return sums;
    }

    DEVICE void update(const Stage& stage, int i, const Operand (&missed)[CHUNK_TILES]) {
        Tile sums = apply(stage.of_head.to_updates, i, missed);
        sums.scale(1 / TRIANGLE_SCALE);
        const Operand deltas = sums.as_left();
#pragma unroll
        for (int k = 0; k < KEY_TILES; ++k) state[k].add_product(deltas, right(stage.of_key.keys, i, k));
#pragma unroll
        for (int k = 0; k < KEY_TILES; ++k) state[k].add_product(deltas, right(stage.of_key.key_remainders, i, k));
    }

    DEVICE void write_outputs(const Chunk& chunk, const Stage& stage, int i, const Operand (&missed)[CHUNK_TILES],
                              Tile from_state) const {
        Tile from_chunk = apply(stage.of_head.to_outputs, i, missed);
        const float factor = query_scale() * reciprocal(scale), chunk_factor = factor * (1 / TRIANGLE_SCALE);
        float* first = result_of(given, chunk.first_row, own_head()) + first_value();
#pragma unroll
        for (int c = 0; c < Tile::LANE_COLUMNS; ++c) {
            const int row = i * TILE + Tile::column(c);
            const float state_factor = factor * stage.of_head.remaining[row];
            Pair outputs;
#pragma unroll
            for (int r = 0; r < Tile::LANE_ROWS; ++r) {
                outputs[r] = from_state(r, c) * state_factor + from_chunk(r, c) * chunk_factor;
            }
            store_if(row < chunk.rows, first + row * RESULT_WIDTH, outputs);
        }
    }

    const DeltaParameters& given;
    const int pair;  // this lane's, among the block's values
    float scale;     // on `state`, and so on all that follows from it
    Tile state[KEY_TILES];
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) delta_scan(const DeltaParameters given) {
    extern __shared__ Stage stages[];
    take_turn();
    const Prefill prefill(given, blockIdx.y);
    if (prefill.rows == 0) return;
    if (warp_id() >= SCAN_WARPS) return fetch_prefill(given, prefill, stages);

    Scan scan(given, prefill);
#pragma unroll 1
    for (int i = 0; i < prefill.chunks(); ++i) {
        meet();
        scan.advance(Chunk(prefill, prefill.first_chunk + i), stages[i % STAGES]);
        if ((i + 1) * CHUNK == prefill.snapshot_rows) scan.store(prefill.snapshot_slot);
    }
    scan.store(prefill.slot);
}
