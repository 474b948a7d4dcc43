// From the caller's queries to float16 operands in shared memory.
#pragma once
#include "centers.cuh"

// The octets that a thread takes: few give the shortest wait, unless they need a second round of loads.
constexpr int query_octets() {
    const int most = PREFILLS ? Keys::BULK_OCTETS : Keys::ROTATION / OCTET;
    int octets = 1;
    while (octets < most && octets * THREADS < COLUMNS * Keys::OCTETS) octets *= 2;
    return octets;
}

// Puts the block's queries in shared memory, rotated if the keys are. Columns past the block's last are zeros.
template <typename Queries>
DEVICE void stage_queries(const BlockTask& task, Queries& queries, Centers& centers) {
    constexpr int N = query_octets();
    const Columns& columns = task.columns;
    const bool needs_product = Keys::CENTERED && (task.scoring.capped || task.given.sinks);
    for_each_column<Spread<Keys, N>>(COLUMNS, [&](int column, Spread<Keys, N> spread, bool is_real) {
        Octet octets[N] = {};
        const bool has_query = column < columns.count;
        if (has_query) load_octets(task.given.q, columns.row(column), columns.head(column), spread, octets);
        if (Keys::ROTATED && __any_sync(ALL_LANES, has_query)) rotate<Keys>(octets);
        if (needs_product) centers.multiply(task.head, column, spread, octets, is_real);
        if (!is_real) return;
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const auto pair = [&](int j) { return finite_or_nan(pack_halves(octets[i][j], octets[i][QUAD + j])); };
            queries.put(column, spread.octet(i), {pair(0), pair(1), pair(2), pair(3)});
        }
    });
}
