"""What a decoder works with: one statement's modifiers and operands, and the table of decoders."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from .addresses import WINDOWS
from .datatypes import PRED, TYPES, U32, U64, Type, Value, parse_integer, parse_literal
from .errors import EmulatorError
from .parser import Statement
from .symbols import Symbols
from .threads import Registers, Step, Threads

Function: TypeAlias = Callable[..., Value]
Reader: TypeAlias = Callable[[Registers], Value]
# Returns None for an instruction that changes no state.
Decoder: TypeAlias = Callable[["Instruction"], Step | None]

_LITERAL_STARTS = frozenset("-0123456789")
_ADDRESS = re.compile(r"\[([^+-]+)(?:\+?(.+))?\]")
_DECODERS: dict[tuple[str, bool], Decoder] = {}


@dataclass(frozen=True)
class WarpGate:
    """Holds a thread until the live lanes that its mask names have arrived."""

    mask: int  # a slot
    meets_anywhere: bool = False  # whether lanes that wait at other such instructions count


@dataclass(frozen=True)
class BlockGate:
    """Holds a thread until its block's live threads, or `count` of them, wait for the same barrier."""

    barrier: int  # a slot
    count: int | None  # a slot


@dataclass(frozen=True)
class PhaseGate:
    """Holds a thread while its mbarrier is in a phase of that parity."""

    address: Reader
    parity: int  # a slot


Gate: TypeAlias = WarpGate | BlockGate | PhaseGate


def decodes(*opcodes: str, floats: bool | None = None) -> Callable[[Decoder], Decoder]:
    """Registers a decoder. `floats` limits it to the forms of the opcodes with, or without, a float type."""

    def register(decoder: Decoder) -> Decoder:
        for opcode in opcodes:
            for is_float in (False, True) if floats is None else (floats,):
                _DECODERS[opcode, is_float] = decoder
        return decoder

    return register


