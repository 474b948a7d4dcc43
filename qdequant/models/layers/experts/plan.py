"""How many slots a budget gives the cache."""

from collections.abc import Sequence
from typing import NamedTuple

from qdequant.ops.linear.call import ExpertPool


class LayerSize(NamedTuple):
    experts: int
    experts_per_token: int
    expert_bytes: int
    """All of one expert's matrices, each padded to whole vectors."""

    @property
    def nbytes(self) -> int:
        return self.experts * self.expert_bytes


class ExpertPlan(NamedTuple):
    pool: ExpertPool
    layers: Sequence[LayerSize]

    @property
    def host_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers if self.caches(layer))

    @property
    def share(self) -> float:
        """The part of the experts on the host that the pool holds."""
        return self.pool.slots / sum(layer.experts for layer in self.layers if self.caches(layer))

    @property
    def usual_miss_rate(self) -> float:
        """A fit to what is reported of Qwen3-30B-A3B: 26%, 11% and 4% with 19%, 38% and 64% of its experts cached."""
        return 0.35 * (1 - self.share) ** 2

    def caches(self, layer: LayerSize) -> bool:
        """If not, the layer's experts all stay on the GPU."""
        return layer.expert_bytes <= self.pool.slot_bytes


def least_bytes(layers: Sequence[LayerSize]) -> int:
    """The budget that holds one token's experts in any layer."""
    return max(layer.experts_per_token for layer in layers) * max(layer.expert_bytes for layer in layers)


def plan_cache(layers: Sequence[LayerSize], budget: int) -> ExpertPlan | None:
    """None if the budget holds all experts. It must be at least `least_bytes`.

    Every slot fits the largest expert. So a few layers of a finer type may cost less if they stay whole on the GPU.
    """
    if budget >= sum(layer.nbytes for layer in layers):
        return None
    plans = []
    for slot_bytes in {layer.expert_bytes for layer in layers}:
        slots = (budget - sum(layer.nbytes for layer in layers if layer.expert_bytes > slot_bytes)) // slot_bytes
        if slots >= max(layer.experts_per_token for layer in layers if layer.expert_bytes <= slot_bytes):
            plans.append(ExpertPlan(ExpertPool(slots, slot_bytes), layers))
    return max(plans, key=lambda plan: plan.share)
