"""The frame around each of a product's kernels."""

from qdequant.formats import Format
from qdequant.ops import code_book
from qdequant.ops.linear.problem import Finish, parameters_for
from qdequant.ptx import Code, Target, module_text

KERNEL = "linear"
SHARED = "shared"
SHARED_ALIGNMENT = 1024
"""The alignment that `wgmma` needs of a swizzled operand."""


def product_module(
    title: str,
    target: Target,
    code: Code,
    max_threads: int,
    resident_blocks: int = 1,
    format: Format | None = None,
    finish: Finish | None = None,
) -> str:
    directives = f".maxntid {max_threads}", f".minnctapersm {resident_blocks}"
    parts = [
        *(code_book.declarations(format) if format else ()),
        f".extern .shared .align {SHARED_ALIGNMENT} .b8 {SHARED}[];",
        code.as_kernel(KERNEL, parameters_for(finish), directives),
    ]
    return module_text(f"qdequant: {title}", target, parts)
