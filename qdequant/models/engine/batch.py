"""A step as plain arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from qdequant.models.engine.history import PENDING
from qdequant.models.engine.penalties import Penalties
from qdequant.models.engine.request import EngineRequest, ScheduledRequest, TokenArray, token_array
from qdequant.models.engine.samples import IS_DRAFT, sample_row

Integers = npt.NDArray[np.int32]


class Batch(NamedTuple):
    entries: Integers
    """A row of `ENTRY_FIELDS` for each sequence. After unverified drafts, the device corrects its start."""
    num_decodes: int
    """The first so many entries have one row each, and their drafts. The others have more."""
    tokens: Integers
    sampled_rows: Integers
    """The rows whose logits go to the sampler."""
    sample_rows: bytes
    """A `SAMPLE_ROW` for each of those."""
    adjustments: bytes = b""
    """The `ADJUSTMENT`s that those point into."""
    num_originals: int = 0
    num_masks: int = 0
    """One for each sampled row that has a constraint, in their order. They are made while the forward pass runs."""
    max_drafts: int = 0
    """Unless this is 0, all entries decode and all rows are sampled."""
    unverified_slots: Sequence[int] = ()
    """Those whose step before had drafts, of which only the device knows how many were accepted."""
    new_sequences: Sequence[tuple[int, TokenArray]] = ()
    """The slots that have not had a step with their sequences, and those."""
    is_observed: bool = True
    """Whether a drafter's layers must follow the step."""
    allows_int8: bool = False


def batch_of(scheduled: Sequence[ScheduledRequest]) -> Batch:
    """`scheduled` has its requests of one row first, and none is advanced yet."""
    entries, tokens, samples = [], token_array([]), _Samples()
    for part in scheduled:
        request, start, num_rows, num_outputs, snapshot_rows, snapshot_slot, num_drafts, _ = part
        entries.append((len(tokens), num_rows + num_drafts, request.slot, start, snapshot_rows, snapshot_slot))
        if num_outputs and request.logits is None:
            samples.add(part, len(tokens))
        tokens += request.tokens[start : start + num_rows] or token_array([PENDING])
        if num_drafts:
            tokens += token_array([PENDING] * num_drafts)
    requests = [part.request for part in scheduled]
    return Batch(
        np.array(entries, np.int32),
        sum(part.num_rows == 1 for part in scheduled),
        np.frombuffer(tokens, np.int32),
        np.array(samples.rows, np.int32),
        b"".join(samples.records),
        b"".join(samples.adjustments),
        samples.num_originals,
        samples.num_masks,
        max(part.num_drafts for part in scheduled),
        [request.slot for request in requests if request.num_unverified],
        [(request.slot, request.tokens) for request in requests if not request.has_had_step],
        any(request.logits is None and not request.drafts.is_abandoned for request in requests),
        scheduled[-1].allows_int8,
    )


class _Samples:
    def __init__(self) -> None:
        self.rows: list[int] = []
        self.records: list[bytes] = []
        self.adjustments: list[bytes] = []
        self._num_adjustments = self.num_originals = self.num_masks = 0

    def add(self, part: ScheduledRequest, first_row: int) -> None:
        request, start, num_rows, num_outputs, _, _, num_drafts, _ = part
        params, num_known = request.params, len(request.tokens)
        is_pending, adjustments = start == num_known, self._add_adjustments(request)
        for row in range(num_rows - num_outputs, num_rows + num_drafts):
            position = row + 1 if is_pending else start + row + 1
            self.rows.append(first_row + row)
            record = sample_row(
                params,
                request.prompt_index,
                position,
                request.slot,
                is_pending=is_pending,
                num_drafts=num_drafts if row < num_rows else IS_DRAFT,
                target=-1 if request.targets is None else request.targets[position - request.num_prompt_tokens],
                adjustments=adjustments,
                num_known_tokens=num_known,
                first_original=self.num_originals,
                mask=-1 if request.constraint is None else self.num_masks,
            )
            self.records.append(record)
            self.num_originals += 0 if params.logprobs is None else len(adjustments)
            self.num_masks += request.constraint is not None

    def _add_adjustments(self, request: EngineRequest) -> range:
        first = self._num_adjustments
        if request.params.adjusts_logits:
            request.penalties = request.penalties or Penalties(request.num_prompt_tokens, request.params.logit_bias)
            self.adjustments.append((own := request.penalties.adjustments(request.tokens)).tobytes())
            self._num_adjustments += len(own)
        return range(first, self._num_adjustments)
