// Products of 16 x 16 tiles on tensor cores.
#pragma once
#include "../../common/instructions.cuh"

constexpr int TILE = 16;
constexpr int HALF_TILE = TILE / 2;

// Float16 in shared memory. The padding puts the 8 rows that `ldmatrix` reads at once in different banks.
template <int ROWS, int COLUMNS>
struct alignas(COPY_BYTES) Matrix {
    u16 rows[ROWS][COLUMNS + HALF_TILE];
};

struct Operand {
    Half2 pairs[4];
};

// Lane i names row i % 8 of the quarter i / 8.
template <bool TRANSPOSED>
DEVICE Operand load_quarters(const u16* row) {
    Operand tile;
    auto& [a, b, c, d] = tile.pairs;
    if constexpr (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(shared_address(row)) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(shared_address(row)) : "memory");
    }
    return tile;
}

// These three take tile (i, j) of a matrix: as the left factor, as the right one, and transposed as the right one.
template <typename M>
DEVICE Operand left(const M& matrix, int i, int j) {
    return load_quarters<false>(&matrix.rows[i * TILE + lane_id() % TILE][j * TILE + lane_id() / TILE * HALF_TILE]);
}

template <typename M>
DEVICE Operand right(const M& matrix, int i, int j) {
    return load_quarters<true>(&matrix.rows[i * TILE + lane_id() % TILE][j * TILE + lane_id() / TILE * HALF_TILE]);
}

template <typename M>
DEVICE Operand right_transposed(const M& matrix, int i, int j) {
    const int row = lane_id() / TILE * HALF_TILE + lane_id() % HALF_TILE;
    return load_quarters<false>(&matrix.rows[i * TILE + row][j * TILE + (lane_id() & HALF_TILE)]);
}

// Float32 sums. A lane has two rows and four columns of them:
//
//     column       2t     2t + 1   2t + 8   2t + 9
//     row g      (0, 0)   (0, 1)   (0, 2)   (0, 3)
//     row g + 8  (1, 0)   (1, 1)   (1, 2)   (1, 3)
class Tile {
public:
    static constexpr int LANE_ROWS = 2, LANE_COLUMNS = 4;

    static DEVICE int row(int r) { return r * HALF_TILE + lane_g(); }
    static DEVICE int column(int c) { return c / 2 * HALF_TILE + 2 * lane_t() + c % 2; }

    template <typename Visit>
    static DEVICE void for_each(Visit visit) {
#pragma unroll
        for (int i = 0; i < LANE_ROWS * LANE_COLUMNS; ++i) visit(i / LANE_COLUMNS, i % LANE_COLUMNS);
    }

    DEVICE float& operator()(int r, int c) { return sums[c / 2][2 * r + c % 2]; }

    DEVICE void add_product(const Operand& a, const Operand& b) {
        multiply_add(sums[0], a.pairs, b.pairs[0], b.pairs[1]);
        multiply_add(sums[1], a.pairs, b.pairs[2], b.pairs[3]);
    }

    DEVICE void scale(float factor) {
        for_each([&](int r, int c) { (*this)(r, c) *= factor; });
    }

    DEVICE Operand as_left() const {
        return {pack_halves(sums[0][0], sums[0][1]), pack_halves(sums[0][2], sums[0][3]),
                pack_halves(sums[1][0], sums[1][1]), pack_halves(sums[1][2], sums[1][3])};
    }

private:
    float sums[2][4] = {};
};
