"""One file for each family of models. Its `build` reads the tensors, and makes a decoder of them."""

from collections.abc import Callable

from qdequant.models.arch import gemma3, gpt_oss, llama, mistral3, qwen, qwen35
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder, ResidualBlock

ARCHITECTURES: dict[str, Callable[[LayerLoader], Decoder]] = {
    "llama": llama.build,
    "qwen2": qwen.build,
    "qwen3": qwen.build,
    "qwen3moe": qwen.build,
    "qwen3next": qwen35.build,
    "qwen35": qwen35.build,
    "qwen35moe": qwen35.build,
    "mistral3": mistral3.build,
    "gemma3": gemma3.build,
    "gpt-oss": gpt_oss.build,
}
"""By `general.architecture`."""

MTP_BLOCKS: dict[str, Callable[[LayerLoader], list[ResidualBlock]]] = {
    "qwen35": qwen35.mtp_blocks,
    "qwen35moe": qwen35.mtp_blocks,
}
"""The residual blocks of an architecture's layer for multi-token prediction, if it has one."""
