"""Runs steps on the device, and never waits for it."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt

from qdequant.device import Array, Backend
from qdequant.models.decoder import Decoder, Stream
from qdequant.models.delta import Entries
from qdequant.models.sampling import Sampler
from qdequant.models.seats import Seats
from qdequant.models.steps import Share, Step, StepShape, padded

Drawn = Callable[[], npt.NDArray[np.int32]]
"""Waits for the tokens of the shares that draw."""


class Runner:
    def __init__(self, backend: Backend, decoder: Decoder, seats: Seats, has_exact_prompts: bool = True) -> None:
        """Without `has_exact_prompts`, a prompt sees its own rows as decoding would, which shows the cache's error."""
        self._memory, self._decoder, self._seats = backend.memory, decoder, seats
        self._has_exact_prompts = has_exact_prompts
        self._sampler = Sampler(backend, decoder.vocabulary, seats.count)
        self._recorder = backend.driver.recorder()
        self._graphs: dict[StepShape, tuple[Callable[[], object], Array]] = {}
        """For decoding: each with the table that it reads."""
        self.drawn = backend.memory.allocate((padded(seats.count),), np.int32)

    def run(self, shares: Sequence[Share]) -> Drawn:
        shape = StepShape.of(shares)
        table = shape.encode(shares)
        self._seats.plan({share.seat: share.rows for share in shares}, shape.singles + shape.prompt_rows)
        if shape.prompt_rows or any(share.job.logits is not None for share in shares):
            self._keep_logits(self._launch(shape, self._memory.upload_to_scratch(table)), shares)
        elif shape in self._graphs:
            replay, on_device = self._graphs[shape]
            self._memory.write(on_device, table)
            replay()
        else:  # the step itself loads the kernels, which a recording cannot
            launch = functools.partial(self._launch, shape, on_device := self._memory.upload(table))
            launch()
            self._graphs[shape] = self._recorder.record(launch), on_device
        return self._memory.download_later(self.drawn)

    def _launch(self, shape: StepShape, table: Array) -> Stream:
        sections, seats = shape.sections(table), self._seats
        entries = Entries(sections.entries, shape.singles, shape.prompt_rows)
        is_exact = self._has_exact_prompts and shape.prompt_rows > 0
        self._sampler.fill_in(sections.tokens)
        step = Step(sections.tokens, sections.positions, entries, is_exact, seats.cache, seats.delta_rule)
        stream = self._decoder.run(step)
        if shape.draws:
            self._sampler.draw(self._decoder.logits(stream, sections.drawn_rows), sections.draws, self.drawn)
        return stream

    def _keep_logits(self, stream: Stream, shares: Sequence[Share]) -> None:
        first_row = 0
        for job, _, start, count, _ in shares:
            if job.logits is not None:
                rows = self._memory.upload_to_scratch(np.arange(first_row, first_row + count, dtype=np.int32))
                self._decoder.logits(stream, rows, out=job.logits[start : start + count])
            first_row += count
