"""What sets each architecture apart from Llama. Biases, experts and a tied output go by what a file holds."""

from typing import NamedTuple


class Architecture(NamedTuple):
    rope_by_halves: bool = True
    """Whether RoPE pairs a channel of a head's first half with one of its second, and not with its neighbour."""
    has_head_norms: bool = False
    has_sinks: bool = False
    has_gated_attention: bool = False
    """Whether each query head is followed by a gate for its result."""
    attention_interval: int = 1
    """Every so many layers attend, and the others follow the gated delta rule."""
    global_interval: int = 0
    """Where a file has a sliding window, every so many layers look past it. 0 if no layer ever has one."""
    has_plain_local_rope: bool = False
    """Whether layers with a window have the default base and no scaling, whatever the others have."""
    feed_forward_norm: str = "ffn_norm"
    has_branch_norms: bool = False
    """Whether a branch is normalized again before it is added to the stream."""
    activation: str = "silu"
    has_shared_expert: bool = False
    scales_embedding: bool = False
    layers_scaled_by_width: int = 0
    """The model of this many layers divides its scores by the root of width / heads. No key says so."""


_QWEN3 = Architecture(has_head_norms=True)
_QWEN35 = _QWEN3._replace(has_gated_attention=True, attention_interval=4, feed_forward_norm="post_attention_norm")

ARCHITECTURES = {
    "llama": Architecture(rope_by_halves=False),
    "qwen2": Architecture(),
    "qwen3": _QWEN3,
    "qwen3moe": _QWEN3,
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35._replace(has_shared_expert=True),
    "gemma3": Architecture(
        has_head_norms=True,
        global_interval=6,
        has_plain_local_rope=True,
        has_branch_norms=True,
        activation="gelu_tanh",
        scales_embedding=True,
        layers_scaled_by_width=62,
    ),
    "gpt-oss": Architecture(
        has_sinks=True, global_interval=2, feed_forward_norm="post_attention_norm", activation="clamped"
    ),
}
