// The kernels of `append` and `read`.
#include "codec.cuh"

// A thread's share of the rows: N octets of one rotation. The grid's x is (rows, head, rotation), and its y the side.
template <int N>
struct Share : Spread<N> {
    static constexpr int LANES = Spread<N>::LANES, ROTATIONS = DIM / ROTATION;
    using Spread<N>::octet;
    u32 row, head;

    DEVICE explicit Share(u32 kv_heads) : Spread<N>(blockIdx.x % ROTATIONS * LANES + threadIdx.x % LANES) {
        const u32 rows_and_head = blockIdx.x / ROTATIONS;
        row = rows_and_head / kv_heads * (THREADS / LANES) + threadIdx.x / LANES;
        head = rows_and_head % kv_heads;
    }

    // Every lane quantizes, since the lanes of a warp shuffle together.
    template <typename F, bool ROTATED>
    DEVICE void write(u8* tile, u32 position, const Octet (&octets)[N], bool wanted) const {
        Quantized quantized[N];
#pragma unroll
        for (int i = 0; i < N; ++i) quantized[i] = quantize<F, ROTATED>(octets[i]);
        if (!wanted) return;
#pragma unroll
        for (int i = 0; i < N; ++i) store_octet<F>(tile, position % TILE, octet(i), quantized[i]);
    }

    template <typename F>
    DEVICE void read(const u8* tile, u32 position, Octet (&octets)[N]) const {
#pragma unroll
        for (int i = 0; i < N; ++i) dequantize<F>(load_octet<F>(tile, position % TILE, octet(i)), octets[i]);
    }
};

template <typename S, int N>
DEVICE void append_side(const LayerMemory& memory, u32 row_limit, const Rows& rows) {
    const Share<N> share(memory.kv_heads);
    Octet octets[N];  // loaded first, so that the table look-ups overlap with the wait
    load_octets(rows, min(share.row, row_limit - 1), share.head, share, octets);

    const bool is_planned = share.row < min(row_limit, header().rows);
    if (!__any_sync(ALL_LANES, is_planned)) return;
    const u32 row = is_planned ? share.row : 0, entry_at = entry_of_row(row);
    const Entry& entry = record<Entry>(entry_at);
    const u32 position = entry.length - (record<Entry>(entry_at, 1).first_row - row), page = page_of(entry, position);
    const Head head(memory, share.head);

    if constexpr (S::ROTATED) rotate(octets);
    share.template write<typename S::Old, S::ROTATED>(head.page_tile<S>(page, position), position, octets, is_planned);
    // Older rows of a long step stay out of the ring, where they would race with the newer ones for a slot.
    const bool is_recent = is_planned && position >= entry.recent_start;
    if (S::HAS_RING && __any_sync(ALL_LANES, is_recent)) {
        u8* tile = head.recent_tile<S>(page, entry.slot, position);
        share.template write<typename S::Recent, S::ROTATED>(tile, position, octets, is_recent);
    }
}

template <int N>
DEVICE void append(const AppendParameters& given) {
    if (blockIdx.y == 0) append_side<Keys, N>(given.memory, given.rows, given.k);
    else append_side<Values, N>(given.memory, given.rows, given.v);
}

extern "C" __global__ void __launch_bounds__(THREADS) append_few(const AppendParameters given) { append<1>(given); }

extern "C" __global__ void __launch_bounds__(THREADS) append_many(const AppendParameters given) {
    append<BULK_OCTETS>(given);
}

template <typename S>
DEVICE void read_side(const LayerMemory& memory, const Entry& entry, const u16* pages, const Output& out) {
    const Share<BULK_OCTETS> share(out.heads);
    const u32 position = min(share.row, entry.length - 1);
    const u32 page = PAGED ? pages[position >> header().page_shift] : page_of(entry, position);
    const Head head(memory, share.head);

    Octet octets[BULK_OCTETS];
    if (S::HAS_RING && position >= entry.recent_start) {
        share.read<typename S::Recent>(head.recent_tile<S>(page, entry.slot, position), position, octets);
    } else {
        share.read<typename S::Old>(head.page_tile<S>(page, position), position, octets);
    }
    if constexpr (S::ROTATED) rotate(octets);
#pragma unroll
    for (int i = 0; i < BULK_OCTETS; ++i) {
        out.store_in_pairs(position, share.head, share.octet(i) * OCTET, octets[i], share.row < entry.length);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) read_rows(const ReadParameters given) {
    const Entry entry = {0, given.length, given.recent_start, u16(given.slot), 0};
    const u32 heads = given.memory.kv_heads;
    if (blockIdx.y == 0) read_side<Keys>(given.memory, entry, given.pages, {given.k, given.type, heads});
    else read_side<Values>(given.memory, entry, given.pages, {given.v, given.type, heads});
}
