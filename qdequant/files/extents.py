"""Holds each tensor's size against the room that it has, up to the next tensor or the end of its file.

GGUF stores no sizes and no checksum, so this is the only sign of a fork's type under an id of ggml's, and of much
damage. Such a file still opens, and the tensors that cannot be trusted give no values.
"""

import collections
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple, NoReturn

from qdequant.files.cursor import bad_file
from qdequant.files.header import MAGIC, Entry, Header, may_be_reused
from qdequant.formats import FORMATS
from qdequant.sizes import round_up

_LARGEST_FILE = 2**63 - 1
_LARGEST_BLOCK = 256
_MOST_BITS = 16
"""Every quantized type has fewer bits than this for each value."""
_KNOWN_FORK_BLOCKS = {4: (16, 10), 9: (32, 40), 42: (128, 34), 43: (32, 33)}
"""The values and bytes of a block in the known forks' types, by the id that each reuses."""
_ID_WITH_MANY_FORKS = 41
"""An id that many forks reuse, each for a type with more bits than ggml's Q1_0."""


class _Extent(NamedTuple):
    entry: Entry
    room: int
    successor: Entry | None
    alignment: int

    def __str__(self) -> str:
        entry, end = self.entry, "the next tensor" if self.successor else "the end of the file"
        return (
            f"tensor {entry.name!r} has the ggml type id {entry.type_id}, which as {entry.type_name} takes "
            f"{entry.nbytes} bytes, but it has {self.room} up to {end}"
        )

    def is_exactly(self, nbytes: int) -> bool:
        return self.room in (nbytes, round_up(nbytes, self.alignment))

    def suits_other_blocks(self) -> bool:
        values = self.entry.values
        blocks = values // math.gcd(math.prod(self.entry.shape[-1:]), _LARGEST_BLOCK)
        return 0 < 8 * self.room < _MOST_BITS * values and self.is_exactly(self.room // blocks * blocks)

    def suits_a_known_fork(self) -> bool:
        if self.entry.type_id == _ID_WITH_MANY_FORKS:
            return self.room > self.entry.nbytes and self.suits_other_blocks()
        values, nbytes = _KNOWN_FORK_BLOCKS.get(self.entry.type_id, (1, 0))
        return self.entry.values % values == 0 and self.is_exactly(self.entry.values // values * nbytes)

    def suits_another_type(self) -> bool:
        values = self.entry.values
        return any(values % format.block_values == 0 and self.is_exactly(format.bytes_of(values)) for format in FORMATS)

    def could_be_like(self, misfit: "_Extent") -> bool:
        """Whether this tensor may be of `misfit`'s type too: in a small one, padding hides the difference."""
        return abs(misfit.room * self.entry.values / misfit.entry.values - self.room) < self.alignment


class Section:
    """The tensor data of one file."""

    def __init__(self, header: Header, alignment: int) -> None:
        self.header = header
        self.start = round_up(header.end, alignment)
        self.damage: str | None = None
        """Why no tensor can be trusted to lie where the header says."""
        self._alignment = alignment
        self._fitting: list[_Extent] = []
        """The tensors that fit their room, and whose id a fork may have reused."""
        self._misfits: list[_Extent] = []
        self._check_offsets()
        self._measure()

    def _check_offsets(self) -> None:
        for entry in self.header.entries:
            if self.start + entry.offset + entry.nbytes > _LARGEST_FILE:
                raise bad_file(self.header.path, f"tensor {entry.name!r} has offset {entry.offset}, which wraps around")
            if entry.offset % self._alignment:
                raise bad_file(
                    self.header.path,
                    f"tensor {entry.name!r} has offset {entry.offset}, which is not aligned to {self._alignment}",
                )

    def _measure(self) -> None:
        filled = [entry for entry in self.header.entries if 0 not in entry.shape]
        filled.sort(key=operator.attrgetter("offset"))
        available = self.header.file_bytes - self.start
        if not filled and not self._is_harmless_tail(self.header.end):
            self.damage = f"the header lists no tensor with values, but {available} bytes follow it"
        for entry, successor in itertools.zip_longest(filled, filled[1:]):
            room = (successor.offset if successor else available) - entry.offset
            if room <= 0:
                self._refuse_shortage(_Extent(entry, room, successor, self._alignment))
            if not entry.nbytes:  # of an unknown type
                continue
            if not 0 <= room - entry.nbytes <= -entry.nbytes % self._alignment:  # ollama does not pad the last
                self._misfits.append(_Extent(entry, room, successor, self._alignment))
            elif may_be_reused(entry.type_id):
                self._fitting.append(_Extent(entry, room, successor, self._alignment))

    def _inner_has_another_type(self, misfit: _Extent) -> bool:
        """Whether a misfit before another tensor is of another type. If not, it has a harmless gap, or this raises."""
        entry, room, reused = misfit.entry, misfit.room, may_be_reused(misfit.entry.type_id)
        if room < entry.nbytes:
            if not reused:
                self._refuse_shortage(misfit)
            return True
        start = self.start + entry.offset
        is_gap = self.header.is_blank(start + entry.nbytes, start + room)
        return not is_gap or misfit.suits_another_type() or (reused and misfit.suits_other_blocks())

    def _last_has_another_type(self, misfit: _Extent, peers: Iterable[_Extent], id_is_a_forks: bool) -> bool:
        """Whether the last tensor is of another type. If not, its room is harmless, or this raises or sets `damage`.

        That room also changes with any byte gained or lost before it, so a fork takes more proof. `peers` are the
        model's tensors that have the same id and fit it.
        """
        entry, header_is_whole = misfit.entry, self.header.is_blank(self.header.end, self.start)
        looks_known = misfit.suits_a_known_fork() and all(other.could_be_like(misfit) for other in peers)
        if header_is_whole and (id_is_a_forks or looks_known):
            return True
        if misfit.room < entry.nbytes:
            self._refuse_shortage(misfit)
        end = self.start + entry.offset + entry.nbytes
        if header_is_whole and self._is_harmless_tail(end):
            is_more_than_padding = misfit.room - entry.nbytes >= 2 * self._alignment
            return (
                is_more_than_padding
                and misfit.suits_another_type()
                and self.header.is_blank(end, self.header.file_bytes)
            )
        self.damage = (
            f"{misfit}, so any tensor may be shifted; "
            f"if the rest was appended on purpose, use a copy of the first {end} bytes"
        )
        return False

    def _is_harmless_tail(self, end: int) -> bool:
        """Whether the file ends in zeros, or in another GGUF file, as ollama joins a model and its projector."""
        header = self.header
        starts = (end, round_up(end, self._alignment))
        return header.is_blank(end, header.file_bytes) or any(
            header.buffer[start : start + len(MAGIC)] == MAGIC for start in starts
        )

    def _refuse_shortage(self, extent: _Extent) -> NoReturn:
        header, entry = self.header, extent.entry
        if extent.successor:
            names = f"{entry.name!r} and {extent.successor.name!r}"
            raise bad_file(header.path, f"tensors {names} overlap at offset {extent.successor.offset}")
        needed = self.start + entry.offset + max(entry.nbytes, 1)
        raise bad_file(
            header.path,
            f"truncated: {needed - header.file_bytes} bytes are missing; expected {needed}, found {header.file_bytes}, "
            f"so tensor {entry.name!r} at offset {entry.offset} passes the end of the file"
            + (f", unless its type id {entry.type_id} is a fork's" if may_be_reused(entry.type_id) else ""),
        )


def find_misfits(sections: Sequence[Section]) -> dict[str, str]:
    """The names of a model's tensors that are not of the type that their id stands for, each with the reason.

    Raises where a file is cut short or tensors overlap, and sets each section's `damage`.
    """
    peers = collections.defaultdict(list)
    for section in sections:
        for extent in section._fitting:
            peers[extent.entry.type_id].append(extent)
    suspects = [(section, misfit) for section in sections for misfit in section._misfits]
    misfits = [misfit for section, misfit in suspects if misfit.successor and section._inner_has_another_type(misfit)]
    fork_ids = {misfit.entry.type_id for misfit in misfits if may_be_reused(misfit.entry.type_id)}
    for section, misfit in suspects:
        type_id = misfit.entry.type_id
        if not misfit.successor and section._last_has_another_type(misfit, peers[type_id], type_id in fork_ids):
            misfits.append(misfit)
    reasons = {misfit.entry.name: f"{misfit}: it is of a fork's type, or damaged" for misfit in misfits}
    largest = {misfit.entry.type_id: misfit for misfit in sorted(misfits, key=operator.attrgetter("room"))}
    for type_id, misfit in largest.items():
        for peer in peers[type_id]:
            if peer.could_be_like(misfit):
                reasons[peer.entry.name] = f"tensor {peer.entry.name!r} may be of a fork's type, since {misfit}"
    return reasons
