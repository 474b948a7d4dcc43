"""What lets work overlap: asynchronous copies, `mbarrier`s, and dependent launch."""

from qdequant.ptx.memory import VECTOR_BYTES
from qdequant.ptx.target import Target
from qdequant.ptx.values import LANES, Code, Int, Long, Predicate, Variable

_BARRIER_BYTES = 8


def copy_vector(target: Int, source: Long, when: Predicate | None = None, size: Int | None = None) -> None:
    """Starts a copy to shared memory: of one vector, or of its first `size` bytes and then zeros."""
    operands = f"[{target}], [{source}], {VECTOR_BYTES}" + ("" if size is None else f", {size}")
    target.code.emit(f"cp.async.cg.shared.global.L2::128B {operands}", when)


def prefetch_to_l2(start: Long, nbytes: Int) -> None:
    """Prefetches the aligned vectors within that range. It is only a hint, so it may run ahead of their writer."""
    skipped = (start.code.value(Int, 0) - start.low()) % VECTOR_BYTES
    size = (nbytes.max(skipped) - skipped) // VECTOR_BYTES * VECTOR_BYTES
    start.code.emit(f"cp.async.bulk.prefetch.L2.global [{start + skipped.widen()}], {size}", size >= 1)


def let_next_kernel_start(code: Code, target: Target) -> None:
    if target.has_dependent_launch:
        code.emit("griddepcontrol.launch_dependents")


def wait_for_previous_kernel(code: Code, target: Target) -> None:
    """Waits for the kernel ahead. No thread may touch an array before, or leave: the next kernel would not wait."""
    if target.has_dependent_launch:
        code.emit("griddepcontrol.wait")


class Barrier:
    """An `mbarrier` in shared memory. A phase ends when all its arrivals, and all the bytes it expects, have come."""

    def __init__(self, address: Int, target: Target) -> None:
        self._code, self._address, self._target = address.code, address, target

    def initialize(self, arrivals: int, when: Predicate) -> None:
        self._code.emit(f"mbarrier.init.shared.b64 [{self._address}], {arrivals}", when)

    def arrive(self, when: Predicate | None = None) -> None:
        self._code.emit(f"mbarrier.arrive.shared.b64 _, [{self._address}]", when)

    def arrive_after_copies(self) -> None:
        """Arrives once all that this thread began by `copy_vector` is done."""
        self._code.emit(f"cp.async.mbarrier.arrive.noinc.shared.b64 [{self._address}]")

    def arrive_expecting(self, nbytes: Int | int, when: Predicate) -> None:
        self._code.emit(f"mbarrier.arrive.expect_tx.shared.b64 _, [{self._address}], {nbytes}", when)

    def copy_in_bulk(
        self, destination: Int, source: Long, nbytes: Int | int, when: Predicate | None, is_read_once: bool = False
    ) -> None:
        """Starts a bulk copy. What is read once leaves the L2 first, and does not push out what later kernels need."""
        space = "shared::cta" if self._target.copies_within_block else "shared::cluster"
        name = f"cp.async.bulk.{space}.global.mbarrier::complete_tx::bytes"
        operands = f"[{destination}], [{source}], {nbytes}, [{self._address}]"
        if is_read_once:
            policy = self._code.compute(Long, "createpolicy.fractional.L2::evict_first.b64", "1.0")
            name, operands = f"{name}.L2::cache_hint", f"{operands}, {policy}"
        self._code.emit(f"{name} {operands}", when)

    def wait(self, parity: Int) -> None:
        """Waits for the end of the last phase of that parity. A new barrier counts as past a phase of parity 1."""
        action = "try_wait" if self._target.has_bulk_copies else "test_wait"
        self._code.spin(f"mbarrier.{action}.parity.shared.b64", f"[{self._address}], {parity}")


class _Cursor:
    """Goes round a ring of stages, and keeps the parity of its laps."""

    def __init__(self, code: Code, stages: int, parity: int) -> None:
        self._stages = stages
        self._stage, self._parity = Variable(code.value(Int, 0)), Variable(code.value(Int, parity))

    def take(self) -> tuple[Int, Int]:
        """The next stage and its lap's parity."""
        stage, parity = self._stage.get(), self._parity.get()
        is_last = stage.equals(self._stages - 1)
        self._stage.set((~is_last).select(stage + 1, 0))
        self._parity.set(is_last.select(parity ^ 1, parity))
        return stage, parity


class Ring:
    """Stages that some threads fill and some warps read. Each has a barrier for being full and one for being empty."""

    STAGE_BYTES = 2 * _BARRIER_BYTES

    def __init__(self, target: Target, barriers: Int, stages: int, fillers: int, readers: int, fences: bool) -> None:
        """Sets up the barriers; a block barrier must come next. With `fences`, bulk copies follow ordinary reads."""
        self._code, self._target, self._barriers, self._fences = barriers.code, target, barriers, fences
        stage = self._code.special("tid.x")
        self._full(stage).initialize(fillers, stage < stages)
        self._empty(stage).initialize(readers * LANES, stage < stages)
        if target.has_bulk_copies:
            self._fence_bulk_copies()
        self._filling = _Cursor(self._code, stages, parity=1)  # all begin empty
        self._reading = _Cursor(self._code, stages, parity=0)

    def next_empty(self) -> tuple[Int, Barrier]:
        """Waits for the next stage to be empty, and gives it with the barrier at which its fillers arrive."""
        stage, parity = self._filling.take()
        self._empty(stage).wait(parity)
        return stage, self._full(stage)

    def acquire(self) -> Int:
        """Waits for the next stage to be full."""
        stage, parity = self._reading.take()
        self._full(stage).wait(parity)
        return stage

    def release(self, stage: Int, when: Predicate | None = None) -> None:
        """Marks a stage as read. Every lane arrives: one for its warp is no quicker, and racecheck cannot follow it."""
        if self._fences:
            self._fence_bulk_copies()
        self._empty(stage).arrive(when)

    def _fence_bulk_copies(self) -> None:
        """Orders this thread's earlier use of shared memory before any later bulk copy."""
        self._code.emit("fence.proxy.async.shared::cta")

    def _full(self, stage: Int) -> Barrier:
        return Barrier(self._barriers + stage * self.STAGE_BYTES, self._target)

    def _empty(self, stage: Int) -> Barrier:
        return Barrier(self._barriers + stage * self.STAGE_BYTES + _BARRIER_BYTES, self._target)
