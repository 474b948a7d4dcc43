"""A mixture of experts, and its router."""

from typing import Literal

import numpy as np

from qdequant.device import Array
from qdequant.dtypes import FLOAT32
from qdequant.models.checkpoint.gating import Gating, softmax_gating
from qdequant.models.checkpoint.weights import Resident
from qdequant.models.layers.context import ForwardContext, LayerLoader
from qdequant.models.layers.kernels import KernelFile
from qdequant.models.layers.linear import Routing
from qdequant.models.layers.merged_linear import MergedLinear
from qdequant.models.layers.mlp import MLP
from qdequant.models.layers.norm import Normalized
from qdequant.models.layers.pointwise import Gate
from qdequant.ptx import LANES
from qdequant.structs import Struct, pointer

CHOICE_BIAS = "exp_probs_b.bias"
"""It is added to the experts' scores to choose among them, but not to weigh them."""

_PARAMETERS = Struct(
    "RouteParameters",
    logits=pointer("const float"),
    bias=pointer("const float"),  # null for none
    ids=pointer("int"),
    weights=pointer("float"),
    row_stride=np.uint32,
    scale=np.float32,
)


class TopExperts:
    """Picks each token's best experts, and weighs them."""

    def __init__(self, loader: LayerLoader, gating: Gating | None = None) -> None:
        config, gating = loader.config, gating or softmax_gating(loader.config)
        self._per_token, self._scale, self._scratch = config.experts_per_token, gating.scale, loader.memory.scratch
        has_bias = gating.is_sigmoid and loader.has(CHOICE_BIAS)
        self._bias = loader.vector(CHOICE_BIAS, config.num_experts) if has_bias else Resident()
        constants = {
            "EXPERTS": config.num_experts,
            "EXPERTS_PER_TOKEN": self._per_token,
            "IS_SIGMOID": gating.is_sigmoid,
            "GROUPS": gating.groups,
            "GROUPS_PER_TOKEN": gating.groups_per_token,
            "NORMALIZES": gating.normalizes,
        }
        self._kernel = loader.kernels.kernel(KernelFile("route.cu", constants, (_PARAMETERS,)), "route", LANES)

    def __call__(self, logits: Array) -> Routing:
        ids, weights = (self._scratch((len(logits), self._per_token), dtype) for dtype in (np.int32, FLOAT32))
        arrays = {"logits": logits, "bias": self._bias.array, "ids": ids, "weights": weights}
        self._kernel((len(logits), 1, 1), **arrays, row_stride=logits.strides[0] // logits.itemsize, scale=self._scale)
        return Routing(ids, weights)


class Router:
    """With `gates_shared_expert`, a second result of `logits` weighs that expert."""

    def __init__(self, loader: LayerLoader, x_dtype: str, gating: Gating | None, gates_shared_expert: bool) -> None:
        self.x_dtype, self.top_experts = x_dtype, TopExperts(loader, gating)
        shared = {"ffn_gate_inp_shexp": 1} if gates_shared_expert else {}
        self.logits = MergedLinear(loader.without_int8(), x_dtype, {"ffn_gate_inp": loader.config.num_experts} | shared)

    def picks(self, rows: Array) -> Array:
        return self.top_experts(self.logits(rows)[0]).experts


class MoE:
    """A shared expert takes every token. If it is "gated", a sigmoid of its own weighs it."""

    def __init__(
        self,
        loader: LayerLoader,
        x_dtype: str,
        activation: str = "silu",
        *,
        gating: Gating | None = None,
        shared_expert: Literal["plain", "gated"] | None = None,
        adds_to_residual: bool = True,
    ) -> None:
        self._cache, pool, is_gated = loader.experts, loader.experts.next_pool, shared_expert == "gated"
        routed = loader.without_int8() if pool else loader.without_auto_int8()  # 8 bits would round every expert
        self._experts = MLP(routed, x_dtype, activation, suffix="_exps", adds_to_residual=adds_to_residual, pool=pool)
        self._router = router = Router(loader, x_dtype, gating, is_gated)
        self._on_host = self._cache.add(loader.weights, self._experts.matrices, router, loader.config.experts_per_token)
        self._shared = (
            MLP(loader, x_dtype, activation, suffix="_shexp", exposes_intermediate=is_gated) if shared_expert else None
        )
        self._shared_gate = Gate(loader, "sigmoid") if is_gated else None

    def __call__(self, x: Normalized, context: ForwardContext, residual: Array) -> Array:
        return self.routed_by(x.rows, x.rows, context, residual)

    def routed_by(self, router_rows: Array, rows: Array, context: ForwardContext, residual: Array = None) -> Array:
        logits, *shared_logit = self._router.logits(router_rows)
        if self._shared:
            intermediate = self._shared.intermediate(rows, context)
            gated = self._shared_gate(intermediate, *shared_logit) if self._shared_gate else intermediate
            self._shared.down(gated, context, residual, observed=intermediate)  # llama.cpp gates the result instead
        routing = self._router.top_experts(logits)
        if self._on_host:
            turns = self._cache.bring(self._on_host, router_rows, routing.experts, context.entries)
            routing = routing._replace(turns=turns)
        return self._experts.down(self._experts.intermediate(rows, context, routing), context, residual, routing)
