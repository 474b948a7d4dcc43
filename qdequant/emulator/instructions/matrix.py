"""Tensor-core instructions.

One register across a warp is a tile of 8 rows and 4 words: lane `4 * g + t` holds word `t` of row `g`.
A is two rows of such tiles, listed column by column. B is transposed, and is one row of them.
"""

import numpy as np

from ..datatypes import TYPES, U32, Type, Value
from ..errors import EmulatorError
from ..floats import ENCODINGS, F16, F32
from ..instruction import Instruction, WarpGate, decodes
from ..thread_set import WARP_SIZE
from ..threads import Registers, Step, Threads
from .transfer import take_space

_DEPTHS = {"m16n8k4": 4, "m16n8k8": 8, "m16n8k16": 16, "m16n8k32": 32}
_ACCUMULATORS = {"f16": ("f16", "f32"), "bf16": ("f32",), "tf32": ("f32",), "s8": ("s32",), "u8": ("s32",)}
_TILE_ROW_BYTES = 16


def wait_for_warp(instruction: Instruction) -> None:
    instruction.require("sync")
    instruction.require("aligned")
    instruction.gate = WarpGate(instruction.source("-1", U32))


def check_whole_warps(threads: Threads) -> None:
    if not threads.in_whole_warps:
        incomplete = np.bincount(threads.warp)[threads.warp] != WARP_SIZE
        raise threads.fault(incomplete, "the instruction needs all 32 lanes of the warp")


def _tile(value: Value) -> Value:
    return value.reshape(-1, 8, 4) if value.ndim else value


def gather_tiles(registers: Registers, slots: list[int], tile_rows: int, warps: int) -> Value:
    """The matrix that those registers hold in each warp, as (warps, 8 * tile_rows, words)."""
    words = np.empty((warps, tile_rows, 8, len(slots) // tile_rows, 4), np.uint32)
    for index, slot in enumerate(slots):
        words[:, index % tile_rows, :, index // tile_rows] = _tile(registers[slot])
    return words.reshape(warps, 8 * tile_rows, -1)


def _numbers(words: Value, kind: Type) -> Value:
    """The words' elements in float64, which holds every product exactly, and every sum of integer ones."""
    elements = words.view(kind.dtype)
    return (ENCODINGS[kind.name].decode(elements) if kind.is_float else elements).astype(np.float64)


def _accumulate(product: Value, addends: list[Value], kind: Type, saturating: bool) -> list[Value]:
    """Adds (warps, 16, 8) products to the registers of C. A lane holds columns 2t and 2t + 1 of rows g and g + 8."""
    warps = len(product)
    if kind.name == "f16":
        halves = [F16.decode(np.ascontiguousarray(addend).view(np.uint16)) for addend in addends]
        rows = product.reshape(warps, 2, -1)
        return [F16.encode(rows[:, index].ravel() + half).view(np.uint32) for index, half in enumerate(halves)]
    by_register = product.reshape(warps, 2, WARP_SIZE, 2).transpose(1, 3, 0, 2).reshape(4, -1)
    if kind.is_float:
        return list(F32.encode(by_register + F32.decode(np.array(addends))))
    totals = by_register.astype(np.int64) + np.array(addends).view(np.int32)
    return list((np.clip(totals, -(2**31), 2**31 - 1) if saturating else totals).astype(np.uint32))


@decodes("mma")
def multiply_matrices(instruction: Instruction) -> Step:
    """Sums in float64 and rounds once. Hardware keeps fewer bits and truncates, so its last bits differ."""
    wait_for_warp(instruction)
    depth = _DEPTHS[instruction.require(*_DEPTHS)]
    if (instruction.require("row", "col"), instruction.require("row", "col")) != ("row", "col"):
        raise EmulatorError("expected .row.col")
    result, a_type, b_type, c_type = (instruction.type(*TYPES) for _ in range(4))
    saturating = not result.is_float and instruction.take("satfinite") is not None
    tiles_deep = depth * a_type.size / _TILE_ROW_BYTES
    factors_match = a_type is b_type or {a_type.name, b_type.name} == {"s8", "u8"}
    accumulators_match = result is c_type and result.name in _ACCUMULATORS.get(a_type.name, ())
    if tiles_deep not in (1, 2) or not factors_match or not accumulators_match:
        raise EmulatorError("unknown combination of shape and types")

    d, a, b, c = instruction.operands(4)
    a_slots, b_slots, c_slots = (
        [instruction.source(element, U32) for element in instruction.elements(vector, int(count))]
        for vector, count in ((a, 2 * tiles_deep), (b, tiles_deep), (c, result.size))
    )
    d_slots = [instruction.destination(element, U32) for element in instruction.elements(d, len(c_slots))]

    def run(registers: Registers, threads: Threads) -> None:
        check_whole_warps(threads)
        warps = len(threads) // WARP_SIZE
        left = _numbers(gather_tiles(registers, a_slots, 2, warps), a_type)
        right = _numbers(gather_tiles(registers, b_slots, 1, warps), b_type)
        addends = [threads.spread(registers[slot]) for slot in c_slots]
        for slot, total in zip(d_slots, _accumulate(left @ right.mT, addends, result, saturating), strict=True):
            registers[slot] = total

    return run


def _transposed(tiles: Value) -> Value:
    """Transposes the 8 x 8 matrices of 16-bit elements that a register holds."""
    return np.ascontiguousarray(tiles).view(np.uint16).reshape(-1, 8, 8).mT.ravel().view(np.uint32)


@decodes("ldmatrix")
def load_matrices(instruction: Instruction) -> Step:
    wait_for_warp(instruction)
    instruction.require("m8n8")
    instruction.require("b16")
    count = int(instruction.require("x1", "x2", "x4")[1])
    transpose = instruction.take("trans")
    space = take_space(instruction, "shared")
    vector, location = instruction.operands(2)
    read_address = instruction.address(location, space)
    slots = [instruction.destination(element, U32) for element in instruction.elements(vector, count)]

    def run(registers: Registers, threads: Threads) -> None:
        check_whole_warps(threads)
        # Each of the first 8 * count lanes names one row.
        namers = np.flatnonzero(threads.lane < 8 * count)
        address = threads.spread(read_address(registers))[namers]
        rows = threads.batch.spaces[space].load(address, _TILE_ROW_BYTES, threads.select(namers))
        tiles = rows.view(np.uint32).reshape(-1, count, WARP_SIZE)
        for index, slot in enumerate(slots):
            registers[slot] = _transposed(tiles[:, index]) if transpose else tiles[:, index].ravel()

    return run


@decodes("movmatrix")
def transpose_matrix(instruction: Instruction) -> Step:
    wait_for_warp(instruction)
    for modifier in ("m8n8", "trans", "b16"):
        instruction.require(modifier)
    result, operand = instruction.operands(2)
    source, destination = instruction.source(operand, U32), instruction.destination(result, U32)

    def run(registers: Registers, threads: Threads) -> None:
        check_whole_warps(threads)
        registers[destination] = _transposed(threads.spread(registers[source]))

    return run
