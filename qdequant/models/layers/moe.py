"""A mixture of experts, and its router."""

import numpy as np

from qdequant.device import Array
from qdequant.dtypes import FLOAT32
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.kernels import KernelFile
from qdequant.models.layers.linear import MergedLinear, Routing
from qdequant.models.layers.mlp import MLP
from qdequant.models.layers.norm import Normalized
from qdequant.models.layers.pointwise import Gate
from qdequant.ptx import LANES
from qdequant.structs import Struct, pointer

_PARAMETERS = Struct(
    "RouteParameters",
    logits=pointer("const float"),
    ids=pointer("int"),
    weights=pointer("float"),
    row_stride=np.uint32,
)


class TopExperts:
    """Picks each token's best experts, and weighs them by a softmax over their logits."""

    def __init__(self, loader: LayerLoader) -> None:
        self._per_token, self._scratch = loader.config.experts_per_token, loader.memory.scratch
        constants = {"EXPERTS": loader.config.num_experts, "EXPERTS_PER_TOKEN": self._per_token}
        self._kernel = loader.kernels.kernel(KernelFile("route.cu", constants, (_PARAMETERS,)), "route", LANES)

    def __call__(self, logits: Array) -> Routing:
        ids, weights = (self._scratch((len(logits), self._per_token), dtype) for dtype in (np.int32, FLOAT32))
        row_stride = logits.strides[0] // logits.itemsize
        self._kernel((len(logits), 1, 1), logits=logits, ids=ids, weights=weights, row_stride=row_stride)
        return Routing(ids, weights)


class MoE:
    """A shared expert takes every token, and a sigmoid gate of its own weighs it."""

    def __init__(
        self, loader: LayerLoader, x_dtype: str, activation: str = "silu", *, has_shared_expert: bool = False
    ) -> None:
        self._experts = MLP(loader.without_auto_int8(), x_dtype, activation, suffix="_exps")
        self._top_experts = TopExperts(loader)
        self._shared: tuple[MLP, Gate] | None = None
        outputs = {"ffn_gate_inp": loader.config.num_experts}
        if has_shared_expert:
            shared = MLP(loader, x_dtype, activation, suffix="_shexp", exposes_intermediate=True)
            self._shared = shared, Gate(loader, "sigmoid")
            outputs["ffn_gate_inp_shexp"] = 1
        self._router = MergedLinear(loader.without_int8(), x_dtype, outputs)

    def __call__(self, x: Normalized, context: ForwardContext, residual: Array) -> Array:
        rows = x.rows
        logits, *shared_logit = self._router(rows)
        if self._shared:
            shared, gate = self._shared
            shared.down(gate(shared.intermediate(rows, context), *shared_logit), context, residual)
        routing = self._top_experts(logits)
        return self._experts.down(self._experts.intermediate(rows, context, routing), context, residual, routing)
