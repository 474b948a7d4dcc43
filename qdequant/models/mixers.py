"""The parts of a layer through which a row sees the earlier ones."""

from typing import NamedTuple

from qdequant.device import Array
from qdequant.dtypes import FLOAT16
from qdequant.models.delta import DeltaWeights
from qdequant.models.glue import Rotation
from qdequant.models.site import Site
from qdequant.models.steps import Step
from qdequant.models.weights import Resident


class RopeTable(NamedTuple):
    frequencies: Resident
    magnitude: float


class Attention:
    def __init__(self, site: Site, cache_layer: int, rope: RopeTable) -> None:
        settings, architecture = site.settings, site.settings.architecture
        self._settings, self._glue, self._memory = settings, site.glue, site.backend.memory
        self._cache_layer, self._rope = cache_layer, rope
        width, kv_width = settings.heads * settings.head_dim, settings.kv_heads * settings.head_dim
        q_width = 2 * width if architecture.has_gated_attention else width
        self._inputs = site.projections("attn_qkv", attn_q=q_width, attn_k=kv_width, attn_v=kv_width)
        self._q_norm, self._k_norm = (
            site.vector(f"attn_{side}_norm.weight", settings.head_dim) if architecture.has_head_norms else Resident()
            for side in "qk"
        )
        self._sinks = site.vector("attn_sinks.weight", settings.heads) if architecture.has_sinks else Resident()
        self._output = site.projection("attn_output", (settings.width, width))

    def __call__(self, x: Array, step: Step, add_to: Array) -> Array:
        settings, rows = self._settings, len(x)
        counts = settings.heads, settings.kv_heads, settings.kv_heads
        q, k, v = (y.reshape(rows, heads, -1) for y, heads in zip(self._inputs(x), counts, strict=True))
        q, gates = q[..., : settings.head_dim], q[..., settings.head_dim :]
        rotation = Rotation(self._rope.frequencies.array, self._rope.magnitude, step.positions)
        heads = self._glue.prepare_heads(q, k, v, (self._q_norm.array, self._k_norm.array), rotation)
        attended = self._attend(heads, step)
        if settings.architecture.has_gated_attention:
            attended = self._glue.gate("sigmoid", attended, gates)
        return self._output(attended.reshape(rows, -1), add_to=add_to)

    def _attend(self, heads: Array, step: Step) -> Array:
        """Padding that the cache does not know is left unwritten."""
        settings, rows = self._settings, step.cached_rows
        first_key, first_value = settings.heads, settings.heads + settings.kv_heads
        q, k, v = heads[:rows, :first_key], heads[:rows, first_key:first_value], heads[:rows, first_value:]
        out = self._memory.scratch((len(heads), *q.shape[1:]), FLOAT16)
        step.cache.append(self._cache_layer, k, v)
        own_rows = {"k": k, "v": v} if step.sees_own_rows else {}
        scoring = {"scale": settings.score_scale, "sinks": self._sinks.array}
        step.cache.attend(self._cache_layer, q, **scoring, **own_rows, out=out[:rows])
        return out


class DeltaNet:
    def __init__(self, site: Site, state_layer: int) -> None:
        shape, self._state_layer = site.settings.delta, state_layer
        assert shape
        heads, values = shape.value_heads, shape.value_heads * shape.head_dim
        channels = 2 * shape.key_heads * shape.head_dim + values
        self._inputs = site.projections("attn_qkv_gate", attn_qkv=channels, attn_gate=values)
        self._rates = site.projections("ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
        self._vectors = (
            site.vector("ssm_conv1d.weight", channels, shape.taps),
            site.vector("ssm_dt.bias", heads),
            site.vector("ssm_a", heads),
            site.vector("ssm_norm.weight", shape.head_dim),
        )
        self._output = site.projection("ssm_out", (site.settings.width, values))

    def __call__(self, x: Array, step: Step, add_to: Array) -> Array:
        assert step.delta_rule
        weights = DeltaWeights(*(vector.array for vector in self._vectors))
        mixed = step.delta_rule(self._state_layer, weights, step.entries, *self._inputs(x), *self._rates(x))
        return self._output(mixed, add_to=add_to)
