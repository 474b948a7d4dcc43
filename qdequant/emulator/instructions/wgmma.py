"""`wgmma` of float16 or int8, with B in shared memory and A there or in registers.

Each warp makes its own 16 rows, and does not wait for the rest of its warpgroup. Its registers lie as for
`mma.m16n8k16`, with four accumulators for every 8 columns.
"""

import numpy as np

from ..datatypes import PRED, U32, U64, parse_integer
from ..descriptors import read_operand
from ..errors import EmulatorError
from ..instruction import Instruction, decodes
from ..threads import Registers, Step, Threads
from .matrix import check_whole_warps, gather_tiles, wait_for_warp

_FLOAT_WIDTHS = {f"m64n{width}k16": width for width in range(8, 257, 8)}
_INTEGER_WIDTHS = {f"m64n{width}k32": width for width in (8, 24, *range(16, 257, 16))}
_WARPS_PER_GROUP = 4
_WARP_ROWS = 16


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


def _take_shape(instruction: Instruction) -> tuple[int, bool]:
    """N, and whether the types are integers."""
    for widths, kinds in (_FLOAT_WIDTHS, ("f32", "f16", "f16")), (_INTEGER_WIDTHS, ("s32", "s8", "s8")):
        if (shape := instruction.take(*widths)) and all(map(instruction.take, kinds)):
            return widths[shape], widths is _INTEGER_WIDTHS
    raise EmulatorError(
        "expected .m64nNk16.f32.f16.f16, with N a multiple of 8 up to 256, or .m64nNk32.s32.s8.s8, with one of 16"
    )


def _multiply(instruction: Instruction) -> Step:
    width, is_integer = _take_shape(instruction)
    factor_type, sum_type = (np.int8, np.int32) if is_integer else (np.float16, np.float32)
    d, a, b, scale, *options = instruction.operands(4) if is_integer else instruction.operands(7, optional=1)
    a_is_shared, is_transposed = not a.startswith("{"), options[-1:] == ["1"]
    plain_options = ["1", "1", "0"] if a_is_shared else ["1", "1"]
    if options and (options[:-1] != plain_options or options[-1] not in ("0", "1")):
        raise EmulatorError("expected neither factor negated, and A not transposed")
    a_slots = [] if a_is_shared else [instruction.source(element, U32) for element in instruction.elements(a, 4)]
    d_slots = [instruction.destination(element, U32) for element in instruction.elements(d, width // 2)]
    instruction.reads.update(d_slots)
    instruction.wgmma_slots = {*a_slots, *d_slots}
    a_descriptor = instruction.source(a, U64) if a_is_shared else None
    b_descriptor, accumulates = instruction.source(b, U64), instruction.source(scale, PRED)
    factors, accumulators = np.array(a_slots, np.intp)[:, None], np.array(d_slots)[:, None]

    def run(registers: Registers, threads: Threads) -> None:
        check_whole_warps(threads)
        batch, leaders = threads.batch, threads.leaders
        if (stray := leaders.warp_in_block >= batch.warps_per_block // _WARPS_PER_GROUP * _WARPS_PER_GROUP).any():
            raise leaders.fault(stray, f"the block ends before this warpgroup's {_WARPS_PER_GROUP} warps do")
        groups = batch.pending_products.issue(threads, factors, accumulators)
        right, lines = read_operand(registers[b_descriptor], threads, factor_type, width, is_transposed=is_transposed)
        batch.async_races.check_product(lines, leaders, groups)
        if a_descriptor is None:
            left = gather_tiles(registers, a_slots, 2, len(leaders)).view(factor_type).astype(np.float32)
        else:
            first_rows = leaders.warp_in_block.astype(int) % _WARPS_PER_GROUP * _WARP_ROWS
            left, lines = read_operand(registers[a_descriptor], threads, factor_type, _WARP_ROWS, first_rows)
            batch.async_races.check_product(lines, leaders, groups)
        # The axes are the warp; the half of the rows, and g; the 8 columns, t, and the column of the pair.
        product = (left @ right.mT).astype(sum_type, copy=False).reshape(-1, 2, 8, width // 8, 4, 2)
        totals = product.transpose(3, 1, 5, 0, 2, 4).reshape(len(d_slots), -1)
        addends = np.array([threads.spread(registers[slot]) for slot in d_slots]).view(sum_type)
        totals += addends if registers[accumulates].all() else np.where(registers[accumulates], addends, 0)
        for slot, total in zip(d_slots, totals.view(np.uint32), strict=True):
            registers[slot] = total

    return run
