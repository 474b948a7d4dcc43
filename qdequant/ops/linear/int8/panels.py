"""How rounded rows lie in scratch, which is also how they lie in shared memory.

Each row has a slot, and a panel is 64 slots. A chunk is some columns of a panel: 128 for `wgmma`, and 64 for `mma`,
which has less shared memory for its stages. A row's vectors are swizzled, so that eight rows' lie in different banks:

    panel 0   | chunk 0 | chunk 1 | ...          a chunk of 128    slot 0   0 1 2 3 4 5 6 7
    panel 1   | chunk 0 | chunk 1 | ...                            slot 1   1 0 3 2 5 4 7 6
"""

from qdequant.ptx import VECTOR_BYTES, Int, Target

PANEL_SLOTS = 64
STEP_VALUES = 128
"""The values that are rotated together. Rows are filled up with zeros to whole steps."""
_BANK_BYTES = 128


def chunk_columns(target: Target) -> int:
    return STEP_VALUES if target.has_wgmma else STEP_VALUES // 2


def panel_offset(panel: Int) -> Int:
    return panel * panel.code.number("steps") * (PANEL_SLOTS * STEP_VALUES)


def offset_in_chunk(slot: Int, columns: int) -> Int:
    """That of the row's first vector. Vector v lies at this offset, xor v vectors."""
    return slot % PANEL_SLOTS * columns + slot // (_BANK_BYTES // columns) % (columns // VECTOR_BYTES) * VECTOR_BYTES
