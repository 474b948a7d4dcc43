"""How exactly a model is to compute, and what that means for its steps."""

from collections.abc import Iterable
from typing import NamedTuple

from qdequant.errors import warn_caller
from qdequant.kvcache.settings import DEFAULT_RECENT
from qdequant.kvcache.variant import RING_BITS
from qdequant.models.engine.shapes import MAX_STEP_ROWS, StepShape
from qdequant.models.layers.kernels import Kernels
from qdequant.models.layers.precision import PromptPrecision
from qdequant.models.layers.products import Rows
from qdequant.models.options import AdapterOption

_RING_STRIDE = 32
"""All rows of a step share the ring's boundary, which in decoding moves with each. So chunks advance by only so many
positions at a time, and the ring is longer by half as many, so the average row sees as much of it as in decoding."""


class Settings(NamedTuple):
    """Arguments of `Model`. The defaults are the most exact."""

    k_bits: int = 16
    v_bits: int = 16
    prompt_precision: PromptPrecision = "float16"
    adapter: AdapterOption | None = None

    def stride_and_cache_options(self, context: int) -> tuple[int, dict[str, int]]:
        """The most positions by which a chunk may advance in a step, and arguments of `KVCache`."""
        options = {"k_bits": self.k_bits, "v_bits": self.v_bits}
        if min(self.k_bits, self.v_bits) >= RING_BITS:
            return context, options
        if context > DEFAULT_RECENT:
            return _RING_STRIDE, options | {"recent": DEFAULT_RECENT + _RING_STRIDE // 2}
        warn_caller(
            f"the cache reads its newest {DEFAULT_RECENT} positions at {RING_BITS} bits, "
            f"so a context of {context} does not show what narrower widths cost"
        )
        return context, options

    def warn_if_int8_goes_unused(self, path: str, kernels: Kernels, shapes: Iterable[StepShape]) -> None:
        """Products take 8 bits only where that is faster, here as in a `Model`."""
        if self.prompt_precision == "float16":
            return
        products = [product for spec, product in kernels.products.items() if spec.allows_int8]
        asked = f"prompt precision {self.prompt_precision!r}"
        if not products:
            warn_caller(f"{asked} multiplies nothing in 8 bits, since {path} has no matrix that it applies to")
            return
        for shape in sorted(shapes):
            if not any(product.takes_int8(Rows(shape.rows, shape.exact_rows)) for product in products):
                warn_caller(
                    f"{asked} multiplies nothing in 8 bits in steps of {shape.rows:,} rows, since for the matrices of "
                    f"{path} that would be slower. With enough chunks a step has up to {MAX_STEP_ROWS:,}"
                )
                return
