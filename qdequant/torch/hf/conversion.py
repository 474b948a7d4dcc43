"""What llama.cpp's converter does to transformers' tensors: their names, their order, and which it may fuse."""

from collections.abc import Container, Iterator
from typing import Any

import gguf

from qdequant.models.checkpoint.names import FUSED
from qdequant.torch.reordered import Reordering

MODEL_TYPES = {
    "llama": "llama",
    "mistral3": "ministral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen35": "qwen3_5_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
}
"""transformers' `model_type` for each dense `general.architecture`."""

FUSED_KEY = "gguf_fused_tensors"
"""The field of a loaded model's config that names the file's fused matrices, which an adapter must fit."""

_ARCHITECTURE_IDS = {name: own for own, name in gguf.MODEL_ARCH_NAMES.items()}


class Conversion:
    """`config` is transformers', of the text model."""

    def __init__(self, architecture: str, config: Any) -> None:
        self.architecture, self._config = architecture, config
        self._names = gguf.get_tensor_name_map(_ARCHITECTURE_IDS[architecture], config.num_hidden_layers)

    def file_name(self, name: str) -> str | None:
        """A file's name for an entry of the causal LM's state dict."""
        name = name.replace(".dt_bias", ".dt_proj.bias").replace(".layer_scalar", ".layer_scalar.weight")
        return self._names.get_name(name, try_suffixes=(".weight", ".bias"))

    def reordering(self, file_name: str) -> Reordering | None:
        """From transformers' order to the file's, if they differ."""
        config, role = self._config, role_of(file_name)
        if self.architecture in ("llama", "mistral3") and role in ("attn_q", "attn_k"):
            head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
            return Reordering(2, head_dim // 2, 1)  # the channels that RoPE pairs become neighbours
        if self.architecture != "qwen35" or config.linear_num_value_heads == config.linear_num_key_heads:
            return None
        key_heads = config.linear_num_key_heads  # value heads that were grouped by these come to take turns
        heads = Reordering(key_heads, config.linear_num_value_heads // key_heads, config.linear_value_head_dim)
        return {
            **dict.fromkeys(
                ("attn_qkv", "ssm_conv1d"), heads._replace(start=2 * key_heads * config.linear_key_head_dim)
            ),
            **dict.fromkeys(("ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt"), heads._replace(run=1)),
            "attn_gate": heads,
            "ssm_out": heads._replace(of_columns=True),
        }.get(role)

    def adds_one(self, file_name: str) -> bool:
        """Whether the tensor is a norm's weight that transformers keeps as its distance from 1."""
        role = role_of(file_name)
        return self.architecture in ("gemma3", "qwen35") and role.endswith("_norm") and role != "ssm_norm"

    def fusions(self, names: Container[str]) -> Iterator[tuple[str, list[str]]]:
        """Each tensor that a file may hold in place of several of `names`, with those in the order of their rows."""
        for layer in range(self._config.num_hidden_layers):
            for fused, roles in FUSED.items():
                for kind in "weight", "bias":
                    parts = [f"blk.{layer}.{role}.{kind}" for role in roles]
                    if all(part in names for part in parts):
                        yield f"blk.{layer}.{fused}.{kind}", parts


def role_of(file_name: str) -> str:
    """Such as "attn_q" for "blk.3.attn_q.weight"."""
    return file_name.split(".")[2 if file_name.startswith("blk.") else 0]
