"""A ring of stages that belongs to one warp, which therefore waits for no other."""

from collections.abc import Callable

from qdequant.ops.linear.strip import Strip
from qdequant.ops.linear.weights import Place, StripCopier, own_rows
from qdequant.ptx import Int, Memory, Predicate, Variable
from qdequant.ptx.pipeline import commit_copies, wait_for_copies

Upcoming = Callable[[], tuple[Place, Predicate]]
"""Gives the next place each time that it is called, and whether there is one."""


class WeightStream:
    def __init__(self, strip: Strip, stages: int, ring: Int, late: int) -> None:
        self._code, self._strip, self._stages, self._ring = ring.code, strip, stages, ring
        self._copier, self.late = StripCopier(ring.code, strip), late
        self._ready, self._free = Variable(ring), Variable(ring + (stages - 1) * strip.stage_bytes)

    def start(self, upcoming: Upcoming) -> None:
        """Fills all stages but one."""
        stage_bytes = self._strip.stage_bytes
        with self._code.repeat((self._stages - 1 + self.late) * stage_bytes, stride=stage_bytes) as offset:
            self._fetch(self._ring + offset, *upcoming())

    def advance(self, place: Place, upcoming: Upcoming) -> list[Memory]:
        """Waits for `place`, the oldest on its way, and gives this lane's upper and lower row."""
        wait_for_copies(self._code, self._stages - 2 + self.late)
        self._code.warp_barrier()  # after which no lane still reads the free stage
        ready, stage_bytes = self._ready.get(), self._strip.stage_bytes
        if not self.late:
            self._fetch(self._free.get(), *upcoming())
        following = ready + stage_bytes
        self._free.set(ready)
        self._ready.set((following < self._ring + self._stages * stage_bytes).select(following, self._ring))
        return own_rows(self._strip, ready, place)

    def after(self, upcoming: Upcoming) -> None:
        if self.late:
            self._code.warp_barrier()
            self._fetch(self._free.get(), *upcoming())

    def _fetch(self, stage: Int, place: Place, exists: Predicate) -> None:
        with self._code.when(exists):
            self._copier.copy(stage, place)
        commit_copies(self._code)
