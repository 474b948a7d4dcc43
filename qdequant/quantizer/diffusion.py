"""The mixes for diffusion models, as ComfyUI-GGUF's build of llama-quantize has them."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from qdequant.files.diffusion import DiffusionModel
from qdequant.files.header import Entry
from qdequant.formats import Format, find_format
from qdequant.quantizer.rules import Mix

_VALUES = re.compile(r"(attn_v|\.(to_)?v|\.attn\.w[12]v|_attn\.v_proj)\.weight")
_FUSED_QKV = re.compile(r"(attn[_.]|attention\.)qkv\.weight")
_FFN_DOWN = re.compile(
    r"ffn_down|(experts(\..*)?\.w2|\.(ffn\.2|ff\.net\.2|mlp\.layer2|adaln_modulation_mlp\.2|feed_forward\.w2))\.weight"
)
_FINER_TYPES = {
    _VALUES: {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K", "Q4_K_M": "Q6_K", "Q5_K_M": "Q6_K"},
    _FUSED_QKV: {"Q3_K_M": "Q4_K", "Q3_K_L": "Q4_K", "Q4_K_M": "Q5_K", "Q5_K_M": "Q6_K"},
    _FFN_DOWN: {
        "Q3_K_M": "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K",
        "Q4_K_M": "Q6_K",
        "Q5_K_M": "Q6_K",
        "Q4_0": "Q4_1",
        "Q5_0": "Q5_1",
    },
}
"""For each role, the mixes that give it another type than their base."""
_FIRST_VALUES_IN_Q5_K = {"Q3_K_M": 2, "Q4_K_S": 4}


def is_quantizable(model: DiffusionModel, entry: Entry) -> bool:
    """Whether a tensor is a single matrix in an inner layer. A convolution is one if it is listed as rows of 256."""
    return math.prod(entry.shape[:-2]) == 1 and not model.keeps(entry.name)


def choose_formats(entries: Sequence[Entry], mix: Mix) -> Iterator[tuple[str, Format]]:
    """Each tensor's name and type, before any fallback. The value matrices are counted in the file's order."""
    values_seen = itertools.count()
    for entry in entries:
        role = next((role for role in _FINER_TYPES if role.search(entry.name)), None)
        if role is _VALUES and next(values_seen) < _FIRST_VALUES_IN_Q5_K.get(mix.name, 0):
            type_name = "Q5_K"
        else:
            type_name = _FINER_TYPES[role].get(mix.name, mix.base.name) if role else mix.base.name
        yield entry.name, find_format(type_name)


def with_fallback(format: Format, columns: int) -> Format:
    """`format`, or F16 where a row is not whole blocks."""
    return find_format("F16") if columns % format.block_values else format
