"""Moves, loads, stores and address conversions."""

import numpy as np

from ..access import Access
from ..addresses import WINDOWS
from ..datatypes import BITS, BYTES, INTEGERS, TYPES, U64, Type, Value
from ..errors import EmulatorError
from ..instruction import Instruction, Reader, assign, decodes
from ..memory import ITEMS
from ..ordering import FlagUse
from ..threads import Registers, Step, Threads

_MOVABLE = (*BITS, *INTEGERS, "f32", "f64")
_ORDERINGS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel")
SCOPES = ("cta", "gpu", "sys")
PREFETCH_HINTS = ("L2::64B", "L2::128B", "L2::256B")


def take_space(instruction: Instruction, *choices: str) -> str:
    if "shared" in choices and instruction.take("shared::cta"):
        return "shared"
    return instruction.take(*choices) or "generic"


def take_ordering(instruction: Instruction, default: str = "weak") -> str:
    """Takes the scope and the ordering. All threads see an access at once, so only the race checks need the latter."""
    instruction.take(*SCOPES)
    return instruction.take(*_ORDERINGS) or default


def as_flag_access(step: Step, address: Reader, space: str, ordering: str, *, reads: bool, writes: bool) -> Step:
    """Makes a strong access also pass on what its warp has synchronized with."""
    if ordering == "weak":
        return step
    use = FlagUse(
        reads, writes, acquires=ordering in ("acquire", "acq_rel"), releases=ordering in ("release", "acq_rel")
    )
    window = np.array(WINDOWS.get(space, 0), np.uint64)

    def run(registers: Registers, threads: Threads) -> None:
        location = address(registers) + window  # before the step overwrites its register
        step(registers, threads)
        threads.batch.order.use_flags(threads, location, use)

    return run


def _parts(kind: Type, vector: str) -> tuple[Type, list[str]]:
    elements = vector.strip("{}").split(",")
    if len(elements) not in (1, 2, 4) or kind.bits < 8 * len(elements):
        raise EmulatorError(f"cannot divide .{kind.name} into {vector}")
    return TYPES[f"b{kind.bits // len(elements)}"], elements


def _pack(instruction: Instruction, kind: Type, destination: str, vector: str) -> Step:
    part, elements = _parts(kind, vector)

    def pack(word: Value, *higher: Value) -> Value:
        word = word.astype(kind.storage)
        for index, value in enumerate(higher, 1):
            word = word | value.astype(kind.storage) << index * part.bits
        return word

    sources = [instruction.source(element, part) for element in elements]
    return assign(instruction.destination(destination, kind), pack, *sources)


def _unpack(instruction: Instruction, kind: Type, vector: str, operand: str) -> Step:
    part, elements = _parts(kind, vector)
    source = instruction.source(operand, kind)
    slots = [instruction.destination(element, part) for element in elements]

    def unpack(registers: Registers, threads: Threads) -> None:
        word = registers[source]
        for index, slot in enumerate(slots):
            registers[slot] = (word >> index * part.bits if index else word).astype(part.storage)

    return unpack


@decodes("mov")
def move(instruction: Instruction) -> Step:
    kind = instruction.type("pred", *_MOVABLE)
    destination, operand = instruction.operands(2)
    if operand.startswith("{"):
        return _pack(instruction, kind, destination, operand)
    if destination.startswith("{"):
        return _unpack(instruction, kind, destination, operand)
    source, slot = instruction.source(operand, kind), instruction.destination(destination, kind)

    def run(registers: Registers, threads: Threads) -> None:
        registers[slot] = registers[source]

    return run


def _access_shape(instruction: Instruction) -> tuple[Type, int, list[str]]:
    """The type and the number of the elements that a load or store moves, and its first two operands."""
    operands = instruction.operands(2)
    count = {"v2": 2, "v4": 4, None: 1}[instruction.take("v2", "v4")]
    kind = instruction.type(*BYTES, *_MOVABLE)
    if count * kind.size not in ITEMS:
        raise EmulatorError(f"an access moves at most {max(ITEMS)} bytes")
    return kind, count, operands


@decodes("ld")
def load(instruction: Instruction) -> Step:
    space = take_space(instruction, *WINDOWS)
    instruction.take("ca", "cg", "cs", "lu", "cv")
    instruction.take("nc")
    instruction.take(*PREFETCH_HINTS)
    ordering = take_ordering(instruction)
    access = Access.READ if ordering == "weak" else Access.STRONG_READ
    kind, count, (vector, location) = _access_shape(instruction)
    address = instruction.address(location, space)
    slots = [instruction.destination(element, kind, wider=True) for element in instruction.elements(vector, count)]
    storages = [instruction.storage(slot) for slot in slots]
    size = count * kind.size

    def run(registers: Registers, threads: Threads) -> None:
        items = threads.batch.spaces[space].load(address(registers), size, threads, access)
        elements = np.asarray(items)[..., None].view(kind.dtype)
        for index, slot in enumerate(slots):
            registers[slot] = elements[..., index].astype(storages[index])

    return as_flag_access(run, address, space, ordering, reads=True, writes=False)


@decodes("st")
def store(instruction: Instruction) -> Step:
    space = take_space(instruction, "global", "shared", "local")
    instruction.take("wb", "cg", "cs", "wt")
    ordering = take_ordering(instruction)
    access = Access.WRITE if ordering == "weak" else Access.STRONG_WRITE
    kind, count, (location, vector) = _access_shape(instruction)
    address = instruction.address(location, space)
    slots = [instruction.source(element, kind, wider=True) for element in instruction.elements(vector, count)]
    item = ITEMS[count * kind.size]

    def run(registers: Registers, threads: Threads) -> None:
        elements = np.empty((len(threads), count), kind.storage)
        for index, slot in enumerate(slots):
            elements[:, index] = registers[slot]
        threads.batch.spaces[space].store(address(registers), elements.view(item)[:, 0], threads, access)

    return as_flag_access(run, address, space, ordering, reads=False, writes=True)


@decodes("cvta")
def convert_address(instruction: Instruction) -> Step:
    from_generic = instruction.take("to")
    window = np.array(WINDOWS[instruction.require(*WINDOWS)], np.uint64)
    instruction.require("u64")
    if not window:
        return instruction.compute(lambda address: address, U64, U64)
    return instruction.compute(lambda address: address - window if from_generic else address + window, U64, U64)
