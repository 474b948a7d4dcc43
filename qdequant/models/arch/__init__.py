"""One file for each family of models. Its `build` reads the tensors, and makes a decoder of them."""

from collections.abc import Callable

from qdequant.models.arch import deepseek2, gemma3, gemma4, gpt_oss, llama, mistral3, qwen, qwen4exp, qwen35
from qdequant.models.layers.context import LayerLoader
from qdequant.models.layers.decoder import Decoder
from qdequant.models.layers.mtp import MtpLayers

ARCHITECTURES: dict[str, Callable[[LayerLoader], Decoder]] = {
    "llama": llama.build,
    "qwen2": qwen.build,
    "qwen3": qwen.build,
    "qwen3moe": qwen.build,
    "qwen3next": qwen35.build,
    "qwen35": qwen35.build,
    "qwen35moe": qwen35.build,
    "qwen4exp": qwen4exp.build,
    "mistral3": mistral3.build,
    "gemma3": gemma3.build,
    "gemma4": gemma4.build,
    "gpt-oss": gpt_oss.build,
    "deepseek2": deepseek2.build,
}
"""By `general.architecture`."""

MTP_BLOCKS: dict[str, Callable[[LayerLoader], MtpLayers]] = {
    "qwen3next": qwen35.mtp_layers,
    "qwen35": qwen35.mtp_layers,
    "qwen35moe": qwen35.mtp_layers,
    "qwen4exp": qwen4exp.mtp_layers,
    "deepseek2": deepseek2.mtp_layers,
}
"""The layers of an architecture's block for multi-token prediction, if it has one."""
