"""Decodes an entry's statements, once, and links them into basic blocks."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from . import instructions  # noqa: F401  (registers the decoders)
from .addresses import AddressMap
from .datatypes import PRED
from .errors import EmulatorError
from .flow import BasicBlock, Operation, analyse
from .instruction import Instruction, PhaseGate
from .parser import Declaration, ParsedEntry, Statement
from .symbols import Symbols
from .threads import Narrowing, Registers, Step, Threads


class Kernel:
    def __init__(self, entry: ParsedEntry, module_addresses: dict[Declaration, int]) -> None:
        self.name = entry.name
        self.parameters = entry.parameters
        self.directives = entry.directives
        self.address_map = AddressMap(entry, module_addresses)
        self.symbols = Symbols(self.address_map.addresses)
        self.is_asynchronous = any("mbarrier" in s.opcode or "wgmma" in s.opcode for s in entry.statements)
        self.start = _Linker(entry.statements, self.symbols).link()
        analyse(self.start)


class _Linker:
    def __init__(self, statements: list[Statement], symbols: Symbols) -> None:
        self._statements = statements
        self._symbols = symbols
        scopes = {scope for statement in statements for scope in statement.scope.outwards()}
        self._labelled = {index: BasicBlock(label=name) for scope in scopes for name, index in scope.labels.items()}
        self._current = BasicBlock()
        self._wgmma_slots: set[int] = set()

    def link(self) -> BasicBlock:
        # Any instruction that touches a wgmma's registers is checked, also one that comes earlier in the text.
        for statement in self._statements:
            if statement.opcode.startswith("wgmma"):
                with _blaming(statement):
                    instruction = Instruction(statement, self._symbols)
                    instruction.decode()
                self._wgmma_slots |= instruction.wgmma_slots
        start = self._current
        for index, statement in enumerate(self._statements):
            if index in self._labelled:
                self._fall_into(self._labelled[index])
            with _blaming(statement):
                self._add(index, statement)
        return start

    def _add(self, index: int, statement: Statement) -> None:
        instruction = Instruction(statement, self._symbols)
        if instruction.opcode in ("bra", "ret", "exit"):
            instruction.take("uni")
            instruction.reject_other_modifiers()
            operands = instruction.operands(1 if instruction.opcode == "bra" else 0)
            self._branch(instruction, statement.guard, self._find_label(operands[0], statement) if operands else None)
            return
        step = instruction.decode()
        if step and self._wgmma_slots and not instruction.wgmma_slots:
            step = _outside_wgmma(step, instruction, self._wgmma_slots)
        if isinstance(instruction.gate, PhaseGate) and not self._spins(index):
            raise EmulatorError("expected a branch back to the wait, if it fails, right after it")
        if instruction.gate:
            self._add_gated(instruction, statement, step)
        elif step:
            if statement.guard:
                step = _guarded(step, instruction, statement.guard)
            self._append(statement, instruction, step)

    def _spins(self, index: int) -> bool:
        """Whether the wait at `index` repeats until it succeeds. Only then may it hold its threads and never fail."""
        wait, *following = self._statements[index : index + 2]
        return any(
            branch.opcode in ("bra", "bra.uni")
            and branch.guard == f"!{wait.operands[0]}"
            and [self._find_label(label, branch) for label in branch.operands] == [self._labelled.get(index)]
            for branch in following
        )

    def _add_gated(self, instruction: Instruction, statement: Statement, step: Step | None) -> None:
        after = BasicBlock()
        if guard := statement.guard:
            self._branch(instruction, guard[1:] if guard.startswith("!") else f"!{guard}", after)
        self._fall_into(BasicBlock(gate=instruction.gate, gate_text=statement.text, final_reads=instruction.reads))
        self._fall_into(BasicBlock())
        if step:
            self._append(statement, instruction, step)
        if guard:
            self._fall_into(after)

    def _append(self, statement: Statement, instruction: Instruction, step: Step) -> None:
        reads, writes = tuple(instruction.reads), tuple(instruction.writes)
        self._current.operations.append(Operation(statement.text, step, reads, writes, instruction.uses_memory))

    def _branch(self, instruction: Instruction, guard: str | None, target: BasicBlock | None) -> None:
        block, self._current = self._current, BasicBlock()
        if guard is None:
            block.next = target
            return
        block.condition = instruction.source(guard.removeprefix("!"), PRED)
        block.final_reads = {block.condition}
        block.taken, block.next = (self._current, target) if guard.startswith("!") else (target, self._current)

    def _fall_into(self, block: BasicBlock) -> None:
        self._current.next = block
        self._current = block

    def _find_label(self, label: str, statement: Statement) -> BasicBlock:
        for scope in statement.scope.outwards():
            if label in scope.labels:
                return self._labelled[scope.labels[label]]
        raise EmulatorError(f"there is no label {label}")


@contextmanager
def _blaming(statement: Statement) -> Iterator[None]:
    try:
        yield
    except EmulatorError as error:
        raise EmulatorError(f"`{statement.text}`: {error}") from None


def _outside_wgmma(step: Step, instruction: Instruction, slots: set[int]) -> Step:
    if slots.isdisjoint(instruction.reads | instruction.writes):
        return step
    reads, writes = (np.array([*used & slots], np.intp)[:, None] for used in (instruction.reads, instruction.writes))

    def run(registers: Registers, threads: Threads) -> None:
        threads.batch.pending_products.check_ordinary(threads, reads, writes)
        step(registers, threads)

    return run


def _guarded(step: Step, instruction: Instruction, guard: str) -> Step:
    reads, writes = tuple(instruction.reads), instruction.writes
    condition = instruction.predicate(guard)
    # Threads that skip the instruction keep their old values.
    instruction.reads |= writes

    def run(registers: Registers, threads: Threads) -> None:
        active = condition(registers)
        count = np.count_nonzero(active)
        if count == active.size:
            step(registers, threads)
        elif count:
            positions = np.flatnonzero(active)
            narrowing = Narrowing(registers, positions, active.size)
            narrowing.admit(reads, writes)
            step(registers, threads.select(positions))
            narrowing.restore(writes)

    return run
