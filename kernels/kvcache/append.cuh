// A thread's part in storing the step's rows. store.cu takes them as they are given, and rope.cu turns them first.
#pragma once
#include "../common/dependent.cuh"
#include "sink_tokens.cuh"

// Where a thread's fragment of one of the step's rows belongs. This reads only the tables.
template <typename S, int N>
struct StepRow {
    RowFragment<S, N> fragment;
    u32 planned_rows;
    bool is_planned;
    u32 index;  // the last row's for a thread past it, which goes along for its warp's shuffles and for the sink tokens
    Entry entry;
    CachedHead head;

    DEVICE StepRow(const LayerMemory& memory, u32 rows)
        : fragment(memory.kv_heads), planned_rows(min(rows, header().rows)), is_planned(fragment.row < planned_rows),
          index(min(fragment.row, max(planned_rows, 1u) - 1)), entry(entry_of_row(section_of(memory), index)),
          head(memory, section_of(memory).overflow, entry.slot, fragment.head) {}

    DEVICE bool is_warp_idle() const { return !__any_sync(ALL_LANES, is_planned); }
    DEVICE u32 position() const { return first_new_position(entry) + (index - entry.first_row); }

    // Whole blocks call it.
    template <typename Load>
    DEVICE void append_sink_tokens(Load load) const {
        const u32 block_start = fragment.row - fragment.row_in_block(), block_end = block_start + fragment.BLOCK_ROWS;
        if (block_start >= planned_rows) return;
        const u32 start = max(entry.first_row, block_start), entry_end = entry.first_row + entry.rows;
        const u32 end = entry_end < planned_rows ? min(entry_end, block_end) : block_end;
        write_sink_tokens(head, entry, planned_rows, fragment, {fragment.row - start, end - start}, load);
    }

    // Writes rotated octets to the pages and the ring.
    DEVICE void append(const Center<S, N>& center, Octet (&octets)[N]) const {
        u32 marks[N] = {};
        center.take_where_it_helps(octets, entry.uncentered_bit, marks);
        const u32 page = page_id(entry, head.page_index(position()));
        const auto write = [&]<typename F>(F, u8* tile, bool wanted) {
            fragment.template write<F>(tile, position(), octets, wanted, entry.uncentered_bit, marks);
        };
        write(typename S::Old{}, head.old_tile<S>(page, position()), is_planned);
        // Older rows of a long step stay out of the ring, where they would race with the newer ones for a slot.
        const bool is_recent = is_planned && position() >= entry.recent_start;
        if (S::HAS_RING && __any_sync(ALL_LANES, is_recent)) {
            write(typename S::Recent{}, head.recent_tile<S>(page, position()), is_recent);
        }
    }

    // Writes rotated octets to the float16 tiles from which `attend` reads the step's own rows.
    DEVICE void stage(const Center<S, N>& center, const Octet (&octets)[N], const FreshRows& fresh) const {
        Octet centered[N];
        center.subtract(octets, centered);
        u8* tile = fresh_tile<S>(fresh, fragment.head, index);
        fragment.template write<typename S::Fresh>(tile, index, centered, is_planned);
    }

    // A model's weights push the sink tokens and the centre out of the L2, and both `append` and `attend` need them.
    DEVICE void prefetch_sink_tokens() const {
        constexpr int LINE_BYTES = 128;
        if constexpr (IS_DEPENDENT && S::HAS_SINK_TOKENS) {
            if (!is_planned) return;
            for (int line = fragment.first; line * LINE_BYTES < S::SinkTokens::TILE_BYTES; line += S::OCTETS) {
                prefetch_to_l2(head.sink_token_tile<S>() + line * LINE_BYTES);
            }
        }
    }
};

// The look-ups overlap with the kernel ahead, unless the tables have spilled to global memory.
template <typename S, int N>
DEVICE StepRow<S, N> look_up_row(const LayerMemory& memory, u32 rows) {
    if (header().spill) take_turn();
    return StepRow<S, N>(memory, rows);
}

// The body of `append_sink_tokens`, which runs ahead of `append_many`. It gives each entry a block's worth of rows.
// With few rows, each block that has some of a new sequence's writes its sink tokens, which spares this launch.
template <typename S, typename Load>
DEVICE void append_sink_tokens_of(const LayerMemory& memory, u32 rows, Load load) {
    take_turn();
    if constexpr (S::HAS_SINK_TOKENS) {
        const RowFragment<S, 1> fragment(memory.kv_heads);
        const u32 index = fragment.row / fragment.BLOCK_ROWS;
        if (index >= header().entries) return;
        const Entry entry = record<Entry>(section_of(memory).entries_at, index);
        const CachedHead head(memory, nullptr, entry.slot, fragment.head);
        write_sink_tokens(head, entry, rows, fragment, {fragment.row_in_block(), fragment.BLOCK_ROWS}, load);
    }
}
