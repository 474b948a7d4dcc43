"""Runs a kernel over one batch: divergence, reconvergence and waiting.

Threads that are about to run the same basic block form a group. The group of lowest rank that can move runs in
lockstep, on registers narrowed to its members, until it splits, has to wait, or catches up with another.

After a turn of so many trips round loops, a group whose path depends on memory may be spinning on a flag. It then
rests until the next round, so that all others get to run.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from .batch import SPECIAL_REGISTERS, Batch
from .datatypes import Value
from .errors import EmulatorError, Fault
from .flow import BasicBlock
from .instruction import BlockGate, Gate, PhaseGate, WarpGate
from .kernel import Kernel
from .steering import find_steering
from .thread_set import Indices
from .threads import Narrowing, Registers, Threads

_BARRIERS_PER_BLOCK = 16
_TRIPS_PER_TURN = 128

# Where threads go next, each by its position among the live threads. None ends them.
Moves: TypeAlias = list[tuple[BasicBlock | None, Indices]]


class SchedulerSnapshot(NamedTuple):
    places: dict[BasicBlock, bytes]  # the ids of the threads at each
    registers: Registers


class ThreadScheduler:
    def __init__(self, kernel: Kernel, batch: Batch) -> None:
        self.batch = batch
        self._initial_values = kernel.symbols.initial_values
        self._registers = self._initial_values.copy()
        for name, slot in kernel.symbols.special_slots.items():
            self._registers[slot] = np.asarray(SPECIAL_REGISTERS[name](batch), np.uint32)
        self._live = Threads.all_of(batch)
        self._groups = {kernel.start: np.arange(len(self._live))}
        self._resting: set[BasicBlock] = set()
        self._trips = 0  # in this turn
        self._last_loop = kernel.start, 0  # the header at which a turn ended last, and a thread there
        self.visited: set[BasicBlock] = set()  # in this round
        self.instruction_count = 0

    @property
    def has_ended(self) -> bool:
        return not self._groups

    @property
    def is_polling(self) -> bool:
        """Whether the last round left threads that may be waiting for a write to memory."""
        return bool(self._resting)

    def run_round(self) -> None:
        """Runs until all threads have ended or wait, or until a loop that waits for nothing has used up its turn."""
        self.visited.clear()
        self._resting.clear()
        self._trips = 0
        turn: set[BasicBlock] = set()
        while self._groups and self._run_next_group(turn):
            if self._trips >= _TRIPS_PER_TURN:
                if not find_steering(turn).uses_memory:
                    break
                self._resting.add(self._last_loop[0])
                self.visited |= turn
                self._trips, turn = 0, set()
        self.visited |= turn

    def snapshot(self) -> SchedulerSnapshot:
        places = {block: self._live.ids[members].tobytes() for block, members in self._groups.items()}
        return SchedulerSnapshot(places, self._registers.copy())

    def loop_error(self, message: str) -> EmulatorError:
        """An error that blames the loop whose turn ended last."""
        header, thread = self._last_loop
        return self._report(f"{header.label}:", Fault(message, thread))

    def _report(self, text: str, fault: Fault) -> EmulatorError:
        return EmulatorError(f"`{text}`, {self.batch.describe(int(fault.thread))}: {fault}")

    # Running

    def _run_next_group(self, turn: set[BasicBlock]) -> bool:
        """Moves one group, or returns False if only resting groups could move. `turn` collects the blocks visited."""
        waiting_order = sorted(self._groups.keys() - self._resting, key=lambda block: block.rank)
        # An mbarrier splits a group only as a last resort, since the others may yet end the wait for all of it.
        for may_split in (False, True):
            for block in waiting_order:
                turn.add(block)
                if moves := self._open(block, may_split) if block.gate else self._run_group(block, turn):
                    self._move(moves)
                    return True
        if self._resting:
            return False
        stuck = waiting_order[0]
        fault = Fault("deadlock: it waits for threads that cannot arrive", self._live.ids[self._groups[stuck][0]])
        raise self._report(stuck.gate_text, fault)

    def _run_group(self, block: BasicBlock, turn: set[BasicBlock]) -> Moves:
        members = self._groups.pop(block)
        registers = self._registers
        threads = self._live.select(members) if self._groups else self._live
        narrowing = Narrowing(registers, members, len(self._live)) if self._groups else None
        horizon = min((other.rank for other in self._groups if other.rank > block.rank), default=math.inf)
        complete: dict[type[Gate], bool] = {}

        while True:
            if narrowing:
                narrowing.admit(block.inputs, block.outputs)
            self._execute(block, threads)
            moves = self._branch(block, members)
            turn.add(block)
            if self._ends_turn(block, moves):
                break
            successor = moves[0][0]
            if len(moves) > 1 or successor is None or successor.rank > horizon or successor in self._groups:
                break
            if isinstance(successor.gate, PhaseGate):
                if narrowing:
                    narrowing.admit(successor.inputs, set())
                address, parity = successor.gate.address(registers), registers[successor.gate.parity]
                if not self.batch.mbarriers.have_ended(threads, address, parity).all():
                    break
            elif successor.gate and not self._passes_alone(successor.gate, members, complete):
                break
            if isinstance(successor.gate, BlockGate):
                self.batch.pass_barrier(threads)
            block = successor

        if narrowing:
            narrowing.restore(block.live_out)
        return moves

    def _ends_turn(self, block: BasicBlock, moves: Moves) -> bool:
        """Whether the turn's trips are used up. A trip is a move to the same or a lower rank, which every loop has."""
        for successor, members in moves:
            if successor and successor.rank <= block.rank:
                self._trips += 1
                if self._trips >= _TRIPS_PER_TURN:
                    self._last_loop = successor, int(self._live.ids[members[0]])
                    return True
        return False

    def _execute(self, block: BasicBlock, threads: Threads) -> None:
        batch, registers, initial_values = self.batch, self._registers, self._initial_values
        self.instruction_count += len(block.operations) + 1
        try:
            for operation in block.operations:
                batch.instruction = operation.text
                operation.step(registers, threads)
                for slot in operation.last_uses:
                    registers[slot] = initial_values[slot]
        except Fault as fault:
            raise self._report(operation.text, fault) from None

    def _branch(self, block: BasicBlock, members: Indices) -> Moves:
        if block.condition is None:
            return [(block.next, members)]
        condition = self._registers[block.condition]
        if block.condition not in block.live_out:
            self._registers[block.condition] = self._initial_values[block.condition]
        count = np.count_nonzero(condition)
        if 0 < count < condition.size:
            return [(block.taken, members[condition]), (block.next, members[~condition])]
        return [(block.taken if count else block.next, members)]

    def _move(self, moves: Moves) -> None:
        for block, members in moves:
            if block in self._groups:
                self._groups[block] = np.sort(np.concatenate([self._groups[block], members]), kind="stable")
            elif block:
                self._groups[block] = members
        if self._groups and any(block is None for block, _ in moves):
            self._drop_ended_threads()

    def _drop_ended_threads(self) -> None:
        survivors = np.sort(np.concatenate(list(self._groups.values())), kind="stable")
        registers = self._initial_values.copy()
        for slot in set().union(*(block.live_in for block in self._groups)):
            value = self._registers[slot]
            registers[slot] = value[survivors] if value.ndim else value
        self._registers = registers
        self._live = self._live.select(survivors)
        self._groups = {block: np.searchsorted(survivors, members) for block, members in self._groups.items()}

    # Waiting

    def _passes_alone(self, gate: Gate, members: Indices, complete: dict[type[Gate], bool]) -> bool:
        """Whether the running group holds all live threads of its warps, or of its blocks. `complete` remembers."""
        if isinstance(gate, BlockGate) and gate.count is not None:
            return False
        if not self._groups:
            return True
        if type(gate) not in complete:
            unit = self._live.warp if isinstance(gate, WarpGate) else self._live.block
            touched = np.zeros(self.batch.warp_count, bool)
            touched[unit[members]] = True
            complete[type(gate)] = np.count_nonzero(touched[unit]) == len(members)
        return complete[type(gate)]

    def _open(self, block: BasicBlock, may_split: bool) -> Moves:
        """Lets through all threads whose wait is over, here and at the gates that meet this one."""
        if isinstance(block.gate, PhaseGate):
            ready = self._ready_for_phase(block, block.gate, may_split)
        elif isinstance(block.gate, WarpGate):
            ready = self._ready_in_warps(block, block.gate)
        else:
            ready = self._pass_barriers()
        moves: Moves = []
        for gate_block, passing in ready.items():
            members = self._groups.pop(gate_block)
            if passing.any():
                moves.append((gate_block.next, members[passing]))
            if not passing.all():
                self._groups[gate_block] = members[~passing]
        return moves

    def _ready_for_phase(self, block: BasicBlock, gate: PhaseGate, may_split: bool) -> dict[BasicBlock, Value]:
        members = self._groups[block]
        address = self._live.spread(gate.address(self._registers))[members]
        ready = self.batch.mbarriers.have_ended(self._live.select(members), address, self._operand(block, gate.parity))
        return {block: ready} if may_split or ready.all() else {}

    def _ready_in_warps(self, block: BasicBlock, gate: WarpGate) -> dict[BasicBlock, Value]:
        masks = {
            other: self._operand(other, other.gate.mask)
            for other in self._groups
            if isinstance(other.gate, WarpGate)
            and (other is block or (gate.meets_anywhere and other.gate.meets_anywhere))
        }
        elsewhere = np.ones(len(self._live), bool)
        for other in masks:
            elsewhere[self._groups[other]] = False
        missing = self._live.lanes_by_warp(elsewhere)[self._live.warp]
        return {other: missing[self._groups[other]] & mask == 0 for other, mask in masks.items()}

    def _pass_barriers(self) -> dict[BasicBlock, Value]:
        live_counts = np.bincount(self._live.block)
        barriers, quorums = {}, {}
        for block, members in self._groups.items():
            if isinstance(gate := block.gate, BlockGate):
                owner = self._live.block[members]
                barriers[block] = owner * _BARRIERS_PER_BLOCK + self._operand(block, gate.barrier) % _BARRIERS_PER_BLOCK
                quorums[block] = live_counts[owner] if gate.count is None else self._operand(block, gate.count)
        arrivals = np.bincount(np.concatenate(list(barriers.values())))
        ready = {block: arrivals[barrier] >= quorums[block] for block, barrier in barriers.items()}

        passed = np.full(len(self._live), -1)
        for block, passing in ready.items():
            passed[self._groups[block][passing]] = barriers[block][passing] % _BARRIERS_PER_BLOCK
        for name in np.unique(passed[passed >= 0]):
            self.batch.pass_barrier(self._live.select(np.flatnonzero(passed == name)))
        return ready

    def _operand(self, block: BasicBlock, slot: int) -> Value:
        value = self._registers[slot]
        return value[self._groups[block]] if value.ndim else value
