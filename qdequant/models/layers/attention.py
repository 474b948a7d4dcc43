"""Attention over the K/V cache."""

from qdequant.device import Array
from qdequant.kvcache.launcher import NO_FRESH_ROWS, FreshRows
from qdequant.kvcache.rope import Projections
from qdequant.models.checkpoint.config import Heads
from qdequant.models.checkpoint.weights import Resident
from qdequant.models.layers.context import AttentionShape, ForwardContext, LayerLoader
from qdequant.models.layers.indexer import Indexer
from qdequant.models.layers.linear import Linear
from qdequant.models.layers.merged_linear import MergedLinear
from qdequant.models.layers.norm import Normalized
from qdequant.models.layers.pointwise import Gate
from qdequant.models.layers.rope import Rope


class Attention:
    """With `has_gate`, each query head's projection is followed by that of a sigmoid gate on its result.

    With `separates_queries`, the queries take a launch of their own, so that `append` need not read their matrix.
    With `projects_values=False`, the values are the keys before their norm and RoPE.
    With an `indexer`, each row sees only the blocks of positions that that picks.
    """

    def __init__(
        self,
        loader: LayerLoader,
        x_dtype: str,
        rope: Rope,
        *,
        heads: Heads | None = None,
        window: int | None = None,
        scale: float | None = None,
        has_head_norms: bool = False,
        normalizes_values: bool = False,
        projects_values: bool = True,
        has_sinks: bool = False,
        has_gate: bool = False,
        indexer: Indexer | None = None,
        adds_to_residual: bool = True,
        separates_queries: bool = False,
    ) -> None:
        self.heads = heads = heads or loader.config.heads
        self.rope, self.scale, self._indexer, self.is_shared = rope, scale, indexer, False
        shape = AttentionShape(*heads, window, rope.layout(has_head_norms, normalizes_values))
        self.cache_layer = loader.states.add_attention(shape._replace(indexer=indexer.layout if indexer else None))

        q_size, kv_size = heads.queries * heads.dim, heads.kv * heads.dim
        q = {"attn_q": 2 * q_size if has_gate else q_size}
        kv = dict.fromkeys(["attn_k", "attn_v"] if projects_values else ["attn_k"], kv_size)
        groups = [q, kv] if separates_queries and not loader.has("attn_qkv.weight") else [q | kv]
        self._projections = [MergedLinear(loader, x_dtype, sizes, fused="attn_qkv") for sizes in groups]
        self._q_norm, self._k_norm = (
            loader.vector(f"attn_{side}_norm.weight", heads.dim) if has_head_norms else Resident() for side in "qk"
        )
        self._sinks = loader.vector("attn_sinks.weight", heads.queries) if has_sinks else Resident()
        self._gate = Gate(loader, "sigmoid") if has_gate else None
        self._output = load_output(loader, q_size, adds_to_residual)

    def __call__(self, x: Normalized, context: ForwardContext, residual: Array) -> Array:
        (heads, kv_heads, head_dim), rows = self.heads, len(x)
        q, *kv = (y for project in self._projections for y in project(x, context))
        q, (k, v) = q.reshape(rows, heads, -1), (y.reshape(rows, kv_heads, head_dim) for y in (kv[0], kv[-1]))
        q, gates = (q[..., :head_dim], q[..., head_dim:]) if self._gate else (q, None)
        fresh = fresh_rows(context, self.cache_layer)
        if self.is_shared:
            context.kept[self] = fresh
        out = context.kv_cache.append_and_attend(
            self.cache_layer,
            Projections(q, k, v),
            self.rope.weights(self._q_norm.array, self._k_norm.array),
            scale=self.scale,
            sinks=self._sinks.array,
            fresh=fresh,
            indexer=self._indexer(x, context) if self._indexer else None,
        )
        if self._gate:
            out = self._gate(out, gates)
        return self._output(out.reshape(rows, -1), context, residual)

    def append(self, x: Normalized, context: ForwardContext) -> None:
        """Only stores the rows' keys and values."""
        k, v = (y.reshape(len(x), self.heads.kv, -1) for y in self._projections[-1](x, context)[-2:])
        no_queries, rope = k[:, :0], self.rope.weights(self._q_norm.array, self._k_norm.array)
        indexer = self._indexer(x, context).without_queries() if self._indexer else None
        context.kv_cache.append_projections(self.cache_layer, Projections(no_queries, k, v), rope, indexer)


class SharedAttention:
    """A layer that stores nothing: its own queries, with their norm, attend to the keys and values of `source`."""

    def __init__(self, loader: LayerLoader, x_dtype: str, source: Attention) -> None:
        self._source, source.is_shared = source, True
        q_size = source.heads.queries * source.heads.dim
        self._queries = Linear.load(loader, "attn_q", (q_size, loader.config.hidden_size), x_dtype)
        self._q_norm = loader.vector("attn_q_norm.weight", source.heads.dim)
        self._output = load_output(loader, q_size, adds_to_residual=False)

    def __call__(self, x: Normalized, context: ForwardContext, residual: Array) -> Array:
        source, rows = self._source, len(x)
        projections = Projections(self._queries(x, context).reshape(rows, source.heads.queries, -1))
        rope, fresh = source.rope.weights(self._q_norm.array, None), context.kept[source]
        out = context.kv_cache.append_and_attend(source.cache_layer, projections, rope, scale=source.scale, fresh=fresh)
        return self._output(out.reshape(rows, -1), context, residual)


def fresh_rows(context: ForwardContext, cache_layer: int) -> FreshRows:
    return context.kv_cache.new_fresh(cache_layer) if context.sees_own_rows else NO_FRESH_ROWS


def load_output(loader: LayerLoader, size: int, adds_to_residual: bool) -> Linear:
    shape = loader.config.hidden_size, size
    return Linear.load(loader, "attn_output", shape, "float16", adds_to_residual=adds_to_residual)
