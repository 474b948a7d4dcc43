"""What llama.cpp asks of a model's types: the tensors that it never quantizes, and those that must be float32."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import MODEL_ARCH_NAMES, Keys

from qdequant.formats import Format, find_format

# With `_ELEMENTWISE`, the matrices that llama-quantize leaves alone, as of the llama.cpp in llama-cpp-python 0.3.38.
_LEFT_ALONE = (
    r"ffn_gate_(inp|tid2eid)\.weight|engram_gate\.weight|indexer\.[qk]_proj\.weight",  # routers and gates
    r"^position_embd\.weight$|\.position_embd|attn_rel_b\.weight|\.rel_pos",
    r"conv2d_spatial\.weight|conv_dw|^a\.conv1d\.",
    r"altup|laurel|per_layer_model_proj",  # Gemma 3n
    r"time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight",  # RWKV
    r"sam\.(pos_embd|neck\.|net_)|\.patch_(embd|merger)",  # vision
    r"^a\.gen\.wav\.quant\.|a\.rvq\.codebook|mm\.a\.code_embd",  # audio
)
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_LEFT_ALONE_BY_ARCHITECTURE = {
    "clip": r"^mm\.input_projection\.",  # our addition: Gemma 3 transposes it, which no block type allows
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight",
    **dict.fromkeys(("inkling2", "inkling2_loop"), r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"),
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": "hc_",
    "zaya1": "ffn_router_|cca_conv_grp",
}

_ELEMENTWISE = r"_norm\.weight|ple_norm_|ssm_conv1d|shortconv\.conv\.weight|^token_types\.weight$"
"""Weights of several axes that meet no matrix product. ggml's other operations abort on anything but float32."""
_WEIGHT = r"weight(\.\d+|_v)?$|\.lora_[ab]$"
"""The names of weights. Any other tensor is a bias, a scale or the like."""
_WITH_CONVOLUTIONS = ("clip", "wavtokenizer-dec")


class LlamaCppModel(NamedTuple):
    architecture: str

    def keeps(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether a tensor must stay unquantized."""
        own = _LEFT_ALONE_BY_ARCHITECTURE.get(self.architecture)
        pattern = "|".join(filter(None, [_ELEMENTWISE, *_LEFT_ALONE, own]))
        is_matrix = name.endswith("weight") and any(size > 1 for size in shape[:-1])
        return not is_matrix or self._is_convolution(name, shape) or bool(re.search(pattern, name))

    def runnable_format(self, name: str, shape: tuple[int, ...], format: Format) -> Format:
        """`format`, or F32 for a tensor that llama.cpp can use in no other type."""
        is_matrix = len(shape) > 1 or "ffn_gate_inp" in name  # a shared expert's gate is a matrix of one row
        is_multiplied = is_matrix and re.search(_WEIGHT, name) and not re.search(_ELEMENTWISE, name)
        return format if is_multiplied and format.name != "F64" else find_format("F32")

    def array_format(self, name: str, shape: tuple[int, ...], format: Format) -> Format:
        """The type in which to store floats that came without a ggml type, as a state dict's do."""
        is_conv1d = len(shape) == 3 and (name.startswith("a.conv1d.") or self.architecture == "wavtokenizer-dec")
        if is_conv1d and name.endswith("weight"):  # which builds such as b9222 take in no other type
            return find_format("F16")
        if self.keeps(name, shape) and ".lora_" not in name:
            return find_format("F32")
        return self.runnable_format(name, shape, format)

    def _is_convolution(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether a tensor is a kernel in an image or audio model, where each operation takes only some types."""
        return self.architecture in _WITH_CONVOLUTIONS and len(shape) > 2 and "_exps." not in name


def is_for_llama_cpp(metadata: Mapping[str, Any], architecture: str) -> bool:
    """Whether llama.cpp reads such a file. An architecture too new for gguf-py still states its count of layers."""
    return (
        architecture in (*MODEL_ARCH_NAMES.values(), "controlvector")
        or Keys.LLM.BLOCK_COUNT.format(arch=architecture) in metadata
        or metadata.get(Keys.General.TYPE) == "imatrix"
    )
