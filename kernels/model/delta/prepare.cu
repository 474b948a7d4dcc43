// All of a prefill's work that does not need the state. A block has one chunk of a key head and of its value heads.
#include "chunks.cuh"

constexpr int WARPS = PREPARE_THREADS / WARP;
constexpr int BATCH = 8;  // rows whose loads a warp has in flight
constexpr int RESIDENT_BLOCKS = 4;

enum Part { QUERY, KEY, FIRST_VALUE };

// The products of a chunk's queries or keys with its keys. The padding spreads a tile's stores over the banks.
struct alignas(16) Products {
    float rows[CHUNK][CHUNK + 4];
};

struct Shared {
    Matrix<CHUNK, HEAD_DIM> units[FIRST_VALUE];
    Products with_keys[FIRST_VALUE];
};

// A warp slides down one head's channels.
class Convolution {
public:
    DEVICE Convolution(const DeltaParameters& given, const Prefill& prefill, const Chunk& chunk, int channel)
        : given(given), chunk(chunk), channel(channel) {
        const float* first_weight = given.convolution + channel * TAPS;
        LanePart by_channel[TAPS];
#pragma unroll
        for (int i = 0; i < TAPS; ++i) by_channel[i] = LanePart::load(first_weight, lane_id() * TAPS + i);
#pragma unroll
        for (int i = 0; i < LANE_VALUES * TAPS; ++i) {
            weights[i % TAPS][i / TAPS] = by_channel[i / LANE_VALUES][i % LANE_VALUES];
        }
#pragma unroll
        for (int tap = 0; tap < HISTORY; ++tap) window[tap + 1] = earlier_row(prefill, chunk.offset - HISTORY + tap);
    }

    // Batches must come in order.
    DEVICE void run(int first, LanePart (&batch)[BATCH]) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) batch[i] = load(mixed_row(given, chunk.readable_row(first + i)));
#pragma unroll
        for (LanePart& row : batch) row = slide(row);
    }

private:
    DEVICE LanePart load(const float* row) const { return LanePart::load(row + channel, lane_id()); }

    DEVICE LanePart earlier_row(const Prefill& prefill, int offset) const {
        const int position = prefill.start + offset;
        if (position < 0) return {};
        const float* kept = slot_at(given, prefill.slot).row_at(position);
        return load(offset < 0 ? kept : mixed_row(given, prefill.first_row + offset));
    }

    DEVICE LanePart slide(const LanePart& newest) {
        LanePart sums = {};
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) {
            window[tap] = tap < HISTORY ? window[tap + 1] : newest;
#pragma unroll
            for (int i = 0; i < LANE_VALUES; ++i) sums[i] = fmaf(window[tap][i], weights[tap][i], sums[i]);
        }
#pragma unroll
        for (int i = 0; i < LANE_VALUES; ++i) sums[i] = silu(sums[i]);
        return sums;
    }

    const DeltaParameters& given;
    const Chunk& chunk;
    const int channel;
    LanePart weights[TAPS], window[TAPS];
};

DEVICE void write_units(const DeltaParameters& given, const Prefill& prefill, const Chunk& chunk, int key_head,
                        int part, Shared& shared) {
    Convolution convolution(given, prefill, chunk, part == QUERY ? query_channel(key_head) : key_channel(key_head));
    KeyRecord& record = key_record(given, chunk.number, key_head);
#pragma unroll 1
    for (int first = 0; first < CHUNK; first += BATCH) {
        LanePart batch[BATCH];
        convolution.run(first, batch);
#pragma unroll
        for (int row = 0; row < BATCH; ++row) {
            const float to_unit = reciprocal_root(warp_sum(dot(batch[row], batch[row])) + given.epsilon);
            Vector<u16, LANE_VALUES> rounded, remainders;
#pragma unroll
            for (int i = 0; i < LANE_VALUES; ++i) {
                const float exact = batch[row][i] * to_unit;
                rounded[i] = float_to_half(exact);
                remainders[i] = float_to_half(exact - half_to_float(rounded[i]));
            }
            rounded.store(shared.units[part].rows[first + row], lane_id());
            rounded.store((part == QUERY ? record.queries : record.keys).rows[first + row], lane_id());
            if (part == KEY) remainders.store(record.key_remainders.rows[first + row], lane_id());
        }
    }
}

