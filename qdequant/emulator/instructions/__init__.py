"""The instruction set, a file per family.

An instruction is a decoder: it runs once per statement, takes the modifiers that it understands, and returns the
step that executes it. Most are a NumPy function and the types of the result and the operands:

    @decodes("popc")
    def count_ones(instruction: Instruction) -> Step:
        kind = instruction.type("b32", "b64")
        return instruction.compute(lambda a: np.bitwise_count(a).astype(np.uint32), U32, kind)

The function must accept uniform (0-D) values too, and must not change its arguments.
"""

from . import (
    async_copy,
    atomic,
    bitwise,
    bulk_copy,
    compare,
    control,
    convert,
    floating,
    integer,
    matrix,
    mbarrier,
    transfer,
    warp,
    wgmma,
)

__all__ = [
    "async_copy",
    "atomic",
    "bitwise",
    "bulk_copy",
    "compare",
    "control",
    "convert",
    "floating",
    "integer",
    "matrix",
    "mbarrier",
    "transfer",
    "warp",
    "wgmma",
]