class Instruction:
    """A statement being decoded. Its decoder takes the modifiers that it understands, and any left over is an error.

    It resolves operands to slots through `source` and `destination`, which record what is read and written.
    """

    def __init__(self, statement: Statement, symbols: Symbols) -> None:
        self.opcode, *self._modifiers = statement.opcode.split(".")
        self.reads: set[int] = set()
        self.writes: set[int] = set()
        self.uses_memory = False  # of a space that can change
        self.gate: Gate | None = None  # what threads wait for before they execute the instruction
        self.wgmma_slots: set[int] = set()  # which stay in use after the instruction
        self._operands = statement.operands
        self._scope = statement.scope
        self._symbols = symbols

    def decode(self) -> Step | None:
        last = TYPES.get(self._modifiers[-1]) if self._modifiers else None
        decoder = _DECODERS.get((self.opcode, last is not None and last.is_float))
        if decoder is None:
            raise EmulatorError("unknown instruction")
        step = decoder(self)
        self.reject_other_modifiers()
        return step

    # Modifiers

    def take(self, *choices: str) -> str | None:
        """Removes and returns the first modifier that is among the choices."""
        for modifier in self._modifiers:
            if modifier in choices:
                self._modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *choices: str) -> str:
        if modifier := self.take(*choices):
            return modifier
        raise EmulatorError(f"expected one of .{', .'.join(choices)}")

    def type(self, *choices: str) -> Type:
        return TYPES[self.require(*choices)]

    def reject_other_modifiers(self) -> None:
        if self._modifiers:
            raise EmulatorError(f"unknown modifier .{self._modifiers[0]}")

    # Operands

    def operands(self, count: int, optional: int = 0) -> list[str]:
        if not count <= len(self._operands) <= count + optional:
            raise EmulatorError(f"expected {count} operands, found {len(self._operands)}")
        return self._operands

    def elements(self, operand: str, count: int) -> list[str]:
        """The members of a vector operand, `{a, b}`. One alone needs no braces."""
        elements = operand.strip("{}").split(",")
        if len(elements) != count:
            raise EmulatorError(f"expected {count} elements, found {operand}")
        return elements

    def source(self, operand: str, kind: Type, *, wider: bool = False) -> int:
        """The slot of a register, a literal or a variable's address. `wider` allows a larger register."""
        if operand[0] in _LITERAL_STARTS:
            return self._symbols.constant(parse_literal(operand, kind), kind)
        slot = self._register(operand)
        if slot is None:
            name, _, offset = operand.partition("+")
            address = self._symbols.variable(name, self._scope)[1] + parse_integer(offset or "0")
            if address.bit_length() > kind.bits:
                raise EmulatorError(f"the address of {name} does not fit .{kind.name}")
            return self._symbols.constant(address % 2**kind.bits, kind)
        self._check_width(operand, slot, kind, wider)
        self.reads.add(slot)
        return slot

    def destination(self, operand: str, kind: Type, *, wider: bool = False) -> int:
        slot = self._symbols.new_register(kind) if operand == "_" else self._symbols.register(operand, self._scope)
        if slot is None:
            raise EmulatorError(f"{operand} is not a declared register")
        self._check_width(operand, slot, kind, wider)
        self.writes.add(slot)
        return slot

    def storage(self, slot: int) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._symbols.initial_values[slot].dtype
        return dtype

    def is_predicate(self, operand: str) -> bool:
        slot = self._register(operand)
        return slot is not None and self.storage(slot) == PRED.storage

    def predicate(self, operand: str) -> Reader:
        """Reads `p` or `!p`."""
        slot = self.source(operand.removeprefix("!"), PRED)
        if operand.startswith("!"):
            return lambda registers: ~registers[slot]
        return lambda registers: registers[slot]

    def address(self, operand: str, space: str) -> Reader:
        """Reads `[base + offset]` as a uint64."""
        match = _ADDRESS.fullmatch(operand)
        if not match:
            raise EmulatorError(f"expected an address, found {operand}")
        self.uses_memory |= space not in ("param", "const")
        base, offset = match[1], parse_integer(match[2] or "0")
        slot = self._register(base)
        if slot is None:
            fixed = np.array((self._fixed_address(base, space) + offset) % 2**64, np.uint64)
            return lambda registers: fixed
        self._check_width(base, slot, U64 if space in ("global", "generic") else U32, wider=True)
        self.reads.add(slot)
        storage = self.storage(slot)
        addend = np.array(offset % 2 ** (8 * storage.itemsize), storage)
        if storage != np.uint64:
            return lambda registers: (registers[slot] + addend).astype(np.uint64)
        return (lambda registers: registers[slot] + addend) if offset else (lambda registers: registers[slot])

    def compute(self, function: Function, result: Type, *sources: Type) -> Step:
        """The step for `op d, a, b, ...` where d = function(a, b, ...), on values of each type's `dtype`."""
        destination, *operands = self.operands(1 + len(sources))
        slots = [self.source(operand, kind) for operand, kind in zip(operands, sources, strict=True)]
        if result.signed or any(kind.signed for kind in sources):
            function = _on_signed(function, result, sources)
        return assign(self.destination(destination, result), function, *slots)

    def _register(self, name: str) -> int | None:
        slot = self._symbols.register(name, self._scope)
        return self._symbols.special_register(name) if slot is None else slot

    def _fixed_address(self, base: str, space: str) -> int:
        if base[0] in _LITERAL_STARTS:
            return parse_integer(base)
        home, address = self._symbols.variable(base, self._scope)
        if space not in (home, "generic"):
            raise EmulatorError(f"{base} is in .{home}, not in .{space}")
        return address + (WINDOWS[home] if space == "generic" else 0)

    def _check_width(self, operand: str, slot: int, kind: Type, wider: bool) -> None:
        storage = self.storage(slot)
        if storage != kind.storage and not (wider and storage.itemsize > kind.size):
            raise EmulatorError(f"{operand} has the wrong size for .{kind.name}")


def _on_signed(function: Function, result: Type, sources: tuple[Type, ...]) -> Function:
    dtypes = [kind.dtype for kind in sources]

    def on_patterns(*patterns: Value) -> Value:
        values = [pattern.view(dtype) for pattern, dtype in zip(patterns, dtypes, strict=True)]
        return function(*values).view(result.storage)

    return on_patterns


def assign(destination: int, function: Function, *sources: int) -> Step:
    """The step that applies a function to slots. The common arities are spelled out, since this is the inner loop."""

    def unary(registers: Registers, threads: Threads) -> None:
        registers[destination] = function(registers[sources[0]])

    def binary(registers: Registers, threads: Threads) -> None:
        registers[destination] = function(registers[sources[0]], registers[sources[1]])

    def general(registers: Registers, threads: Threads) -> None:
        registers[destination] = function(*[registers[slot] for slot in sources])

    return {1: unary, 2: binary}.get(len(sources), general)
