"""Multi-head latent attention (MLA), in which all heads share one narrow row of the cache for each position.

A head's key and value are linear in that row. So the key's matrix is applied to the query, and the value's to the
result, and neither is ever made:

    query   [ content | position ] ── k_b, RoPE ──► [ latent | position ] ─┐
    cache                                           [ latent | position ] ─┴─► [ latent ] ── v_b ──► [ value ]
"""

import functools
from typing import NamedTuple

from qdequant.device import Array
from qdequant.kvcache.rope import Projections, RopeWeights
from qdequant.models.layers.attention import fresh_rows, load_output
from qdequant.models.layers.context import AttentionShape, ForwardContext, LayerLoader
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.merged_linear import MergedLinear
from qdequant.models.layers.norm import Normalized, Residual, RMSNorm
from qdequant.models.layers.rope import Rope

_LATENT_EPSILON = 1e-6
"""DeepSeek's two latent norms have this one, whatever the model's other norms have."""
_SCRATCH_BYTES_PER_CHANNEL = 8


class LatentShape(NamedTuple):
    heads: int
    query_rank: int
    """The width of the queries' own latent row, or 0 if they are projected at once."""
    rank: int
    key_dim: int
    """With the channels that turn."""
    value_dim: int
    scale: float


class LatentAttention:
    def __init__(self, loader: LayerLoader, x_dtype: str, rope: Rope, shape: LatentShape) -> None:
        heads, query_rank, rank, key_dim, value_dim, _ = self._shape = shape
        row, self._rope = rank + rope.channels, rope
        self._cache_layer = loader.states.add_attention(AttentionShape(heads, 1, row, None, rope.layout(False), rank))
        loader.states.need_scratch(heads * row * _SCRATCH_BYTES_PER_CHANNEL)

        loader = loader.without_auto_int8()
        keys = {"attn_kv_a_mqa": row}
        # Whole queries are not stacked with the keys, since `attn_k_b` needs the heads of all rows evenly spaced.
        groups = [{"attn_q_a": query_rank} | keys] if query_rank else [{"attn_q": heads * key_dim}, keys]
        self._projections = [MergedLinear(loader, x_dtype, sizes) for sizes in groups]
        self._query_stage = None
        if query_rank:
            norm = RMSNorm(loader, "attn_q_a_norm", query_rank, _LATENT_EPSILON)
            self._query_stage = norm, Linear.load(loader, "attn_q_b", (heads * key_dim, query_rank), norm.dtype)
        self._key_norm = loader.vector("attn_kv_a_norm.weight", rank)
        per_head = functools.partial(Linear.load, loader.without_int8(), heads=heads, out_dtype="float16")
        key_shape = heads, rank, key_dim - rope.channels
        self._to_latent = per_head("attn_k_b", key_shape, "float32", head_stride=key_dim)
        self._to_values = per_head("attn_v_b", (heads, value_dim, rank), "float16")
        self._output = load_output(loader, heads * value_dim, adds_to_residual=True)

    def __call__(self, x: Normalized, context: ForwardContext, residual: Array) -> Array:
        q, k = self._project(x, context)
        if self._query_stage:
            norm, widen = self._query_stage
            q = widen(norm(Residual(q)), context)
        q = q.reshape(len(x), self._shape.heads, -1)
        out = context.kv_cache.append_and_attend(
            self._cache_layer,
            Projections(self._to_latent(q), k, q_tail=q[..., self._to_latent.in_features :]),
            self._rope_weights(),
            scale=self._shape.scale,
            fresh=fresh_rows(context, self._cache_layer),
        )
        return self._output(self._to_values(out).reshape(len(x), -1), context, residual)

    def append(self, x: Normalized, context: ForwardContext) -> None:
        """Only stores the rows' keys."""
        _, k = self._project(x, context)
        context.kv_cache.append_projections(self._cache_layer, Projections(k[:, :0], k), self._rope_weights())

    def _project(self, x: Normalized, context: ForwardContext) -> tuple[Array, Array]:
        q, k = (y for project in self._projections for y in project(x, context))
        return q, k.reshape(len(x), 1, -1)

    def _rope_weights(self) -> RopeWeights:
        return self._rope.weights(None, self._key_norm.array)._replace(epsilon=_LATENT_EPSILON)
