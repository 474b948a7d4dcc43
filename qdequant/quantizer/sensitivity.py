"""How much each tensor's relative error costs the model's output: as measured on a text, or else as is usual."""

import re
import statistics
from collections.abc import Mapping, Sequence

from qdequant.formats import Format
from qdequant.quantizer.plan import TensorPlan
from qdequant.quantizer.roles import Role, layer_of, role_of

Divergences = Mapping[str, tuple[Format, float]]
"""For some tensors, a type and the KL that the tensor alone causes in it."""

# The KL of one relative error, over that in a middle layer's `ffn_up`. The roles' are rounded from probes of
# SmolLM2-135M, and the rest from the Fisher information of its three sizes. A tensor's size hardly matters in them, so
# small tensors earn more bits.
_BY_ROLE = {Role.QUERIES: 0.3, Role.KEYS: 0.4, Role.VALUES: 0.9, Role.ATTENTION_OUTPUT: 0.5, Role.GATE: 0.7}
_FUSED_NAMES, _FUSED = r"attn_qkv|gate_up", 1.7
_FIRST_LAYER, _LAST_LAYER, _LAST_BUT_ONE = 2.0, 3.0, 2.0
"""Factors on the feed-forward and on attention's output."""
_OUTPUT, _EMBEDDING = 3.0, 0.25
"""Times the number of layers."""

_LEAST_SHARE = 1 / 8
"""Of the usual cost. A tensor that does nothing in a few short chunks may matter elsewhere."""


def sensitivities(
    tensors: Sequence[TensorPlan], errors: Mapping[str, Mapping[Format, float]], divergences: Divergences, is_tied: bool
) -> list[float]:
    """For each tensor, the factor from its relative squared error to the loss."""
    layers = 1 + max(max(layer_of(tensor.name) for tensor in tensors), 0)
    usual = {tensor.name: _usual(tensor.name, layers, is_tied) for tensor in tensors}
    measured = {
        name: divergence / error
        for name, (format, divergence) in divergences.items()
        if divergence and (error := errors[name].get(format))
    }
    unit = statistics.median(measured[name] / usual[name] for name in measured) if measured else 1
    floors = {name: own * (_LEAST_SHARE if name in divergences else 1) for name, own in usual.items()}
    return [max(measured.get(name, 0) / unit, floor) for name, floor in floors.items()]


def _usual(name: str, layers: int, is_tied: bool) -> float:
    role = role_of(name)
    if role is Role.OUTPUT or (name == "token_embd.weight" and is_tied):
        return _OUTPUT * layers
    if role is Role.EMBEDDING:
        return _EMBEDDING * layers
    cost, layer = _FUSED if re.search(_FUSED_NAMES, name) else _BY_ROLE.get(role, 1.0), layer_of(name)
    if layer < 0 or not (role is Role.ATTENTION_OUTPUT or "ffn_" in name):
        return cost
    return cost * {layers - 2: _LAST_BUT_ONE, layers - 1: _LAST_LAYER, 0: _FIRST_LAYER}.get(layer, 1)
