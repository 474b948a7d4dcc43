// Prefills go in chunks of rows. With the state S (keys x values) before a chunk, and the chunk's Q, K and V as rows:
//
//     R = V - remaining * K S                what the old state misses of each value
//     O = remaining * Q S + to_outputs R
//     S = remaining[last] * S + K^T (to_updates R)
//
// Only these lines are sequential, and scan.cu runs them. All else in them comes from prepare.cu. V waits in the
// result's rows, O replaces it there, and finish.cu norms and gates that.
#pragma once
#include "rule.cuh"
#include "tiles.cuh"

static_assert(CHUNK == WARP, "a lane solves for one row");
constexpr int CHUNK_TILES = CHUNK / TILE;
constexpr int KEY_TILES = HEAD_DIM / TILE;

// No element of the two triangles exceeds 1. This factor keeps those of a small beta out of float16's subnormals.
constexpr float TRIANGLE_SCALE = 1 << 14;

// For each chunk and key head. The rows have unit length.
struct KeyRecord {
    Matrix<CHUNK, HEAD_DIM> queries, keys;
    // What rounding took from the keys. Where they are similar and nothing decays, it would pile up in the state.
    Matrix<CHUNK, HEAD_DIM> key_remainders;
};
static_assert(sizeof(KeyRecord) == KEY_RECORD_BYTES);

// For each chunk and value head. Rows past the prefill's end have no decay, and zeros in their columns.
struct HeadRecord {
    Matrix<CHUNK, CHUNK> to_outputs, to_updates;  // lower triangles
    float remaining[CHUNK];                       // the product of the decays up to and with each row
    float energy;                                 // the sum of the squares of V
};
static_assert(sizeof(HeadRecord) == HEAD_RECORD_BYTES);

DEVICE KeyRecord& key_record(const DeltaParameters& given, int chunk, int key_head) {
    return static_cast<KeyRecord*>(given.key_records)[chunk * KEY_HEADS + key_head];
}

DEVICE HeadRecord& head_record(const DeltaParameters& given, int chunk, int head) {
    return static_cast<HeadRecord*>(given.head_records)[chunk * VALUE_HEADS + head];
}

// Chunks are numbered without a running sum, at the price of at most one unused number after each prefill.
struct Prefill : Entry {
    int first_chunk;

    DEVICE Prefill(const DeltaParameters& given, int index) : Entry(entry_at(given, given.decodes + index)) {
        first_chunk = (first_row - entry_at(given, given.decodes).first_row) / CHUNK + index;
    }

    DEVICE int chunks() const { return (rows + CHUNK - 1) / CHUNK; }
};

DEVICE Prefill prefill_of_chunk(const DeltaParameters& given, int chunk) {
    int low = 0;
    for (int high = given.prefills; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (Prefill(given, middle).first_chunk <= chunk) low = middle;
        else high = middle;
    }
    return Prefill(given, low);
}

struct Chunk {
    int number;
    int offset;  // in rows, from the prefill's first
    int first_row;
    int rows;  // none or fewer if the number is unused

    DEVICE Chunk(const Prefill& prefill, int number)
        : number(number), offset((number - prefill.first_chunk) * CHUNK), first_row(prefill.first_row + offset),
          rows(min(prefill.rows - offset, CHUNK)) {}

    // The last row stands in for those past the end, so that loads need no guard.
    DEVICE int readable_row(int index) const { return first_row + min(index, rows - 1); }
};
