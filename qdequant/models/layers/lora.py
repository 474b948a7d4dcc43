"""A LoRA on the products of the same rows. One kernel shrinks the rows by all their A's, and each product expands."""

from collections.abc import Mapping, Sequence

import numpy as np

from qdequant.device import Array
from qdequant.device.driver import Dimensions
from qdequant.dtypes import FLOAT32
from qdequant.files.adapter import Update
from qdequant.models.checkpoint.weights import Resident
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.kernels import KernelFile, ModelKernel
from qdequant.models.layers.norm import Normalized, rows_of
from qdequant.models.layers.products import ARRAY_TYPES, ProductSpec
from qdequant.ops.linear import low_rank
from qdequant.ops.linear.call import X_COLUMN_MULTIPLE
from qdequant.sizes import ceil_div, round_up
from qdequant.structs import Struct, pointer

_PARAMETERS = Struct(
    "ShrinkParameters",
    x=pointer("const void"),
    norm_weight=pointer("const float"),
    ids=pointer("const unsigned int"),  # null without experts
    a=pointer("const void"),
    gains=pointer("const float"),
    b=pointer("const void"),  # only to prefetch
    shrunk=pointer("float"),
    normalized=pointer(),
    rows=np.uint32,
    columns=np.uint32,
    ranks=np.uint32,
    experts=np.uint32,
    id_count=np.uint32,
    x_repeat=np.uint32,
    x_stride=np.uint32,
    span=np.uint32,
    b_bytes=np.uint32,
    is_float16=np.uint32,  # of `normalized`
    epsilon=np.float32,
)
_THREADS, _TILE_RANKS, _MAX_SPAN = 512, 16, 4096
_DOT_RANKS, _TILE_ROWS = (1, 2, 4), (8, 32)
"""What a block of each kernel takes."""
_MOST_PREFETCHED_BYTES = 4 << 20


class StackedUpdates:
    """The A's of matrices that take the same rows, one below the other. A product's B has zeros for the others' ranks.

    A product with a gate has two `groups` of names, which are padded to the same `rank`. Any other has one.
    """

    def __init__(self, loader: LayerLoader, groups: Sequence[Sequence[str]]) -> None:
        self._weights, self._is_gated = loader.weights, len(groups) > 1
        found = [
            {name: own for name in group if (own := loader.weights.adaptation.of_product(name))} for group in groups
        ]
        self.rank = low_rank.padded_rank(max(sum(own.rank for own in group.values()) for group in found))
        self._placed: dict[str, tuple[Update, slice]] = {}
        for number, group in enumerate(found):
            first = number * self.rank
            for name, own in group.items():
                self._placed[name] = own, slice(first, first + own.rank)
                first += own.rank
        if not self._placed:
            return
        (*stack, _, columns), ranks = next(iter(self._placed.values()))[0].shape, len(groups) * self.rank
        self.shape = int(np.prod(stack)), ranks, round_up(columns, X_COLUMN_MULTIPLE)
        """A's: its experts, ranks and columns."""
        a, gains = np.zeros(self.shape, np.float16), np.zeros(self.shape[:2], np.float32)
        for own, place in self._placed.values():
            a[:, place, :columns], gains[:, place] = own.a, own.gains
        self.a, self.gains = loader.weights.keep(a), loader.weights.keep(gains)

    def __contains__(self, name: str) -> bool:
        return name in self._placed

    def b_of(self, parts: Mapping[str, int]) -> Resident:
        """For a product of those matrices, with so many rows each. A gate's lie beside the weight's, and not below."""
        (experts, ranks, _), first = self.shape, 0
        b = np.zeros((experts, (max if self._is_gated else sum)(parts.values()), ranks), np.float16)
        for name, rows in parts.items():
            if name in self:
                own, place = self._placed[name]
                b[:, first : first + rows, place] = own.b
            first += 0 if self._is_gated else rows
        return self._weights.keep(low_rank.by_quads(b))


