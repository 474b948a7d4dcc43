// Addressing: from (sequence, layer, side, head, position) to codes, scales and width. See docs/kvcache-layout.md.
//
// Constants and structs that no header defines come from qdequant/kvcache/sources.py.
#pragma once
#include "tables.cuh"

constexpr int SCALE_BYTES = 2;

// The bytes of a tile: each group's codes in pieces, a piece of every token in turn, and then the scales.
template <int GROUPS, int WIDTH, int TOKEN_COUNT = TILE>
struct TileFormat {
    static constexpr int BITS = WIDTH, TOKENS = TOKEN_COUNT;
    static constexpr bool SCALED = BITS < 16;
    static constexpr bool MATRIX_ROWS = BITS % 4 == 0;  // whether a piece is 16 bytes, a row for ldmatrix
    static constexpr int PIECES = MATRIX_ROWS ? BITS / 4 : 1;
    static constexpr int PIECE_BYTES = GROUP * BITS / 8 / PIECES;
    static constexpr int CODE_BYTES = TOKENS * GROUPS * GROUP * BITS / 8;
    static constexpr int TILE_BYTES = CODE_BYTES + (SCALED ? TOKENS * GROUPS * SCALE_BYTES : 0);
    static constexpr int ZERO_CODE = 1 << (BITS - 1);

    static DEVICE int piece_at(int group, int piece, int token) {
        return group * (PIECES * TOKENS * PIECE_BYTES) + piece * (TOKENS * PIECE_BYTES) + token * PIECE_BYTES;
    }
    static DEVICE int scale_at(int group, int token) {
        return CODE_BYTES + group * (TOKENS * SCALE_BYTES) + token * SCALE_BYTES;
    }
};

constexpr int CENTER_TOKEN = SINK_TOKENS;  // the centre follows the sink tokens in their tile

// On a centred side, this bit of a group's scale says that the group was coded with the centre left in. Sequences that
// were restored from version 1 of the export have no such marks: their `uncentered_bit` is 0, and not this.
constexpr u32 UNCENTERED_BIT = 1;

// Keys or values. Latent values are the first groups of the keys, so their formats have the keys' width.
template <bool SECOND>
struct Side {
    static constexpr bool IS_VALUES = SECOND;
    static constexpr int WIDTH = SECOND ? V_WIDTH : K_WIDTH, BITS = SECOND ? V_BITS : K_BITS;
    static constexpr int ROTATION = SECOND ? V_ROTATION : K_ROTATION;
    static constexpr int BULK_OCTETS = SECOND ? V_BULK_OCTETS : K_BULK_OCTETS;
    static constexpr bool ROTATED = SECOND ? V_ROTATED : K_ROTATED, CENTERED = SECOND ? V_CENTERED : K_CENTERED;
    static constexpr bool HAS_RING = BITS < RING_BITS, HAS_SINK_TOKENS = ROTATED || CENTERED;
    static constexpr bool SEARCHED = HAS_SINK_TOKENS && BITS <= MOST_SEARCHED_BITS;

    static constexpr int GROUPS = (WIDTH + GROUP - 1) / GROUP, DIM = GROUPS * GROUP;  // of a padded row
    static constexpr int OCTETS = DIM / OCTET, ROTATIONS = DIM / ROTATION;
    static constexpr int STORED_GROUPS = LATENT ? (K_WIDTH + GROUP - 1) / GROUP : GROUPS;

    // The formats of the four stretches of a sequence. A side with no sink tokens or no ring has those in its pages.
    using SinkTokens =
        TileFormat<STORED_GROUPS, HAS_SINK_TOKENS ? 16 : BITS, HAS_SINK_TOKENS ? CENTER_TOKEN + 1 : TILE>;
    using Old = TileFormat<STORED_GROUPS, BITS>;
    using Recent = TileFormat<STORED_GROUPS, HAS_RING ? RING_BITS : BITS>;
    using Fresh = TileFormat<STORED_GROUPS, 16>;
};
using Keys = Side<false>;
using Values = Side<true>;

constexpr bool HAS_SINK_TOKENS = Keys::HAS_SINK_TOKENS || Values::HAS_SINK_TOKENS;
constexpr bool HAS_RING = Keys::HAS_RING || Values::HAS_RING;

// A tile of values follows its tile of keys.
template <int KEY_BYTES, int VALUE_BYTES>
struct TilePair {
    static constexpr int BYTES = KEY_BYTES + (LATENT ? 0 : VALUE_BYTES), VALUES_AT = LATENT ? 0 : KEY_BYTES;

    template <typename S>
    static constexpr int AT = S::IS_VALUES ? VALUES_AT : 0;
};
using SinkTokenPair = TilePair<Keys::HAS_SINK_TOKENS * Keys::SinkTokens::TILE_BYTES,
                               Values::HAS_SINK_TOKENS * Values::SinkTokens::TILE_BYTES>;
using PagePair = TilePair<Keys::Old::TILE_BYTES, Values::Old::TILE_BYTES>;
using RingPair = TilePair<Keys::HAS_RING * Keys::Recent::TILE_BYTES, Values::HAS_RING * Values::Recent::TILE_BYTES>;
using FreshPair = TilePair<Keys::Fresh::TILE_BYTES, Values::Fresh::TILE_BYTES>;

// One K/V head of one layer of one sequence. Pages are ordered by layer, head, tile and side, and so are slots, with
// the sink tokens ahead of each ring.
class CachedHead {
public:
    DEVICE CachedHead(const LayerMemory& memory, u8* overflow, u32 slot, u32 head) : memory(memory) {
        const u64 in_page = memory.layer_in_page + u64(head * PagePair::BYTES) * memory.page_tiles;
        in_pool = memory.pool + in_page;
        in_overflow = overflow + in_page - memory.pool_pages * memory.page_bytes;
        in_slot = memory.slots + slot * memory.slot_bytes + memory.layer_in_slot +
                  head * (SinkTokenPair::BYTES + u64(memory.ring_tiles) * RingPair::BYTES);
    }

    DEVICE u32 page_index(u32 position) const { return position >> memory.page_shift; }

    // Each gives the tile that holds `position`, in the format of its name. `page` is the id of that position's page.
    template <typename S>
    DEVICE u8* old_tile(u32 page, u32 position) const {
        const u32 tile = position / TILE & (memory.page_tiles - 1);
        u8* in_page_0 = page < memory.pool_pages ? in_pool : in_overflow;
        return in_page_0 + page * memory.page_bytes + tile * PagePair::BYTES + PagePair::AT<S>;
    }

    template <typename S>
    DEVICE u8* recent_tile(u32 page, u32 position) const {
        if constexpr (!S::HAS_RING) return old_tile<S>(page, position);
        const u32 tile = position / TILE % memory.ring_tiles;
        return in_slot + SinkTokenPair::BYTES + u64(tile) * RingPair::BYTES + RingPair::AT<S>;
    }

    template <typename S>
    DEVICE u8* sink_token_tile(u32 page = 0) const {
        return S::HAS_SINK_TOKENS ? in_slot + SinkTokenPair::AT<S> : old_tile<S>(page, 0);
    }

private:
    const LayerMemory& memory;
    u8* in_pool;
    u8* in_overflow;  // offset as if the overflow pages began with page 0
    u8* in_slot;
};

// The step's own rows are ordered by head, tile and side, and a tile holds 16 rows of the step.
template <typename S>
DEVICE u8* fresh_tile(const FreshRows& fresh, u32 head, u32 row) {
    return fresh.tiles + (u64(head) * fresh.head_tiles + row / TILE) * FreshPair::BYTES + FreshPair::AT<S>;
}
