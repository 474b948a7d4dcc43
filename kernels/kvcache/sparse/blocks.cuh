// What a row of sparse attention sees: PICKED_BLOCKS of the whole blocks up to it, and the positions after the last.
//
//     | block 0 | block 1 | block 2 | block 3 | tail, up to the row |
//       picked                        picked    always seen
#pragma once
#include "../tables.cuh"

struct SparseRow {
    Entry entry;
    u32 position;

    // `row` must be one of the step's, and not of its padding.
    DEVICE SparseRow(const LayerMemory& memory, u32 row)
        : entry(entry_of_row(section_of(memory), row)), position(first_new_position(entry) + row - entry.first_row) {}

    DEVICE u32 whole_blocks() const { return (position + 1) / BLOCK_POSITIONS; }

    // If so, it has neither scores nor picks.
    DEVICE bool sees_all() const { return whole_blocks() <= PICKED_BLOCKS; }
};
