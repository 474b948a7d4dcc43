"""What lets work overlap: asynchronous copies, `mbarrier`s, and dependent launch."""

from qdequant.ptx.builder import Code, Variable
from qdequant.ptx.memory import VECTOR_BYTES
from qdequant.ptx.target import Target
from qdequant.ptx.values import Int, Long, Predicate

BARRIER_BYTES = 8


def copy_vector(target: Int, source: Long, when: Predicate | None = None, size: Int | None = None) -> None:
    """Starts a copy to shared memory: of one vector, or of its first `size` bytes and then zeros."""
    operands = f"[{target}], [{source}], {VECTOR_BYTES}" + ("" if size is None else f", {size}")
    target.code.emit(f"cp.async.cg.shared.global.L2::128B {operands}", when)


def commit_copies(code: Code) -> None:
    code.emit("cp.async.commit_group")


def wait_for_copies(code: Code, groups_left: int) -> None:
    code.emit(f"cp.async.wait_group {groups_left}")


def prefetch_to_l2(start: Long, nbytes: Int) -> None:
    """The aligned vectors within that range. Only a hint, so it may run ahead of whatever writes them."""
    skipped = (start.code.value(Int, 0) - start.low()) % VECTOR_BYTES
    size = (nbytes.max(skipped) - skipped) // VECTOR_BYTES * VECTOR_BYTES
    start.code.emit(f"cp.async.bulk.prefetch.L2.global [{start + skipped.widen()}], {size}", size >= 1)


def let_next_kernel_start(code: Code, target: Target) -> None:
    if target.has_dependent_launch:
        code.emit("griddepcontrol.launch_dependents")


def wait_for_previous_kernel(code: Code, target: Target) -> None:
    """No array may be touched before this. No thread may leave before it either, or the next kernel would not wait."""
    if target.has_dependent_launch:
        code.emit("griddepcontrol.wait")


def fence_bulk_copies(code: Code) -> None:
    """Orders this thread's earlier use of shared memory before any later bulk copy."""
    code.emit("fence.proxy.async.shared::cta")


class Barrier:
    """An `mbarrier` in shared memory. A phase ends when all its arrivals, and all the bytes it expects, have come."""

    def __init__(self, address: Int) -> None:
        self._code, self._address = address.code, address

    def initialize(self, arrivals: int, when: Predicate) -> None:
        self._code.emit(f"mbarrier.init.shared.b64 [{self._address}], {arrivals}", when)

    def arrive(self, when: Predicate) -> None:
        self._code.emit(f"mbarrier.arrive.shared.b64 _, [{self._address}]", when)

    def arrive_after_copies(self) -> None:
        """Once all that this thread began by `copy_vector` is done."""
        self._code.emit(f"cp.async.mbarrier.arrive.noinc.shared.b64 [{self._address}]")

    def arrive_with_bulk_copy(self, target: Int, source: Long, nbytes: int, when: Predicate) -> None:
        self._code.emit(f"mbarrier.arrive.expect_tx.shared.b64 _, [{self._address}], {nbytes}", when)
        operands = f"[{target}], [{source}], {nbytes}, [{self._address}]"
        self._code.emit(f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes {operands}", when)

    def wait(self, parity: Int, target: Target) -> None:
        """For the end of the last phase of that parity. A new barrier counts as past a phase of parity 1."""
        action = "try_wait" if target.has_bulk_copies else "test_wait"
        self._code.spin(f"mbarrier.{action}.parity.shared.b64", f"[{self._address}], {parity}")


class RingCursor:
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
