"""The plans of a model's matrix products. Their shapes are checked at load, so they skip `linear`'s checks."""

from collections.abc import Callable
from typing import NamedTuple

from qdequant.device import Backend
from qdequant.ops.linear.call import Arrays, Options, Routing, Stored, Walk
from qdequant.ops.linear.plan import Part, plan_linear, plan_with_norm
from qdequant.ops.linear.problem import LinearCall, describe_call
from qdequant.ops.linear.product import Launcher, load_product
from qdequant.ops.linear.texts import module_text
from qdequant.ptx import WORD_BYTES
from qdequant.tensor.layout import Layout


class ProductSpec(NamedTuple):
    """All that a product's plan depends on but the number of tokens. Its result is float32."""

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


class Product:
    def __init__(self, backend: Backend, spec: ProductSpec) -> None:
        self._spec, self._gpu = spec, backend.driver.properties()
        self._launcher = Launcher(backend.driver, backend.driver.chain, backend.memory.scratch)
        self._plans: dict[int, tuple[list[Part], list[Part] | None]] = {}
        self._loaded: dict[tuple[int, bool], Callable[[Arrays], None]] = {}

    def texts(self, num_tokens: int) -> list[str]:
        """The PTX of its kernels."""
        parts = [part for plan in self._plan(num_tokens) for part in plan or ()]
        return [module_text(kernel, keep_on_disk=True) for part in parts for kernel in part.kernels]

    def can_normalize(self, num_tokens: int) -> bool:
        """Whether it takes `x` before its norm too, along with a `norm_weight`."""
        return self._plan(num_tokens)[1] is not None

    def __call__(self, num_tokens: int, arrays: Arrays) -> None:
        normalizes = arrays.norm_weight is not None
        if (launch := self._loaded.get((num_tokens, normalizes))) is None:
            for text in self.texts(num_tokens):
                self._launcher.driver.compile_ptx(text)  # which finds what the loader compiled
            launch = load_product(self._launcher, self._call(num_tokens), self._plan(num_tokens)[normalizes])
            self._loaded[num_tokens, normalizes] = launch
        launch(arrays)

    def _plan(self, num_tokens: int) -> tuple[list[Part], list[Part] | None]:
        """Without the norm, and with it."""
        if num_tokens not in self._plans:
            plain, epsilon = plan_linear(self._call(num_tokens), self._gpu), self._spec.norm_epsilon
            self._plans[num_tokens] = plain, None if epsilon is None else plan_with_norm(plain, epsilon)
        return self._plans[num_tokens]

    def _call(self, num_tokens: int) -> LinearCall:
        spec, routing = self._spec, None
        if picks := spec.experts_per_token:
            each_pick, each_token = Walk(1, num_tokens * picks), Walk(picks, num_tokens)
            x, weights = (each_pick, "float32") if spec.sums_experts else (each_token, None)
            routing = Routing(WORD_BYTES, each_pick, x, weights)
        options = Options(
            routing,
            bias="float32" if spec.has_bias else None,
            gate=Stored(spec.gate, skew=0) if spec.gate else None,
            activation=spec.activation,
            add="float32" if spec.adds_to_residual else None,
            out="float32",
        )
        rows = (num_tokens, picks) if picks else (num_tokens,)
        return describe_call(Stored(spec.weight, skew=0), spec.x_dtype, rows, True, options)
