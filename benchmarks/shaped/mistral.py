"""Ministral 3 and Devstral 2: Llama's layer, with YaRN and queries that grow with their position."""

from dataclasses import dataclass

from benchmarks.shaped.llama import Llama
from benchmarks.shaped.shape import Keys, Shape, Yarn


@dataclass(frozen=True)
class Mistral3(Llama):
    temperature_scale: float = 0.1

    def keys(self, shape: Shape) -> Keys:
        return super().keys(shape) | {"attention.temperature_scale": self.temperature_scale}


_8B = Shape(
    "mistral3",
    Mistral3(),
    layers=34,
    width=4096,
    heads=32,
    kv_heads=8,
    ffn=14336,
    vocabulary=131072,
    rope_base=1e6,
    yarn=Yarn(16.0, 16384, log_multiplier=1.0),
    context=262144,
)

SHAPES = {
    "ministral3-3b": _8B._replace(layers=26, width=3072, ffn=9216, has_tied_output=True),
    "ministral3-8b": _8B,
    "ministral3-14b": _8B._replace(layers=40, width=5120, ffn=16384, rope_base=1e9),
    "devstral-small-2": _8B._replace(
        layers=40, width=5120, ffn=32768, rope_base=1e8, yarn=Yarn(48.0, 8192, log_multiplier=1.0), context=393216
    ),
    "devstral-2-123b": _8B._replace(
        family=Mistral3(temperature_scale=0.0),
        layers=88,
        width=12288,
        heads=96,
        ffn=28672,
        yarn=Yarn(64.0, 4096, log_multiplier=0.0, beta_fast=4.0),
        default_layers=4,
    ),
}