class Shrink:
    """`A @ x` for each row of a product's result, with the gains. shrink.cu describes its two kinds of kernel."""

    def __init__(self, loader: LayerLoader, spec: ProductSpec, updates: StackedUpdates, b: Resident) -> None:
        """It does not keep `updates`, which hold the factors on the host, and the model's file."""
        self._spec, self._shape, self._scratch = spec, updates.shape, loader.memory.scratch
        self._a, self._gains, self._b = updates.a, updates.gains, b
        self._multiprocessors = loader.kernels.backend.driver.properties().multiprocessors
        self._rows_per_token = spec.experts_per_token or spec.heads or 1
        loader.states.need_scratch(self._rows_per_token * updates.shape[1] * FLOAT32.itemsize)
        dtypes = [spec.x_dtype, *["bfloat16"] * spec.takes_intermediate]
        self._kernels = {ARRAY_TYPES[dtype]: _load_kernels(loader, dtype) for dtype in dtypes}
        takes_norm = spec.norm_epsilon is not None and not spec.experts_per_token
        self._with_norm = _load_kernels(loader, "float32", takes_norm=True) if takes_norm else None

    def __call__(self, x: Array | Normalized, tokens: int, ids: Array) -> Array:
        """With few rows, it also writes a norm that is still to be taken, which saves that one's launch."""
        spec, rows = self._spec, tokens * self._rows_per_token
        (experts, ranks, columns), (name, grid, span) = self._shape, self._plan(rows)
        norm_weight = normalized = None
        if isinstance(x, Normalized) and x.weight is not None and self._with_norm:
            if not span:
                x.rows = normalized = self._scratch(x.values.shape, spec.x_dtype)
            x, norm_weight, kernels = x.values, x.weight, self._with_norm
        else:
            x = rows_of(x)
            kernels = self._kernels[x.dtype]
        shrunk = self._scratch((rows, ranks), FLOAT32)
        kernels[name](
            grid,
            **{"x": x, "norm_weight": norm_weight, "shrunk": shrunk, "normalized": normalized},
            **{"a": self._a.array, "gains": self._gains.array, "b": self._b.array},
            **{"rows": rows, "columns": columns, "ranks": ranks, "experts": experts, "span": span},
            ids=ids if experts > 1 else None,
            id_count=spec.heads or rows,
            x_repeat=1 if spec.sums_experts else spec.experts_per_token or 1,
            x_stride=spec.head_stride or columns,
            b_bytes=min(self._b.array.nbytes, _MOST_PREFETCHED_BYTES),
            is_float16=spec.x_dtype == "float16",
            epsilon=spec.norm_epsilon or 0,
        )
        return shrunk

    def _plan(self, rows: int) -> tuple[str, Dimensions, int]:
        """The kernel, its grid, and for tiles their span. Blocks take as little as lets all of them run at once."""
        (experts, ranks, _), room = self._shape, self._multiprocessors
        count = next((count for count in _DOT_RANKS if rows * ranks <= count * room // 2), _DOT_RANKS[-1])
        if rows <= 2 * experts or rows * ranks <= count * 2 * room:
            return f"dots_of_{count}", (ranks // count, rows, 1), 0
        short, tall = _TILE_ROWS
        height = tall if rows >= tall * experts and rows * ranks >= tall * _TILE_RANKS * room // 2 else short
        span = min(height * (3 * experts + 1) // 4, _MAX_SPAN)  # an expert's share of it seldom passes one tile
        return f"tiles_of_{height}", (ranks // _TILE_RANKS, ceil_div(rows, span), experts), span


def _load_kernels(loader: LayerLoader, dtype: str, takes_norm: bool = False) -> dict[str, ModelKernel]:
    constants = {"THREADS": _THREADS, "TILE_RANKS": _TILE_RANKS, "MAX_SPAN": _MAX_SPAN, "TAKES_NORM": takes_norm}
    constants |= {"IS_FLOAT32": dtype == "float32", "IS_BFLOAT16": dtype == "bfloat16"}
    names = [f"dots_of_{count}" for count in _DOT_RANKS] + [f"tiles_of_{rows}" for rows in _TILE_ROWS]
    file = KernelFile("shrink.cu", constants, (_PARAMETERS,))
    return {name: loader.kernels.kernel(file, name, _THREADS) for name in names}
