"""The parts of a layer that take each row alone."""

from qdequant.device import Array
from qdequant.models.glue import GATES
from qdequant.models.site import Site
from qdequant.models.steps import Step
from qdequant.ops.linear.call import ACTIVATIONS


class FeedForward:
    def __init__(self, site: Site) -> None:
        self._network = _GatedNetwork(site, "")

    def __call__(self, x: Array, step: Step, add_to: Array) -> Array:
        return self._network.down(self._network.hidden(x), add_to=add_to)


class Experts:
    def __init__(self, site: Site) -> None:
        has_shared = site.settings.architecture.has_shared_expert
        self._glue, self._experts = site.glue, _GatedNetwork(site, "_exps", site.settings.experts)
        self._shared = _GatedNetwork(site, "_shexp") if has_shared else None
        shared_gate = {"ffn_gate_inp_shexp": 1} if has_shared else {}
        self._router = site.projections(ffn_gate_inp=site.settings.experts, **shared_gate)

    def __call__(self, x: Array, step: Step, add_to: Array) -> Array:
        logits, *shared_gate = self._router(x)
        if self._shared:
            add_to = self._shared.down(self._glue.gate("sigmoid", self._shared.hidden(x), *shared_gate), add_to=add_to)
        ids, weights = self._glue.route(logits)
        hidden = self._experts.hidden(x[:, None], ids)
        return self._experts.down(hidden, experts=ids, expert_weights=weights, add_to=add_to)


class _GatedNetwork:
    """One product gives the hidden values wherever `linear` has the activation, and the file its two matrices."""

    def __init__(self, site: Site, suffix: str, *experts: int) -> None:
        self._glue, self._activation = site.glue, site.settings.architecture.activation
        up, gate, both = (f"ffn_{name}{suffix}" for name in ("up", "gate", "gate_up"))
        width, self._gate = site.settings.width, None
        self._is_stacked = self._activation in GATES and site.has(f"{both}.weight")
        self.down = site.projection(f"ffn_down{suffix}", (*experts, width, None))
        shape = *experts, self.down.inputs, width
        if self._is_stacked:
            self._up = site.projection(both, (*experts, 2 * self.down.inputs, width))
        elif self._activation in GATES and (self._activation not in ACTIVATIONS or site.has(f"{gate}.bias")):
            self._up, self._gate = site.projection(up, shape), site.projection(gate, shape)
        else:
            self._up = site.projection(up, shape, gate)

    def hidden(self, x: Array, experts: Array = None) -> Array:
        if self._is_stacked:
            both, size = self._up(x, experts=experts), self.down.inputs
            return self._glue.gate(self._activation, both[..., size:], both[..., :size])
        if self._gate:
            return self._glue.gate(self._activation, self._up(x, experts=experts), self._gate(x, experts=experts))
        return self._up(x, activation=self._activation, experts=experts)
