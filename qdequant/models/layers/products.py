"""The plans of a model's matrix products. Their shapes are checked at load, so they skip `linear`'s checks."""

from typing import Any, NamedTuple

import numpy as np

from qdequant.device import Backend
from qdequant.dtypes import FLOAT16, FLOAT32
from qdequant.ops.linear.call import Arrays, ExpertPool, Options, Routing, Stored, Walk
from qdequant.ops.linear.plan import Part, plan_linear, plan_with_norm
from qdequant.ops.linear.problem import LinearCall, describe_call
from qdequant.ops.linear.product import Launcher, LoadedProduct, RoundedRows, Turns, load_product
from qdequant.ops.linear.texts import module_text
from qdequant.ptx import WORD_BYTES
from qdequant.tensor.layout import Layout

ARRAY_TYPES: dict[str, np.dtype[Any]] = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": np.dtype(np.uint16)}
"""Only kernels read bfloat16, and importing its real dtype would hold up a process's first long prompt."""


class ProductSpec(NamedTuple):
    """All that a product's plan depends on but its `Rows`."""

    weight: Layout
    x_dtype: str
    has_bias: bool = False
    gate: Layout | None = None
    activation: str | None = None
    adds_to_residual: bool = False
    experts_per_token: int = 0
    sums_experts: bool = False
    """Whether `x` has a row for each of a token's experts, and their results are weighed and summed."""
    is_output_head: bool = False
    norm_epsilon: float | None = None
    """The epsilon of the RMS norm that `x` may come from."""
    allows_int8: bool = False
    takes_intermediate: bool = False
    gives_intermediate: bool = False
    """Whether `x`, and whether the result, goes straight from one of an MLP's products to the other."""
    has_scales: bool = False
    heads: int = 0
    """Unless this is 0, `x` has so many rows for each token. If the weight is a stack, each has its own matrix."""
    head_stride: int = 0
    """The values from one of those rows to the next, unless they are contiguous. Only for a stack."""
    out_dtype: str = "float32"
    pool: ExpertPool | None = None
    rank: int = 0
    """The padded rank of its LoRA, if it has one."""

    @property
    def follows_precision(self) -> bool:
        """Whether its plan may change in a step that allows 8 bits."""
        return self.allows_int8 or self.takes_intermediate or self.gives_intermediate or self.sums_experts


class Rows(NamedTuple):
    """The rows of a product's `x`."""

    tokens: int
    exact: int | None = None
    """How many of the first must keep to float16 in a step that allows 8 bits, and None in any other step."""

    @property
    def intermediate_dtype(self) -> str:
        """Bfloat16 halves the traffic, and errs far less than the 8 bits that every row allows."""
        return "bfloat16" if self.exact == 0 else "float32"


class Product:
    def __init__(self, backend: Backend, spec: ProductSpec) -> None:
        self._spec, self._gpu = spec, backend.driver.properties()
        self._launcher = Launcher(backend.driver, backend.driver.chain, backend.memory.scratch)
        self._plans: dict[Rows, tuple[list[Part], list[Part] | None]] = {}
        self._loaded: dict[tuple[Rows, bool], LoadedProduct] = {}

    def texts(self, rows: Rows) -> list[str]:
        """The PTX of its kernels."""
        parts = [part for plan in self._plan(rows) for part in plan or ()]
        return [module_text(kernel, keep_on_disk=True) for part in parts for kernel in part.kernels]

    def can_normalize(self, rows: Rows) -> bool:
        """Whether it takes `x` before its norm too, along with a `norm_weight`."""
        return self._plan(rows)[1] is not None

    def takes_int8(self, rows: Rows) -> bool:
        return any(part.product.slabs for part in self._plan(rows)[0])

    def out_dtype(self, rows: Rows) -> str:
        return rows.intermediate_dtype if self._spec.gives_intermediate else self._spec.out_dtype

    def __call__(self, rows: Rows, arrays: Arrays, rounded: RoundedRows | None, turns: Turns | None = None) -> None:
        normalizes = arrays.norm_weight is not None
        if (launch := self._loaded.get((rows, normalizes))) is None:
            for text in self.texts(rows):
                self._launcher.driver.compile_ptx(text)  # which finds what the loader compiled
            launch = load_product(self._launcher, self._call(rows), self._plan(rows)[normalizes])
            self._loaded[rows, normalizes] = launch
        launch(arrays, rounded, turns)

    def _plan(self, rows: Rows) -> tuple[list[Part], list[Part] | None]:
        """Without the norm, and with it."""
        if rows not in self._plans:
            plain, epsilon = plan_linear(self._call(rows), self._gpu), self._spec.norm_epsilon
            self._plans[rows] = plain, None if epsilon is None else plan_with_norm(plain, epsilon)
        return self._plans[rows]

    def _call(self, rows: Rows) -> LinearCall:
        spec, num_tokens, routing = self._spec, rows.tokens, None
        if picks := spec.experts_per_token:
            each_pick, each_token = Walk(1, num_tokens * picks), Walk(picks, num_tokens)
            x, weights = (each_pick, "float32") if spec.sums_experts else (each_token, None)
            routing = Routing(WORD_BYTES, each_pick, x, weights, pool=spec.pool)
        elif (picks := spec.heads) and len(spec.weight.shape) == 3:
            routing = Routing(WORD_BYTES, Walk(1, picks), Walk(1, num_tokens * picks), x_stride=spec.head_stride)
        options = Options(
            routing,
            bias="float32" if spec.has_bias else None,
            gate=Stored(spec.gate, skew=0) if spec.gate else None,
            activation=spec.activation,
            add="float32" if spec.adds_to_residual else None,
            out=self.out_dtype(rows),
            allows_int8=spec.allows_int8 and rows.exact is not None,
            has_scales=spec.has_scales,
            rank=spec.rank,
        )
        shape = (num_tokens, picks) if picks else (num_tokens,)
        x_dtype = rows.intermediate_dtype if spec.takes_intermediate else spec.x_dtype
        call = describe_call(Stored(spec.weight, skew=0), x_dtype, shape, True, options)
        call = call._replace(problem=call.problem._replace(has_padding=True))
        if not options.allows_int8:
            return call._replace(allows_bfloat16_picks=rows.exact == 0)
        return call._replace(exact_rows=(rows.exact or 0) * (picks or 1))
