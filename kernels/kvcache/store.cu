// The kernels that move rows: into the cache for `append`, out of it for `read`, and beside it for `attend(k=, v=)`.
#include "../common/dependent.cuh"
#include "sink_tokens.cuh"

template <typename Visit>
DEVICE void for_own_side(Visit visit) {
    if (blockIdx.y == 0) visit(Keys{});
    else visit(Values{});
}

template <typename Visit>
DEVICE void for_stored_side(Visit visit) {
    take_turn();
    if constexpr (LATENT) visit(Keys{});
    else for_own_side(visit);
}

template <typename S>
DEVICE const Rows& rows_of(const StoreParameters& given) { return S::IS_VALUES ? given.v : given.k; }

// A thread's fragment of one of the step's rows, and where that row belongs.
template <typename S, int N>
struct StepRow {
    RowFragment<S, N> fragment;
    Octet octets[N];
    bool is_planned;

    // The row is loaded first, so that the table look-ups overlap with the wait.
    DEVICE explicit StepRow(const StoreParameters& given) : fragment(given.memory.kv_heads) {
        load_octets(rows_of<S>(given), min(fragment.row, given.rows - 1), fragment.head, fragment, octets);
        is_planned = fragment.row < min(given.rows, header().rows);
    }

    DEVICE Entry entry(const Section& section) const { return entry_of_row(section, is_planned ? fragment.row : 0); }

    // Rotates the row and returns the centre, which is loaded first so that the rotation overlaps with the wait.
    DEVICE Center<S, N> rotate_beside_center(const CachedHead& head) {
        const Center<S, N> center(head, fragment);
        if constexpr (S::ROTATED) rotate<S>(octets);
        return center;
    }
};

// With few rows, all threads of a new sequence write its sink tokens, which spares a launch of `append_sink_tokens`.
template <typename S, bool FEW>
DEVICE void append_side(const StoreParameters& given) {
    constexpr int N = FEW ? 1 : S::BULK_OCTETS;
    StepRow<S, N> row(given);
    if (!__any_sync(ALL_LANES, row.is_planned)) return;
    const Section section = section_of(given.memory);
    const Entry entry = row.entry(section);
    const CachedHead head(given.memory, section.overflow, entry.slot, row.fragment.head);
    if constexpr (FEW && S::HAS_SINK_TOKENS) {
        write_sink_tokens(head, entry, rows_of<S>(given), given.rows, row.fragment, row.is_planned);
    }
    u32 marks[N] = {};
    row.rotate_beside_center(head).take_where_it_helps(row.octets, entry.uncentered_bit, marks);

    const u32 position = first_new_position(entry) + (row.is_planned ? row.fragment.row - entry.first_row : 0);
    const u32 page = page_id(entry, head.page_index(position));
    const auto write = [&]<typename F>(F, u8* tile, bool wanted) {
        row.fragment.template write<F>(tile, position, row.octets, wanted, entry.uncentered_bit, marks);
    };
    write(typename S::Old{}, head.old_tile<S>(page, position), row.is_planned);
    // Older rows of a long step stay out of the ring, where they would race with the newer ones for a slot.
    const bool is_recent = row.is_planned && position >= entry.recent_start;
    if (S::HAS_RING && __any_sync(ALL_LANES, is_recent)) {
        write(typename S::Recent{}, head.recent_tile<S>(page, position), is_recent);
    }
}

// A model's weights push the sink tokens and the centre out of the L2, and both this kernel and `attend` wait for them.
template <typename S>
DEVICE void prefetch_sink_tokens(const StoreParameters& given) {
    constexpr int LINE_BYTES = 128;
    const RowFragment<S, 1> fragment(given.memory.kv_heads);
    if (!S::HAS_SINK_TOKENS || header().spill || fragment.row >= min(given.rows, header().rows)) return;
    const Entry entry = entry_of_row(section_of(given.memory), fragment.row);
    const CachedHead head(given.memory, nullptr, entry.slot, fragment.head);
    for (int line = fragment.first; line * LINE_BYTES < S::SinkTokens::TILE_BYTES; line += S::GROUPS * GROUP_LANES) {
        prefetch_to_l2(head.sink_token_tile<S>() + line * LINE_BYTES);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) append_few(const StoreParameters given) {
    if constexpr (IS_DEPENDENT) for_own_side([&]<typename S>(S) { prefetch_sink_tokens<S>(given); });
    for_stored_side([&]<typename S>(S) { append_side<S, true>(given); });
}

extern "C" __global__ void __launch_bounds__(THREADS) append_many(const StoreParameters given) {
    for_stored_side([&]<typename S>(S) { append_side<S, false>(given); });
}

// Writes new sink tokens and centres, ahead of `append_many`. The grid has an entry where the others have a row.
extern "C" __global__ void __launch_bounds__(THREADS) append_sink_tokens(const StoreParameters given) {
    for_stored_side([&]<typename S>(S) {
        if constexpr (S::HAS_SINK_TOKENS) {
            const RowFragment<S, 1> fragment(given.memory.kv_heads);
            const bool is_planned = fragment.row < header().entries;
            if (!__any_sync(ALL_LANES, is_planned)) return;
            const Entry entry = record<Entry>(section_of(given.memory).entries_at, is_planned ? fragment.row : 0);
            const CachedHead head(given.memory, nullptr, entry.slot, fragment.head);
            write_sink_tokens(head, entry, rows_of<S>(given), given.rows, fragment, is_planned);
        }
    });
}

// The step's rows as float16 tiles, rotated and centred like those in the cache.
extern "C" __global__ void __launch_bounds__(THREADS) stage_fresh(const StoreParameters given) {
    for_stored_side([&]<typename S>(S) {
        StepRow<S, S::BULK_OCTETS> row(given);
        if (!__any_sync(ALL_LANES, row.is_planned)) return;
        const CachedHead head(given.memory, nullptr, row.entry(section_of(given.memory)).slot, row.fragment.head);
        row.rotate_beside_center(head).take_from(row.octets);
        u8* tile = fresh_tile<S>(given.fresh, row.fragment.head, row.fragment.row);
        row.fragment.template write<typename S::Fresh>(tile, row.fragment.row, row.octets, row.is_planned);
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
