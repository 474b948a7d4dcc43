"""The one decoder that all architectures share."""

import functools
import math
from typing import NamedTuple

import numpy as np

from qdequant.device import Array, Backend
from qdequant.dtypes import FLOAT32
from qdequant.files.model import StoredModel
from qdequant.models.feed_forward import Experts, FeedForward
from qdequant.models.glue import Branch, Glue
from qdequant.models.mixers import Attention, DeltaNet, RopeTable
from qdequant.models.projections import Projection
from qdequant.models.rope import Rope
from qdequant.models.settings import Settings
from qdequant.models.site import Part, Site
from qdequant.models.steps import Step
from qdequant.models.weights import Resident, Weights
from qdequant.ops.dequantize.launch import launch_dequantize

_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)


class Stream(NamedTuple):
    """The residual stream, in float32. Its last branch may be left for the next norm to add."""

    values: Array
    branch: Branch | None = None


class Decoder:
    def __init__(self, backend: Backend, settings: Settings, model: StoredModel, progress: bool) -> None:
        self._backend, self._settings, self._glue = backend, settings, Glue(backend, settings)
        site = Site(backend, settings, weights := Weights(model), self._glue)
        self._embedding = weights.matrix("token_embd.weight", (None, settings.width))
        self.vocabulary = self._embedding.layout.shape[0]
        self._sublayers = _read_layers(site)
        self._output_norm = _Norm(site, "output_norm")
        if site.has("output.weight"):
            self._output = site.projection("output", self._embedding.layout.shape)
        else:
            self._output = Projection(backend, self._embedding, Resident())
        weights.ignore_layers(range(settings.layers, settings.stored_layers))
        weights.upload(backend, settings.name, progress)

    def run(self, step: Step) -> Stream:
        stream = Stream(self._backend.memory.scratch((len(step.tokens), self._settings.width), FLOAT32))
        launch_dequantize(self._backend, self._embedding.packed, stream.values, step.tokens)
        if self._settings.architecture.scales_embedding:
            self._glue.scale(stream.values, math.sqrt(self._settings.width))
        for sublayer in self._sublayers:
            stream = sublayer(stream, step)
        return stream

    def logits(self, stream: Stream, rows: Array, out: Array = None) -> Array:
        logits = self._output(self._output_norm(stream, rows), out=out)
        if self._settings.logit_cap:
            self._glue.soft_cap(logits, self._settings.logit_cap)
        return logits


class _Norm:
    def __init__(self, site: Site, name: str) -> None:
        values = site.weights.values(f"{site.prefix}{name}.weight", (site.settings.width,))
        self._glue, self._weight = site.glue, site.weights.keep(values)
        largest_result = float(np.abs(values).max()) * math.sqrt(values.size)
        self._fits_float16 = largest_result < _LARGEST_FLOAT16

    def __call__(self, stream: Stream, rows: Array = None) -> Array:
        return self._glue.normalize(*stream, self._weight.array, self._fits_float16, rows)


class _Sublayer:
    """A part between its norms."""

    def __init__(self, site: Site, norm: str, part: Part, branch_norm: str) -> None:
        self._norm, self._part, self._branch_norm = _Norm(site, norm), part, None
        if site.settings.architecture.has_branch_norms:
            self._branch_norm = site.vector(f"{branch_norm}.weight", site.settings.width)

    def __call__(self, stream: Stream, step: Step) -> Stream:
        x = self._norm(stream)
        if self._branch_norm:
            return Stream(stream.values, Branch(self._part(x, step, None), self._branch_norm.array))
        return Stream(self._part(x, step, stream.values))


def _read_layers(model: Site) -> list[_Sublayer]:
    settings, sublayers = model.settings, []
    rope_table = functools.cache(functools.partial(_rope_table, model.weights))
    for number, (is_recurrent, window) in enumerate(zip(settings.are_recurrent, settings.windows, strict=True)):
        site = model._replace(prefix=f"blk.{number}.")
        among_its_kind = settings.are_recurrent[:number].count(is_recurrent)
        rope = rope_table(settings.local_rope if window else settings.rope)
        mixer = DeltaNet(site, among_its_kind) if is_recurrent else Attention(site, among_its_kind, rope)
        network = Experts(site) if settings.experts else FeedForward(site)
        sublayers.append(_Sublayer(site, "attn_norm", mixer, "post_attention_norm"))
        sublayers.append(_Sublayer(site, settings.architecture.feed_forward_norm, network, "post_ffw_norm"))
    return sublayers


def _rope_table(weights: Weights, rope: Rope) -> RopeTable:
    name = "rope_freqs.weight"
    divisors = weights.values(name, (rope.channels // 2,)) if name in weights else None
    return RopeTable(weights.keep(rope.frequencies(divisors)), rope.magnitude)
