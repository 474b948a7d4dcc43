"""A type's CUDA C++: a file of kernels/quantize/, after what follows from the format's description."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qdequant.device.sources import instantiate
from qdequant.dtypes import FLOAT_NAMES
from qdequant.formats import FORMATS, BlockFormat, Format
from qdequant.ops.quantize.faults import FAULTS
from qdequant.ops.quantize.recipes import recipe_for
from qdequant.ops.quantize.trellis import Trellis
from qdequant.structs import Enumeration, Struct, pointer

THREADS = 128

_FAULT = Enumeration("Fault", FAULTS)
_FLOAT_TYPE = Enumeration("FloatType", FLOAT_NAMES)
PARAMETERS = Struct(
    "Parameters",
    x=pointer("const void"),
    importance=pointer("const void"),  # null for none
    out=pointer("unsigned char"),
    faults=pointer("unsigned long long"),
    first_value=np.uint64,  # of this slab, in the whole tensor
    columns=np.uint64,
    matrix_values=np.uint64,  # how many values share a row of `importance`
    blocks=np.uint32,
    x_type=_FLOAT_TYPE,
    importance_type=_FLOAT_TYPE,
)


class Source(NamedTuple):
    text: str
    values_per_thread_block: int


@functools.cache
def source_for(format: Format, has_importance: bool) -> Source:
    recipe = recipe_for(format, has_importance)
    group_values = format.scale_values if isinstance(format, BlockFormat) else 1
    lane_values = recipe.lane_values or group_values
    constants = {
        "THREADS": THREADS,
        "BLOCK_VALUES": format.block_values,
        "GROUP_VALUES": group_values,
        "LANE_VALUES": lane_values,
        "IS_SEARCHED": recipe.is_searched,
        **recipe.constants,
    }
    body = instantiate(f"quantize/{recipe.file}", constants, (_FAULT, _FLOAT_TYPE, PARAMETERS))
    return Source("\n".join([*_declarations(format, constants.get("ZERO", 0)), body]), THREADS * lane_values)


def _declarations(format: Format, zero: int) -> Iterator[str]:
    if not isinstance(format, BlockFormat):
        return
    yield from (_block_struct(other) for other in FORMATS if isinstance(other, BlockFormat))  # `pack` has overloads
    yield f"using Block = {format.name};"
    if format.code_book is None:
        return
    if format.code_book.ndim == 1:
        yield _table_function("level", [int(code) - zero for code in format.code_book])
    else:
        trellis = Trellis(format.code_book)
        yield _table_function("level", trellis.levels.tolist())
        yield from trellis.declarations()


def _block_struct(format: BlockFormat) -> str:
    bounds = itertools.pairwise([*format.offsets.values(), format.block_bytes])
    fields = [f"{name}[{stop - start}]" for name, (start, stop) in zip(format.offsets, bounds, strict=True)]
    return f"struct {format.name} {{ unsigned char {', '.join(fields)}; }};"


def _table_function(name: str, numbers: list[int]) -> str:
    """A C++ function that looks up `numbers`, at indices that the compiler knows."""
    return f"constexpr float {name}(int i) {{ constexpr float all[] = {{{str(numbers)[1:-1]}}}; return all[i]; }}"
