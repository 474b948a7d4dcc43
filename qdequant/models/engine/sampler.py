"""Samples tokens and takes log-probabilities on the device, with each row's own options, and verifies drafts."""

from typing import NamedTuple

import numpy as np

from qdequant.device import Array
from qdequant.models.engine.history import HISTORY, MAX_UNSEEN, History
from qdequant.models.engine.penalties import ADJUSTMENT, REPEAT_WINDOW
from qdequant.models.engine.samples import MAX_LOGPROBS, NO_TOKEN_LEFT, NOT_FINITE, REJECTED, SAMPLE_ROW
from qdequant.models.layers.kernels import KernelFile, Kernels
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div, round_up
from qdequant.structs import Struct, pointer

_PARAMETERS = Struct(
    "SampleParameters",
    logits=pointer("float"),
    part_bests=pointer("unsigned long long"),
    rows=pointer("const SampleRow"),
    drafting_rows=pointer("const int"),
    adjustments=pointer("const Adjustment"),
    originals=pointer("float"),
    masks=pointer("const unsigned int"),
    history=HISTORY,
    results=pointer(),
    verifies=np.uint32,
)
_ACCEPT_PARAMETERS = Struct(
    "AcceptParameters",
    rows=pointer("const SampleRow"),
    history=HISTORY,
    results=pointer(),
    rejected=pointer("int"),
    num_rows=np.uint32,
)
_MAX_THREADS, _MIN_THREAD_LOGITS = 1024, 4
_RUN = 4
"""The logits in a load, if the vocabulary's size is a multiple of that."""
_MIN_PART_RUNS, _MAX_PARTS = 4, 32
"""A thread marks the parts that it must read in the bits of one word."""
_ACCEPT_THREADS = 128
assert min(LANES, REPEAT_WINDOW) >= MAX_UNSEEN


class RowData(NamedTuple):
    """The arrays that a step's `SAMPLE_ROW`s point into. Those that none does may be None."""

    adjustments: Array = None
    originals: Array = None
    masks: Array = None


class Sampler:
    """Leaves each slot's token in the history."""

    def __init__(self, kernels: Kernels, vocab_size: int, history: History) -> None:
        threads = min(round_up(ceil_div(vocab_size, _MIN_THREAD_LOGITS), LANES), _MAX_THREADS)
        constants = {"VOCAB_SIZE": vocab_size, "THREADS": threads, "MAX_LOGPROBS": MAX_LOGPROBS}
        run = 1 if vocab_size % _RUN else _RUN
        part_runs = max(ceil_div(vocab_size, run * threads * _MAX_PARTS), _MIN_PART_RUNS)
        self._bests_shape = ceil_div(vocab_size, run * threads * part_runs), threads
        constants |= {"RUN": run, "PART_RUNS": part_runs, "PARTS": self._bests_shape[0]}
        constants |= {"NOT_FINITE": NOT_FINITE, "NO_TOKEN_LEFT": NO_TOKEN_LEFT, "MAX_UNSEEN": MAX_UNSEEN}
        file = KernelFile("sample/sample.cu", constants, (SAMPLE_ROW, ADJUSTMENT, HISTORY, _PARAMETERS))
        self._sample, self.history = kernels.kernel(file, "sample", threads), history
        self._find_bests = kernels.kernel(file, "find_part_bests", threads)
        self._scratch = kernels.backend.memory.scratch
        self.empty_mask = bytes(round_up(vocab_size, 32) // 8)

    def sample(self, logits: Array, rows: Array, data: RowData, results: Array, verifies: bool = False) -> None:
        """Fills each row of `results` with a `SAMPLE`, from that row of the others. The logits may change.

        In a step that verifies drafts, the history is left to the `Verifier`.
        """
        self._launch(logits[: len(results)], data, rows=rows, drafting_rows=None, results=results, verifies=verifies)

    def draft(self, logits: Array, rows: Array, drafting_rows: Array, adjustments: Array) -> None:
        """Samples each row of logits as the step will sample that one of its `drafting_rows`, unless it is negative."""
        self._launch(logits, RowData(adjustments), rows=rows, drafting_rows=drafting_rows, results=None, verifies=False)

    def _launch(self, logits: Array, data: RowData, **own: object) -> None:
        bests = self._scratch((len(logits), *self._bests_shape), np.uint64)
        parameters = {"logits": logits, "part_bests": bests, "history": self.history.fields, **data._asdict(), **own}
        self._find_bests((len(logits), bests.shape[1], 1), **parameters)
        self._sample((len(logits), 1, 1), **parameters)


class Verifier:
    def __init__(self, kernels: Kernels, history: History) -> None:
        constants = {"THREADS": _ACCEPT_THREADS, "MAX_LOGPROBS": MAX_LOGPROBS, "REJECTED": REJECTED}
        file = KernelFile("sample/accept.cu", constants, (SAMPLE_ROW, HISTORY, _ACCEPT_PARAMETERS))
        self._accept, self._history = kernels.kernel(file, "accept_drafts", _ACCEPT_THREADS), history
        self.rejected = kernels.backend.memory.allocate((history.num_slots,), np.int32)
        """For each slot, how many drafts its last verifying step has rejected."""

    def accept(self, rows: Array, results: Array) -> None:
        """Marks the results of rejected drafts, and leaves the other tokens in the history."""
        arrays = {"rows": rows, "history": self._history.fields, "results": results, "rejected": self.rejected}
        self._accept((ceil_div(len(rows), _ACCEPT_THREADS), 1, 1), **arrays, num_rows=len(rows))
