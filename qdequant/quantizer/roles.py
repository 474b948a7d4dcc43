"""What llama.cpp's mixes know of a tensor: its role, its layer, and the model that it belongs to."""

import collections
import enum
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gguf import Keys

from qdequant.errors import FormatError
from qdequant.files.header import Entry
from qdequant.files.model_kinds import architecture_of


class Role(enum.Enum):
    """A tensor's part in the model. It has the first role whose pattern is found in its name."""

    OUTPUT = r"^output\.weight$"
    EMBEDDING = r"^(per_layer_)?token_embd\.weight$"
    VALUES = r"attn_(v|qkv|qkv_gate|kv_b)\.weight"
    KEYS = r"attn_k\.weight"
    QUERIES = r"attn_q\.weight"
    ATTENTION_OUTPUT = r"attn_output\.weight"
    UP = "ffn_up"
    GATE = "ffn_gate"
    DOWN = "ffn_down"
    OTHER = ""


_LAYER = re.compile(r"blk\.([0-9]{1,9})")
_LAYERS_OF_70B = {"llama": 80, "llama-embed": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


class ModelInfo(NamedTuple):
    """The properties of a whole model that mixes depend on."""

    architecture: str
    layers: int
    experts: int
    group: int
    """Query heads for each key head, in the first layer."""
    is_70b: bool
    is_tied: bool
    """Whether the embedding is the output matrix too."""
    has_imatrix: bool


class TensorInfo(NamedTuple):
    model: ModelInfo
    entry: Entry
    role: Role
    ordinal: int
    """How many tensors of this role came before it."""
    layer: int
    layers: int
    """The number of layers that `layer` is counted in. For values, both count the value matrices alone."""


def role_of(name: str) -> Role:
    return next(role for role in Role if re.search(role.value, name))


def model_info(metadata: Mapping[str, Any], entries: Sequence[Entry], has_imatrix: bool) -> ModelInfo:
    architecture = architecture_of(metadata)

    def count(template: str, default: int) -> int:
        value = metadata.get(key := template.format(arch=architecture), default)
        first = value[0] if isinstance(value, list) and value else value
        if not isinstance(first, int) or first < 0:
            raise FormatError(f"metadata key {key!r} must be a count, found {first!r}")
        return first

    layers = count(Keys.LLM.BLOCK_COUNT, 1 + max((layer_of(entry.name) for entry in entries), default=-1))
    heads = count(Keys.Attention.HEAD_COUNT, 0)
    key_heads, experts = count(Keys.Attention.HEAD_COUNT_KV, heads), count(Keys.LLM.EXPERT_COUNT, 0)
    is_65b = architecture.startswith("llama") and heads == key_heads
    is_70b = _LAYERS_OF_70B.get(architecture) == layers and not is_65b
    is_tied = all(entry.name != "output.weight" for entry in entries)
    return ModelInfo(architecture, layers, experts, key_heads and heads // key_heads, is_70b, is_tied, has_imatrix)


def tensor_infos(model: ModelInfo, entries: Sequence[Entry], chosen: Sequence[Entry]) -> Iterator[TensorInfo]:
    """Describes the `chosen` among all `entries`. llama.cpp counts them by layer and name, and skips the others."""
    value_matrices = sum(role_of(entry.name) is Role.VALUES for entry in entries)
    seen: collections.Counter[Role] = collections.Counter()
    for entry in sorted(chosen, key=lambda entry: (layer_of(entry.name), entry.name)):
        role = role_of(entry.name)
        if role is Role.EMBEDDING and model.is_tied:
            role = Role.OUTPUT
        ordinal = seen[role]
        seen[role] += 1
        if role is Role.VALUES:
            yield TensorInfo(model, entry, role, ordinal, ordinal, value_matrices)
        else:  # a layer with experts may have several tensors of a role
            yield TensorInfo(
                model, entry, role, ordinal, layer_of(entry.name) if model.experts > 1 else ordinal, model.layers
            )


def layer_of(name: str) -> int:
    """-1 for a tensor outside the layers."""
    return int(found[1]) if (found := _LAYER.match(name)) else -1
