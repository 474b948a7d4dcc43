"""What the tiled product's kernels hand to each other. A slot is one of the `height` places in a group."""

import itertools
from typing import NamedTuple

from qdequant.ptx import WORD_BYTES, Code, Int, Long
from qdequant.sizes import round_up

_PART_ALIGNMENT = 128
NO_SLOT = 0xFFFFFFFF


class Workspace(NamedTuple):
    """The size of each part of the workspace, in words."""

    chunks: int
    """The chunks of `x`, by group and then by column."""
    scales: int
    """For each slot, the power of two by which its row was divided."""
    partials: int
    """The sums that are to be merged."""
    groups: int
    """With experts: the number of groups, a spare word, and then each one's expert and number of rows."""
    rows: int
    """With experts: the result's row for each slot."""
    slots: int
    """With experts: the slot for each of the result's rows, or `NO_SLOT` if it is skipped."""
    factors: int = 0
    """In 8 bits: those that smooth the columns."""

    def offsets(self) -> dict[str, int]:
        """The parts' byte offsets by parameter name, with the end of the last part as "end"."""
        sizes = (round_up(words * WORD_BYTES, _PART_ALIGNMENT) for words in self)
        return dict(
            zip((*(f"{part}_at" for part in self._fields), "end"), itertools.accumulate(sizes, initial=0), strict=True)
        )


def start_of(code: Code, part: str) -> Long:
    return code.pointer("workspace") + code.parameter(f"{part}_at")


def word_address(part: str, number: Int) -> Long:
    return start_of(number.code, part) + number.times(WORD_BYTES)


def group_address(group: Int) -> Long:
    return word_address("groups", (group + 1) * 2)
