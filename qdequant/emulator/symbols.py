"""Gives a kernel's registers and constants their slots in the register file."""

import numpy as np

from .batch import SPECIAL_REGISTERS
from .datatypes import U32, Type
from .errors import EmulatorError
from .parser import Declaration, Scope
from .threads import Registers


class Symbols:
    def __init__(self, addresses: dict[Declaration, int]) -> None:
        self.initial_values: Registers = []  # poison for a register, and its value for a constant
        self.special_slots: dict[str, int] = {}
        self._addresses = addresses
        self._register_slots: dict[tuple[Scope, str], int] = {}
        self._constant_slots: dict[tuple[int, int], int] = {}

    def new_register(self, kind: Type) -> int:
        self.initial_values.append(kind.poison)
        return len(self.initial_values) - 1

    def register(self, name: str, scope: Scope) -> int | None:
        for owner in scope.outwards():
            if name in owner.registers:
                if (owner, name) not in self._register_slots:
                    self._register_slots[owner, name] = self.new_register(owner.registers[name])
                return self._register_slots[owner, name]
        return None

    def special_register(self, name: str) -> int | None:
        if name in SPECIAL_REGISTERS and name not in self.special_slots:
            self.special_slots[name] = self.new_register(U32)
        return self.special_slots.get(name)

    def constant(self, pattern: int, kind: Type) -> int:
        if (pattern, kind.bits) not in self._constant_slots:
            self._constant_slots[pattern, kind.bits] = len(self.initial_values)
            self.initial_values.append(np.array(pattern, kind.storage))
        return self._constant_slots[pattern, kind.bits]

    def variable(self, name: str, scope: Scope) -> tuple[str, int]:
        """The variable's space, and its address there."""
        for owner in scope.outwards():
            if (variable := owner.variables.get(name)) in self._addresses:
                return variable.space, self._addresses[variable]
        raise EmulatorError(f"{name} is not declared")
