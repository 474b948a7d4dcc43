"""A step as the device sees it: one table, which one copy brings there."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.device import Array
from qdequant.kvcache import KVCache
from qdequant.models.delta import DeltaRule, Entries
from qdequant.models.jobs import Job
from qdequant.models.sampling import DRAW, NO_SEAT, Sampling, latest_of
from qdequant.ptx import WORD_BYTES
from qdequant.sizes import round_up

_DRAW_WORDS, _ENTRY_WORDS = DRAW.size // WORD_BYTES, 4
_NO_DRAW = DRAW.packer.pack(*Sampling(), 0, 0, NO_SEAT)
_SIZES_TO_AN_OCTAVE, _FINEST_PADDING = 4, 8


class Share(NamedTuple):
    """A job's part in a step."""

    job: Job
    seat: int
    start: int
    rows: int
    draws: bool


class Step(NamedTuple):
    """What the layers need of it."""

    tokens: Array
    positions: Array
    entries: Entries
    sees_own_rows: bool
    """Whether attention takes the step's own rows as they are, and not as the cache stores them."""
    cache: KVCache
    delta_rule: DeltaRule | None

    @property
    def cached_rows(self) -> int:
        """Those that the cache has planned for."""
        return self.entries.singles + self.entries.prompt_rows


class Sections(NamedTuple):
    """Of a table, in their order."""

    entries: Array
    draws: Array
    drawn_rows: Array
    tokens: Array
    positions: Array


class StepShape(NamedTuple):
    """All that a step's launches depend on. The numbers are padded."""

    rows: int
    entries: int
    draws: int
    singles: int
    prompt_rows: int

    @classmethod
    def of(cls, shares: Sequence[Share]) -> "StepShape":
        singles = sum(share.rows == 1 for share in shares)
        if singles == len(shares):
            rows = padded(singles)
            return cls(rows, entries=rows, draws=rows, singles=rows, prompt_rows=0)
        rows = sum(share.rows for share in shares)
        return cls(padded(rows), len(shares), padded(sum(share.draws for share in shares)), singles, rows - singles)

    @property
    def words(self) -> int:
        return sum(self._section_words)

    @property
    def _section_words(self) -> tuple[int, ...]:
        return self.entries * _ENTRY_WORDS, self.draws * _DRAW_WORDS, self.draws, self.rows, self.rows

    def sections(self, table: Array) -> Sections:
        bounds = itertools.pairwise([0, *itertools.accumulate(self._section_words)])
        entries, *others = (table[start:stop] for start, stop in bounds)
        return Sections(entries.reshape(-1, _ENTRY_WORDS), *others)

    def encode(self, shares: Sequence[Share]) -> npt.NDArray[np.int32]:
        entries, draws, drawn_rows, tokens, positions = [], [], [], list[int](), list[int]()
        for job, seat, start, rows, has_draw in shares:
            entries.append((len(tokens), rows, seat, start))
            tokens += job.tokens[start : start + rows] or [latest_of(seat)]
            positions += range(start, start + rows)
            if has_draw and job.order:
                draws.append(DRAW.packer.pack(*job.order.sampling, job.index, start + rows, seat))
                drawn_rows.append(len(tokens) - 1)
        draw_words = np.frombuffer(b"".join(draws) + _NO_DRAW * (self.draws - len(draws)), np.int32)
        table = np.zeros(self.words, np.int32)
        contents: tuple[Any, ...] = entries, draw_words, drawn_rows, tokens, positions
        for section, content in zip(self.sections(table), contents, strict=True):
            section[: len(content)] = content
        return table


def padded(rows: int) -> int:
    """Few sizes need few graphs, plans and kernels. Each is at most a quarter more than the one before, or 8."""
    if rows <= _FINEST_PADDING:
        return rows and 1 << (rows - 1).bit_length()
    return round_up(rows, max((1 << (rows - 1).bit_length()) // (2 * _SIZES_TO_AN_OCTAVE), _FINEST_PADDING))
