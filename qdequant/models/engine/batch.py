"""A step as plain arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.models.engine.penalties import Penalties
from qdequant.models.engine.request import EngineRequest, ScheduledRequest, token_array
from qdequant.models.engine.sampler import latest_token_of, sample_row

Integers = npt.NDArray[np.int32]


class Batch(NamedTuple):
    entries: Integers
    """A row of `ENTRY_FIELDS` for each sequence."""
    num_decodes: int
    """The first so many entries have one row each, and the others more."""
    tokens: Integers
    sampled_rows: Integers
    """The rows whose logits go to the sampler."""
    sample_rows: bytes
    """A `SAMPLE_ROW` for each of those."""
    adjustments: bytes
    """The `ADJUSTMENT`s that those point into."""
    num_masks: int
    """One for each sampled row that has a constraint, in their order. They are made while the forward pass runs."""


def batch_of(scheduled: Sequence[ScheduledRequest]) -> Batch:
    """`scheduled` has its requests of one row first, and none is advanced yet."""
    entries, tokens, samples = [], token_array([]), _Samples()
    for request, start, num_rows, num_outputs, snapshot_rows, snapshot_slot in scheduled:
        entries.append((len(tokens), num_rows, request.slot, start, snapshot_rows, snapshot_slot))
        tokens += request.tokens[start : start + num_rows] or token_array([latest_token_of(request.slot)])
        if request.logits is None:
            for back in range(num_outputs, 0, -1):
                samples.add(request, len(tokens) - back, start + num_rows - back + 1)
    return Batch(
        np.array(entries, np.int32),
        sum(part.num_rows == 1 for part in scheduled),
        np.frombuffer(tokens, np.int32),
        np.array(samples.rows, np.int32),
        b"".join(samples.records),
        b"".join(samples.adjustments),
        samples.num_masks,
    )


class _Samples:
    def __init__(self) -> None:
        self.rows: list[int] = []
        self.records: list[bytes] = []
        self.adjustments: list[bytes] = []
        self._num_adjustments = self.num_masks = 0

    def add(self, request: EngineRequest, row: int, position: int) -> None:
        """`position` is that of the token that follows the row."""
        params, num_prompt_tokens, first = request.params, request.first_output_row + 1, self._num_adjustments
        target = -1 if request.targets is None else request.targets[position - num_prompt_tokens]
        if params.adjusts_logits:
            request.penalties = request.penalties or Penalties(num_prompt_tokens, params.logit_bias)
            self.adjustments.append(
                (own := request.penalties.adjustments(request.tokens, request.num_pending)).tobytes()
            )
            self._num_adjustments += len(own)
        adjustments, is_pending = range(first, self._num_adjustments), request.num_pending > 0
        mask = -1
        if request.constraint is not None:
            mask, self.num_masks = self.num_masks, self.num_masks + 1
        self.rows.append(row)
        self.records.append(
            sample_row(params, request.prompt_index, position, request.slot, target, adjustments, is_pending, mask)
        )