DEVICE void write_values(const DeltaParameters& given, const Prefill& prefill, const Chunk& chunk, int head) {
    Convolution convolution(given, prefill, chunk, value_channel(head));
    float energy = 0;
#pragma unroll 1
    for (int first = 0; first < chunk.rows; first += BATCH) {
        LanePart batch[BATCH];
        convolution.run(first, batch);
        float* values = result_of(given, chunk.first_row + first, head);
#pragma unroll
        for (int row = 0; row < BATCH; ++row) {
            const bool exists = first + row < chunk.rows;
            energy += exists ? dot(batch[row], batch[row]) : 0;
            if (exists) batch[row].store(values + row * RESULT_WIDTH, lane_id());
        }
    }
    energy = warp_sum(energy);
    if (lane_id() == 0) head_record(given, chunk.number, head).energy = energy;
}

// Each warp has one row of tiles of one of the two products.
DEVICE void multiply_by_keys(Shared& shared) {
    static_assert(WARPS == FIRST_VALUE * CHUNK_TILES);
    const int part = warp_id() / CHUNK_TILES, i = warp_id() % CHUNK_TILES;
    for (int j = 0; j <= i; ++j) {
        Tile tile;
#pragma unroll
        for (int k = 0; k < KEY_TILES; ++k) {
            tile.add_product(left(shared.units[part], i, k), right_transposed(shared.units[KEY], j, k));
        }
        Tile::for_each([&](int r, int c) {
            shared.with_keys[part].rows[i * TILE + Tile::row(r)][j * TILE + Tile::column(c)] = tile(r, c);
        });
    }
}

// Of the first `count` elements.
DEVICE float leading_product(const float* row, const float (&column)[CHUNK], int count) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
        if (i < count) sums[i % 2] = fmaf(row[i], column[i], sums[i % 2]);
    }
    return sums[0] + sums[1];
}

// Without decay, the rows' deltas are T R with T = (I + beta * strictly_lower(K K^T))^-1 beta. Lane j finds column j
// of T by forward substitution. Decay then only multiplies element (i, j) by the decays of the rows j + 1 to i.
//
// to_outputs is lower(Q K^T) T. With similar keys the terms of that product nearly cancel, so it is taken in float32.
DEVICE void solve(const DeltaParameters& given, const Chunk& chunk, int head, const Shared& shared) {
    const int j = lane_id();
    const Gates gates(given, chunk.readable_row(j), head);
    const float own_beta = j < chunk.rows ? gates.beta() : 0, own_decay = j < chunk.rows ? gates.decay() : 1;
    HeadRecord& record = head_record(given, chunk.number, head);

    float column[CHUNK] = {};
    float until_j = 1, since_j = TRIANGLE_SCALE;
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) {
        const float beta = __shfl_sync(ALL_LANES, own_beta, i), decay = __shfl_sync(ALL_LANES, own_decay, i);
        until_j *= i <= j ? decay : 1;
        since_j *= i <= j ? 1 : decay;
        column[i] = beta * (i == j ? 1 : -leading_product(shared.with_keys[KEY].rows[i], column, i));
        const float output = leading_product(shared.with_keys[QUERY].rows[i], column, i + 1);
        record.to_outputs.rows[i][j] = float_to_half(output * since_j);
    }
#pragma unroll
    for (int i = 0; i < CHUNK; ++i) record.to_updates.rows[i][j] = float_to_half(column[i] * since_j);
    record.remaining[j] = until_j;
}

extern "C" __global__ void __launch_bounds__(PREPARE_THREADS, RESIDENT_BLOCKS)
    delta_prepare(const DeltaParameters given) {
    __shared__ Shared shared;
    take_turn();
    const int key_head = blockIdx.x, warp = warp_id();
    const Prefill prefill = prefill_of_chunk(given, blockIdx.y);
    const Chunk chunk(prefill, blockIdx.y);
    if (chunk.rows <= 0) return;

    if (warp < FIRST_VALUE) {
        write_units(given, prefill, chunk, key_head, warp, shared);
    } else {
#pragma unroll 1
        for (int member = warp - FIRST_VALUE; member < GROUP; member += WARPS - FIRST_VALUE) {
            write_values(given, prefill, chunk, value_head_of(key_head, member));
        }
    }
    __syncthreads();
    multiply_by_keys(shared);
    __syncthreads();
#pragma unroll 1
    for (int member = warp; member < GROUP; member += WARPS) {
        solve(given, chunk, value_head_of(key_head, member), shared);
    }
}
