"""What decides the path of threads through some basic blocks."""

from collections.abc import Collection
from typing import NamedTuple

from .flow import BasicBlock


class Steering(NamedTuple):
    registers: set[int]
    uses_memory: bool


def find_steering(blocks: Collection[BasicBlock]) -> Steering:
    """All that reaches a branch or a gate, in any order of the blocks. Any store may reach any load."""
    operations = [operation for block in blocks for operation in reversed(block.operations)]
    registers = {slot for block in blocks for slot in block.final_reads}
    uses_memory = False
    while True:
        before = len(registers), uses_memory
        for operation in operations:
            if not registers.isdisjoint(operation.writes) or (uses_memory and operation.uses_memory):
                registers.update(operation.reads)
                uses_memory |= operation.uses_memory
        if (len(registers), uses_memory) == before:
            return Steering(registers, uses_memory)
