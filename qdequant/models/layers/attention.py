"""Attention over the K/V cache."""

from qdequant.device import Array
from qdequant.models.checkpoint.weights import Resident
from qdequant.models.layers.context import AttentionShape, ForwardContext, LayerLoader
from qdequant.models.layers.linear import Linear, MergedLinear
from qdequant.models.layers.norm import Normalized
from qdequant.models.layers.pointwise import Gate
from qdequant.models.layers.rope import Rope


class Attention:
    """With `has_gate`, each query head's projection is followed by that of a sigmoid gate on its result.

    With `separates_queries`, the queries take a launch of their own, so that `append` need not read their matrix.
    """

    def __init__(
        self,
        loader: LayerLoader,
        x_dtype: str,
        rope: Rope,
        *,
        window: int | None = None,
        scale: float | None = None,
        has_head_norms: bool = False,
        has_sinks: bool = False,
        has_gate: bool = False,
        adds_to_residual: bool = True,
        separates_queries: bool = False,
    ) -> None:
        config, rope_layout = loader.config, rope.layout(has_head_norms)
        self._shape = AttentionShape(config.num_heads, config.num_kv_heads, config.head_dim, window, rope_layout)
        self._cache_layer = len(loader.states.attention)
        loader.states.attention.append(self._shape)
        self._rope, self._scale = rope, scale

        q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        q, kv = {"attn_q": 2 * q_size if has_gate else q_size}, {"attn_k": kv_size, "attn_v": kv_size}
        groups = [q, kv] if separates_queries and not loader.has("attn_qkv.weight") else [q | kv]
        self._projections = [MergedLinear(loader, x_dtype, sizes, fused="attn_qkv") for sizes in groups]
        self._q_norm, self._k_norm = (
            loader.vector(f"attn_{side}_norm.weight", config.head_dim) if has_head_norms else Resident()
            for side in "qk"
        )
        self._sinks = loader.vector("attn_sinks.weight", config.num_heads) if has_sinks else Resident()
        self._gate = Gate(loader, "sigmoid") if has_gate else None
        shape = config.hidden_size, q_size
        self._output = Linear.load(loader, "attn_output", shape, "float16", adds_to_residual=adds_to_residual)

    def __call__(self, x: Normalized, context: ForwardContext, residual: Array) -> Array:
        (heads, kv_heads, head_dim, *_), rows = self._shape, len(x)
        projected = [y for project in self._projections for y in project(x, context)]
        q, k, v = (y.reshape(rows, n, -1) for y, n in zip(projected, (heads, kv_heads, kv_heads), strict=True))
        q, gates = (q[..., :head_dim], q[..., head_dim:]) if self._gate else (q, None)
        out = context.kv_cache.append_and_attend(
            self._cache_layer,
            (q, k, v),
            self._rope.weights(self._q_norm.array, self._k_norm.array),
            scale=self._scale,
            sinks=self._sinks.array,
            sees_own_rows=context.sees_own_rows,
        )
        if self._gate:
            out = self._gate(out, gates)
        return self._output(out.reshape(rows, -1), context, residual)

    def append(self, x: Normalized, context: ForwardContext) -> None:
        """Only stores the rows' keys and values."""
        k, v = (y.reshape(len(x), self._shape.num_kv_heads, -1) for y in self._projections[-1](x, context)[-2:])
        no_queries, rope = k[:, :0], self._rope.weights(self._q_norm.array, self._k_norm.array)
        context.kv_cache.append_projections(self._cache_layer, (no_queries, k, v), rope)
