// The kernels that move rows: into the cache for `append`, out of it for `read`, and beside it for `attend(k=, v=)`.
#include "append.cuh"

template <typename Visit>
DEVICE void for_own_side(Visit visit) {
    if (blockIdx.y == 0) visit(Keys{});
    else visit(Values{});
}

template <typename Visit>
DEVICE void for_stored_side(Visit visit) {
    if constexpr (LATENT) visit(Keys{});
    else for_own_side(visit);
}

template <typename S>
DEVICE const Rows& rows_of(const StoreParameters& given) { return S::IS_VALUES ? given.v : given.k; }

struct GivenRows {
    const StoreParameters& given;

    template <typename S, int N>
    DEVICE void operator()(u32 row, u32 position, const RowFragment<S, N>& fragment, Octet (&octets)[N]) const {
        load_octets(rows_of<S>(given), row, fragment.head, fragment, octets);
    }
};

// Calls `store(row, center, octets)` with this thread's rotated octets. Each load starts as early as it can, so that
// the look-ups and the rotation overlap with the waits.
template <typename S, int N, bool WRITES_SINK_TOKENS, typename Store>
DEVICE void with_own_octets(const StoreParameters& given, Store store) {
    if constexpr (WRITES_SINK_TOKENS && IS_DEPENDENT) {
        look_up_row<S, N>(given.memory, given.rows).prefetch_sink_tokens();
    }
    take_turn();
    const RowFragment<S, N> fragment(given.memory.kv_heads);
    Octet octets[N];
    load_octets(rows_of<S>(given), min(fragment.row, given.rows - 1), fragment.head, fragment, octets);
    const StepRow<S, N> row(given.memory, given.rows);
    if constexpr (WRITES_SINK_TOKENS) row.append_sink_tokens(GivenRows{given});
    if (row.is_warp_idle()) return;
    const Center<S, N> center(row.head, fragment);
    if constexpr (S::ROTATED) rotate<S>(octets);
    store(row, center, octets);
}

extern "C" __global__ void __launch_bounds__(THREADS) append_few(const StoreParameters given) {
    for_stored_side([&]<typename S>(S) {
        with_own_octets<S, 1, S::HAS_SINK_TOKENS>(given, [](auto& row, auto& center, auto& octets) {
            row.append(center, octets);
        });
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) append_many(const StoreParameters given) {
    for_stored_side([&]<typename S>(S) {
        with_own_octets<S, S::BULK_OCTETS, false>(given, [](auto& row, auto& center, auto& octets) {
            row.append(center, octets);
        });
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) append_sink_tokens(const StoreParameters given) {
    for_stored_side([&]<typename S>(S) { append_sink_tokens_of<S>(given.memory, given.rows, GivenRows{given}); });
}

extern "C" __global__ void __launch_bounds__(THREADS) stage_fresh(const StoreParameters given) {
    for_stored_side([&]<typename S>(S) {
        with_own_octets<S, S::BULK_OCTETS, false>(given, [&](auto& row, auto& center, auto& octets) {
            row.stage(center, octets, given.fresh);
        });
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) read_rows(const ReadParameters given) {
    for_own_side([&]<typename S>(S) {
        const RowFragment<S, S::BULK_OCTETS> fragment(given.memory.kv_heads);
        const bool is_held = fragment.row < given.length - given.begin;
        if (!__any_sync(ALL_LANES, is_held)) return;
        const CachedHead head(given.memory, given.overflow, given.slot, fragment.head);
        const u32 position = given.begin + (is_held ? fragment.row : 0);
        const u32 page = given.pages[head.page_index(position) - head.page_index(given.begin)];

        const Center<S, S::BULK_OCTETS> center(head, fragment);
        Octet octets[S::BULK_OCTETS];
        const auto read_coded = [&]<typename F>(F, const u8* tile) {
            u32 marks[S::BULK_OCTETS] = {};
            fragment.template read<F>(tile, position, octets);
            fragment.template read_marks<F>(tile, position, given.uncentered_bit, marks);
            center.add_to_unmarked(octets, marks);
        };
        if (S::HAS_SINK_TOKENS && position < SINK_TOKENS) {
            fragment.template read<typename S::SinkTokens>(head.sink_token_tile<S>(), position, octets);
        } else if (S::HAS_RING && position >= given.recent_start) {
            read_coded(typename S::Recent{}, head.recent_tile<S>(page, position));
        } else {
            read_coded(typename S::Old{}, head.old_tile<S>(page, position));
        }
        if constexpr (S::ROTATED) rotate<S>(octets);
        const Output<S> out = {S::IS_VALUES ? given.v : given.k, given.type, given.memory.kv_heads};
#pragma unroll
        for (int i = 0; i < S::BULK_OCTETS; ++i) {
            out.store_in_pairs(fragment.row, fragment.head, fragment.octet(i) * OCTET, octets[i], is_held);
        }
    });
}
