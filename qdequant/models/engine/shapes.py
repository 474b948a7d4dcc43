"""The few sizes that steps are padded to, so that a model needs few kernels and graphs."""

from typing import NamedTuple

from qdequant.kvcache.model_cache import MAX_DRAFTS
from qdequant.sizes import round_up

MAX_STEP_ROWS = 4096
MAX_GRAPH_ROWS = 512
"""A longer step keeps the GPU busy for longer than Python takes to launch it."""
MAX_HEAD_ROWS = 256
"""The logits of more rows are made in slices. A step that verifies drafts has no more."""
DRAFT_LENGTHS = (1, 2, 3, 5, MAX_DRAFTS)

_GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, MAX_GRAPH_ROWS)
"""The sizes between these would take the products hardly less time."""
_FEWEST_PREFILL_ROWS = 8
_FINE_PADDING, _COARSE_PADDING, _MAX_FINELY_PADDED = 128, 256, 2048
_USUAL_DECODES, _USUAL_PREFILLS, _USUAL_DRAFTING = 32, 2, 4
_UNGROUPED_ROWS = 16
"""At this size `linear` does not group the rows of an expert, though a prefill's often share one."""
_SHORT_PREFILL_ROWS, _SHORT_CONTEXT = 64, 256
_ENTRY_GROWTH = 4
_MIDDLE_HEAD_ROWS = 64


class StepShape(NamedTuple):
    """All that a step's launches depend on: upper bounds on its rows, and on its sequences of each kind."""

    rows: int
    decodes: int
    prefills: int
    has_short_context: bool = False
    """Whether it is one short prefill, near the start of its sequence."""
    drafts: int = 0
    """The most that one of its decoding sequences has."""
    allows_int8: bool = False

    @property
    def exact_rows(self) -> int | None:
        """As in `ForwardContext`. The decoding rows come first."""
        if not self.allows_int8:
            return None
        return padded(max(self.decodes, _USUAL_DECODES)) if self.decodes else 0


class Int8Steps(NamedTuple):
    """Which steps may multiply their prefills in 8 bits."""

    fewest_rows: int
    """Of all their prefills together."""
    include_scores: bool
    """Whether those for `logits` and `score` may."""


def padded(rows: int) -> int:
    if rows <= MAX_GRAPH_ROWS:
        return next(size for size in _GRAPH_SIZES if size >= rows)
    return round_up(rows, _FINE_PADDING if rows <= _MAX_FINELY_PADDED else _COARSE_PADDING)


def sizes_up_to(rows: int) -> list[int]:
    sizes = [1]
    while sizes[-1] < rows:
        sizes.append(padded(sizes[-1] + 1))
    return sizes


class Shapes:
    """The shapes of one model's steps."""

    def __init__(
        self,
        num_slots: int,
        max_rows: int,
        has_experts: bool = False,
        max_drafts: int = 0,
        int8: Int8Steps | None = None,
    ) -> None:
        self._int8 = int8
        self._num_slots, self._has_experts, self._max_drafts = num_slots, has_experts, max_drafts
        self.row_sizes = sizes_up_to(max(max_rows, _UNGROUPED_ROWS + 1))
        most_samples = min(num_slots * (max_drafts + 1), MAX_HEAD_ROWS)
        self.head_sizes = sorted({*sizes_up_to(most_samples), _MIDDLE_HEAD_ROWS, MAX_HEAD_ROWS})

    def of_verifying_step(self, rows: int, sequences: int, drafts: int) -> StepShape:
        return StepShape(padded(rows), padded(sequences), 0, drafts=padded(drafts + 1) - 1)

    def of_step(self, rows: int, decodes: int, prefills: int, last_start: int) -> StepShape:
        """`last_start` is the position at which the step's last sequence begins its rows."""
        if not prefills:
            return StepShape(padded(rows), padded(rows), 0)
        rows = padded(max(rows, _FEWEST_PREFILL_ROWS))
        if self._has_experts and rows == _UNGROUPED_ROWS:
            rows = padded(rows + 1)
        if (decodes, prefills) == (0, 1):
            return StepShape(rows, 0, 1, rows <= _SHORT_PREFILL_ROWS and last_start + rows <= _SHORT_CONTEXT)
        if rows > MAX_GRAPH_ROWS:
            return StepShape(rows, decodes, prefills)
        decodes = min(_at_least(decodes, _USUAL_DECODES), self._num_slots - 1, rows)
        return StepShape(rows, decodes, min(_at_least(prefills, _USUAL_PREFILLS), self._num_slots, rows // 2))

    def int8_steps(self) -> list[tuple[int, int | None]]:
        """The rows and the `exact_rows` of every step that allows 8 bits."""
        if not self._int8:
            return []
        sizes = [rows for rows in self.row_sizes if rows >= self._int8.fewest_rows]
        shapes = (self.of_step(rows, decodes, 1, 0) for rows in sizes for decodes in range(self._num_slots))
        return sorted({(shape.rows, shape._replace(allows_int8=True).exact_rows) for shape in shapes})

    def of_head(self, rows: int) -> int:
        return next(size for size in self.head_sizes if size >= rows)

    def usual_graphs(self) -> list[StepShape]:
        """Those of decoding, of one prefill, of both, and of a few sequences' drafts."""
        sizes = [rows for rows in self.row_sizes if rows <= MAX_GRAPH_ROWS]
        shapes = [self.of_step(rows, rows, 0, 0) for rows in sizes if rows <= padded(self._num_slots)]
        shapes += [self.of_step(rows, 0, 1, start) for start in (0, _SHORT_CONTEXT) for rows in sizes]
        shapes += [self.of_step(rows, 1, 1, 0) for rows in sizes if self._num_slots > 1]
        if self._int8:
            shapes += [shape._replace(allows_int8=True) for shape in shapes if shape.rows >= self._int8.fewest_rows]
        for count in sizes_up_to(min(self._num_slots, _USUAL_DRAFTING)) if self._max_drafts else ():
            shapes += [self.of_verifying_step(count * (drafts + 1), count, drafts) for drafts in DRAFT_LENGTHS]
        return [shape for shape in dict.fromkeys(shapes) if shape.rows in sizes]


def _at_least(count: int, bound: int) -> int:
    while bound < count:
        bound *= _ENTRY_GROWTH
    return bound
