"""What the parts of a model are built from. Each reads its own tensors, by the names that llama.cpp gives them."""

from typing import NamedTuple, Protocol

from qdequant.device import Array, Backend
from qdequant.models.glue import Glue
from qdequant.models.projections import Projection, Projections
from qdequant.models.settings import Settings
from qdequant.models.steps import Step
from qdequant.models.weights import Resident, Shape, Weights


class Part(Protocol):
    def __call__(self, x: Array, step: Step, add_to: Array) -> Array:
        """Maps normalized rows to a branch, which it adds to the stream if it is given that."""


class Site(NamedTuple):
    backend: Backend
    settings: Settings
    weights: Weights
    glue: Glue
    prefix: str = ""

    def has(self, name: str) -> bool:
        return self.prefix + name in self.weights

    def vector(self, name: str, *shape: int) -> Resident:
        return self.weights.vector(self.prefix + name, shape)

    def projection(self, name: str, shape: Shape, gate: str = "") -> Projection:
        return Projection.read(self.backend, self.weights, self.prefix + name, shape, gate and self.prefix + gate)

    def projections(self, fused: str = "", /, **outputs: int) -> Projections:
        named = {self.prefix + name: rows for name, rows in outputs.items()}
        return Projections(self.backend, self.weights, named, self.settings.width, fused and self.prefix + fused)
