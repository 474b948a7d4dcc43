"""`wgmma` of float16, with A in registers and B in shared memory, K-major with the 128-byte swizzle.

Each warp makes its own 16 rows, and does not wait for the rest of its warpgroup. Its registers lie as for
`mma.m16n8k16`, with four accumulators for every 8 columns.
"""

import numpy as np

from ..datatypes import PRED, U32, U64, Value, parse_integer
from ..errors import EmulatorError
from ..instruction import Instruction, decodes
from ..races import LINE_BYTES
from ..threads import WARP_SIZE, Indices, Registers, Step, Threads
from .matrix import check_whole_warps, gather_tiles, wait_for_warp

_WIDTHS = {f"m64n{width}k16": width for width in range(8, 257, 8)}
_WARPS_PER_GROUP = 4
_ROW_BYTES = 128
_STEP_BYTES = 32  # of a row, for one instruction
_PATTERN_BYTES = 8 * _ROW_BYTES

# A descriptor's fields, which count lines. A swizzled K-major operand has no use for the leading offset.
_START = 0x3FFF
_LEADING_OFFSET = 0x3FFF << 16
_KNOWN_MODE = 1 << 62 | _PATTERN_BYTES // LINE_BYTES << 32


@decodes("wgmma")
def warpgroup_operation(instruction: Instruction) -> Step:
    wait_for_warp(instruction)
    action = instruction.require("mma_async", "fence", "commit_group", "wait_group")
    if action == "mma_async":
        return _multiply(instruction)
    operands = instruction.operands(1 if action == "wait_group" else 0)
    groups_left = parse_integer(operands[0]) if operands else 0

    def run(registers: Registers, threads: Threads) -> None:
        check_whole_warps(threads)
        if action == "fence":
            threads.batch.pending_products.fence(threads)
        elif action == "commit_group":
            threads.batch.pending_products.commit(threads)
        else:
            threads.batch.pending_products.wait(threads, groups_left)

    return run


def _multiply(instruction: Instruction) -> Step:
    shape = instruction.take(*_WIDTHS)
    if not shape or not all(instruction.take(kind) for kind in ("f32", "f16", "f16")):
        raise EmulatorError("expected .m64nNk16.f32.f16.f16, with N a multiple of 8 up to 256")
    width = _WIDTHS[shape]
    d, a, b, scale, *options = instruction.operands(7, optional=1)
    if not a.startswith("{") or options != ["1", "1", "0"]:
        raise EmulatorError("expected A in registers, and neither factor negated or transposed")
    a_slots = [instruction.source(element, U32) for element in instruction.elements(a, 4)]
    d_slots = [instruction.destination(element, U32) for element in instruction.elements(d, width // 2)]
    instruction.reads.update(d_slots)
    instruction.wgmma_slots = {*a_slots, *d_slots}
    descriptor, accumulates = instruction.source(b, U64), instruction.source(scale, PRED)
    factors, accumulators = np.array(a_slots)[:, None], np.array(d_slots)[:, None]
    offsets = (np.arange(width)[:, None] * _ROW_BYTES + np.arange(0, _STEP_BYTES, LINE_BYTES)).ravel().astype(np.uint64)

    def run(registers: Registers, threads: Threads) -> None:
        check_whole_warps(threads)
        batch, leaders = threads.batch, threads.leaders
        if (stray := leaders.warp_in_block >= batch.warps_per_block // _WARPS_PER_GROUP * _WARPS_PER_GROUP).any():
            raise leaders.fault(stray, f"the block ends before this warpgroup's {_WARPS_PER_GROUP} warps do")
        groups = batch.pending_products.issue(threads, factors, accumulators)
        right, lines = _read_tiles(_start_addresses(registers[descriptor], threads), offsets, leaders)
        batch.async_races.check_product(lines, leaders, groups)
        left = gather_tiles(registers, a_slots, 2, len(leaders)).view(np.float16).astype(np.float32)
        # The axes are the warp; the half of the rows, and g; the 8 columns, t, and the column of the pair.
        product = (left @ right.mT).reshape(-1, 2, 8, width // 8, 4, 2)
        totals = product.transpose(3, 1, 5, 0, 2, 4).reshape(len(d_slots), -1)
        addends = np.array([threads.spread(registers[slot]) for slot in d_slots]).view(np.float32)
        totals += addends if registers[accumulates].all() else np.where(registers[accumulates], addends, 0)
        for slot, total in zip(d_slots, totals.view(np.uint32), strict=True):
            registers[slot] = total

    return run


def _start_addresses(descriptor: Value, threads: Threads) -> Value:
    """One for each warp."""
    by_lane = threads.spread(descriptor).reshape(-1, WARP_SIZE)
    descriptor = by_lane[:, 0]
    if (wrong := by_lane != descriptor[:, None]).any():
        raise threads.fault(wrong.ravel(), "the lanes of a warp have different descriptors")
    start = (descriptor & _START) * LINE_BYTES
    if (wrong := descriptor & ~np.uint64(_START | _LEADING_OFFSET) != _KNOWN_MODE).any():
        raise threads.leaders.fault(
            wrong,
            f"expected the 128-byte swizzle, a stride offset of {_PATTERN_BYTES} and no base offset, "
            f"found the descriptor {int(descriptor[wrong][0]):#x}",
        )
    if (wrong := (start % _PATTERN_BYTES >= _ROW_BYTES) | (start % _STEP_BYTES != 0)).any():
        raise threads.leaders.fault(
            wrong,
            f"expected B to start 0, 32, 64 or 96 bytes past a multiple of {_PATTERN_BYTES}, "
            f"found {int(start[wrong][0]):#x}",
        )
    return start


def _read_tiles(start: Value, offsets: Value, leaders: Threads) -> tuple[Value, Indices]:
    """Each warp's B as (width, 16), and its lines. Warps share their tiles, so each is read only once."""
    _, first, tile = np.unique(leaders.block << 32 | start.view(np.intp), return_index=True, return_inverse=True)
    address = (start[first, None] + offsets).ravel()
    address ^= address // _ROW_BYTES % 8 * LINE_BYTES
    _, items, lines = leaders.batch.shared.locate_lines(address, leaders.select(np.repeat(first, len(offsets))))
    numbers = items.take(lines).view(np.float16).astype(np.float32)
    return numbers.reshape(len(first), -1, 16)[tile], lines.reshape(len(first), -1)[tile]
