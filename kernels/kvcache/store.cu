// The kernels that move rows: into the cache for `append`, out of it for `read`, and beside it for `attend(k=, v=)`.
#include "opening.cuh"

// A thread's share of the rows: N octets of one rotation. The grid's x is (rows, head, rotation), and its y the side.
template <typename S, int N>
struct Share : Spread<S, N> {
    static constexpr int LANES = Spread<S, N>::LANES;
    using Spread<S, N>::octet;
    u32 row, head;

    DEVICE explicit Share(u32 kv_heads) : Spread<S, N>(blockIdx.x % S::ROTATIONS * LANES + threadIdx.x % LANES) {
        const u32 rows_and_head = blockIdx.x / S::ROTATIONS;
        row = rows_and_head / kv_heads * (THREADS / LANES) + threadIdx.x / LANES;
        head = rows_and_head % kv_heads;
    }

    // Every lane quantizes, since the lanes of a warp shuffle together.
    template <typename F>
    DEVICE void write(u8* tile, u32 position, const Octet (&octets)[N], bool wanted) const {
        Quantized quantized[N];
#pragma unroll
        for (int i = 0; i < N; ++i) quantized[i] = quantize<S, F>(octets[i]);
        if (!wanted) return;
#pragma unroll
        for (int i = 0; i < N; ++i) store_octet<F>(tile, position % TILE, octet(i), quantized[i]);
    }

    template <typename F>
    DEVICE void read(const u8* tile, u32 position, Octet (&octets)[N]) const {
#pragma unroll
        for (int i = 0; i < N; ++i) read_octet<F>(tile, position % TILE, octet(i), octets[i]);
    }
};

template <typename Visit>
DEVICE void for_own_side(Visit visit) {
    if (blockIdx.y == 0) visit(Keys{});
    else visit(Values{});
}

template <typename S>
DEVICE const Rows& rows_of(const StoreParameters& given) { return S::IS_VALUES ? given.v : given.k; }

// Calls `visit(share, entry, head, octets, is_planned)` in the warps that have any of the step's rows.
template <typename S, int N, typename Visit>
DEVICE void with_own_row(const StoreParameters& given, Visit visit) {
    const Share<S, N> share(given.memory.kv_heads);
    Octet octets[N];  // loaded first, so that the table look-ups overlap with the wait
    load_octets(rows_of<S>(given), min(share.row, given.rows - 1), share.head, share, octets);
    const bool is_planned = share.row < min(given.rows, header().rows);
    if (!__any_sync(ALL_LANES, is_planned)) return;
    const Section section = section_of(given.memory);
    const Entry entry = entry_of_row(section, is_planned ? share.row : 0);
    if constexpr (S::ROTATED) rotate<S>(octets);
    visit(share, entry, Head(given.memory, section.annex, entry.slot, share.head), octets, is_planned);
}

// With few rows, all threads of a new sequence write its opening, which spares a launch of `open_sequences`.
template <typename S, bool FEW, int N = FEW ? 1 : S::BULK_OCTETS>
DEVICE void append_side(const StoreParameters& given) {
    with_own_row<S, N>(given, [&](const Share<S, N>& share, const Entry& entry, const Head& head, Octet(&octets)[N],
                                  bool is_planned) {
        if constexpr (FEW && S::HAS_OPENING) {
            const bool opens = is_planned && first_new_position(entry) < OPENING;
            if (__any_sync(ALL_LANES, opens)) {
                write_opening(head.opening_tile<S>(), entry, rows_of<S>(given), given.rows, share.head, share, opens);
            }
        }
        shift_by_center(head, share, -1.0f, octets);
        const u32 position = first_new_position(entry) + (is_planned ? share.row - entry.first_row : 0);
        const u32 page = page_id(entry, head.page_index(position));
        share.template write<typename S::Old>(head.old_tile<S>(page, position), position, octets, is_planned);
        // Older rows of a long step stay out of the ring, where they would race with the newer ones for a slot.
        const bool is_recent = is_planned && position >= entry.recent_start;
        if (S::HAS_RING && __any_sync(ALL_LANES, is_recent)) {
            share.template write<typename S::Recent>(head.recent_tile<S>(page, position), position, octets, is_recent);
        }
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) append_few(const StoreParameters given) {
    for_own_side([&]<typename S>(S) {
        if constexpr (S::IS_STORED) append_side<S, true>(given);
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) append_many(const StoreParameters given) {
    for_own_side([&]<typename S>(S) {
        if constexpr (S::IS_STORED) append_side<S, false>(given);
    });
}

// Runs ahead of `append_many`. The grid has an entry where the others have a row.
extern "C" __global__ void __launch_bounds__(THREADS) open_sequences(const StoreParameters given) {
    for_own_side([&]<typename S>(S) {
        if constexpr (S::IS_STORED && S::HAS_OPENING) {
            const Share<S, 1> share(given.memory.kv_heads);
            const bool is_planned = share.row < header().entries;
            if (!__any_sync(ALL_LANES, is_planned)) return;
            const Entry entry = record<Entry>(section_of(given.memory).entries_at, is_planned ? share.row : 0);
            const bool opens = is_planned && first_new_position(entry) < OPENING;
            if (!__any_sync(ALL_LANES, opens)) return;
            const Head head(given.memory, nullptr, entry.slot, share.head);
            write_opening(head.opening_tile<S>(), entry, rows_of<S>(given), given.rows, share.head, share, opens);
        }
    });
}

// The step's rows as float16 tiles, rotated and centred like those in the cache.
extern "C" __global__ void __launch_bounds__(THREADS) stage_fresh(const StoreParameters given) {
    for_own_side([&]<typename S>(S) {
        if constexpr (S::IS_STORED) {
            with_own_row<S, S::BULK_OCTETS>(given, [&](auto& share, auto&, const Head& head, auto& octets, bool is_planned) {
                shift_by_center(head, share, -1.0f, octets);
                u8* tile = fresh_tile<S>(given.fresh, share.head, share.row);
                share.template write<typename S::Fresh>(tile, share.row, octets, is_planned);
            });
        }
    });
}

extern "C" __global__ void __launch_bounds__(THREADS) read_rows(const ReadParameters given) {
    for_own_side([&]<typename S>(S) {
        const Share<S, S::BULK_OCTETS> share(given.memory.kv_heads);
        const bool is_held = share.row < given.length - given.begin;
        if (!__any_sync(ALL_LANES, is_held)) return;
        const Head head(given.memory, given.annex, given.slot, share.head);
        const u32 position = given.begin + (is_held ? share.row : 0);
        const u32 page = given.pages[head.page_index(position) - head.page_index(given.begin)];

        Octet octets[S::BULK_OCTETS];
        if (S::HAS_OPENING && position < OPENING) {
            share.template read<typename S::Opening>(head.opening_tile<S>(), position, octets);
        } else {
            if (S::HAS_RING && position >= given.recent_start) {
                share.template read<typename S::Recent>(head.recent_tile<S>(page, position), position, octets);
            } else {
                share.template read<typename S::Old>(head.old_tile<S>(page, position), position, octets);
            }
            shift_by_center(head, share, 1.0f, octets);
        }
        if constexpr (S::ROTATED) rotate<S>(octets);
        const Output<S> out = {S::IS_VALUES ? given.v : given.k, given.type, given.memory.kv_heads};
#pragma unroll
        for (int i = 0; i < S::BULK_OCTETS; ++i) {
            out.store_in_pairs(share.row, share.head, share.octet(i) * OCTET, octets[i], is_held);
        }
    });
}
