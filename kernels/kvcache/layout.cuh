// Addressing: from (sequence, layer, side, head, position) to codes, scales and width. See docs/kvcache-layout.md.
//
// Constants and structs that no header defines come from qdequant/kvcache/sources.py.
#pragma once
#include "tables.cuh"

constexpr int GROUPS = (HEAD_DIM + GROUP - 1) / GROUP;
constexpr int DIM = GROUPS * GROUP;  // of a stored row
constexpr int ROTATION = DIM & -DIM;

// The bytes of a tile: each group's codes in pieces, a piece of every position in turn, and then the scales.
template <int WIDTH>
struct TileFormat {
    static constexpr int BITS = WIDTH;
    static constexpr bool SCALED = BITS < 16;
    static constexpr bool MATRIX_ROWS = BITS % 4 == 0;  // whether a piece is 16 bytes, a row for ldmatrix
    static constexpr int PIECES = MATRIX_ROWS ? BITS / 4 : 1;
    static constexpr int PIECE_BYTES = GROUP * BITS / 8 / PIECES;
    static constexpr int CODE_BYTES = TILE * DIM * BITS / 8;
    static constexpr int TILE_BYTES = CODE_BYTES + (SCALED ? TILE * GROUPS * sizeof(u16) : 0);
    static constexpr int ZERO_CODE = 1 << (BITS - 1);

    static DEVICE int piece_at(int group, int piece, int token) {
        return ((group * PIECES + piece) * TILE + token) * PIECE_BYTES;
    }
    static DEVICE int scale_at(int group, int token) { return CODE_BYTES + (group * TILE + token) * sizeof(u16); }
};

template <int BITS>
constexpr int RING_TILE_BYTES = BITS < RING_BITS ? TileFormat<RING_BITS>::TILE_BYTES : 0;

// A tile of values follows its tile of keys. A ring has only the sides that are under RING_BITS.
constexpr int PAGE_PAIR_BYTES = TileFormat<K_BITS>::TILE_BYTES + TileFormat<V_BITS>::TILE_BYTES;
constexpr int RING_PAIR_BYTES = RING_TILE_BYTES<K_BITS> + RING_TILE_BYTES<V_BITS>;

// Keys or values.
template <int BITS, bool SECOND>
struct Side {
    static constexpr bool HAS_RING = BITS < RING_BITS;
    static constexpr bool ROTATED = ROTATE && BITS < RING_BITS;
    using Old = TileFormat<BITS>;
    using Recent = TileFormat<HAS_RING ? RING_BITS : BITS>;
    static constexpr int IN_PAGE_PAIR = SECOND ? TileFormat<K_BITS>::TILE_BYTES : 0;
    static constexpr int IN_RING_PAIR = SECOND ? RING_TILE_BYTES<K_BITS> : 0;
};
using Keys = Side<K_BITS, false>;
using Values = Side<V_BITS, true>;

// Without paging, the sequence in slot `slot` owns `pages_per_slot` consecutive pages.
DEVICE u32 page_of(const Entry& entry, u32 position) {
    const u32 index = position >> header().page_shift;
    return PAGED ? record<u16>(entry.pages_at, index) : entry.slot * header().pages_per_slot + index;
}

// One K/V head of one layer. A page and a ring are both ordered by layer, head, tile and side.
class Head {
public:
    DEVICE Head(const LayerMemory& memory, u32 head) {
        const Layer& before = record<Layer>(header().layers_at, memory.layer);
        const u64 heads = header().kv_heads;
        in_first_page = memory.pool + (before.page_bytes_before * heads + head * PAGE_PAIR_BYTES) * page_tiles();
        in_first_ring = memory.rings + (before.ring_bytes_before * heads + head * RING_PAIR_BYTES) * ring_tiles();
    }

    // The tile that holds `position`, in format `S::Old`.
    template <typename S>
    DEVICE u8* page_tile(u32 page, u32 position) const {
        const u32 tile = position / TILE & (page_tiles() - 1);
        return in_first_page + page * header().page_bytes + u64(tile) * PAGE_PAIR_BYTES + S::IN_PAGE_PAIR;
    }

    // The tile that holds a `position` from `recent_start` on, in format `S::Recent`.
    template <typename S>
    DEVICE u8* recent_tile(u32 page, u32 slot, u32 position) const {
        if constexpr (S::HAS_RING) {
            const u32 tile = position / TILE % ring_tiles();
            return in_first_ring + slot * header().ring_bytes + u64(tile) * RING_PAIR_BYTES + S::IN_RING_PAIR;
        } else {
            return page_tile<S>(page, position);
        }
    }

private:
    static DEVICE u32 page_tiles() { return (1u << header().page_shift) / TILE; }
    static DEVICE u32 ring_tiles() { return header().ring_size / TILE; }

    u8* in_first_page;
    u8* in_first_ring;
};
