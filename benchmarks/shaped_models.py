"""Writes GGUF files with the shapes and types of well-known models, for timing.

Their weights are real blocks in a random order, so values stay finite and mean nothing. They have no tokenizer,
unless a made-up one is asked for.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as T
from numpy.typing import NDArray

from benchmarks.made_up_vocabulary import add_vocabulary, textless_ids
from qdequant.files.header import Entry
from qdequant.quantizer.choices import choose_types
from qdequant.quantizer.mixes import MIXES

_POOL_BLOCKS = 1 << 22  # more only for a tensor that has more
_NORM_WEIGHT = 0.1  # the blocks' values are large, and this keeps activations within float16


class DeltaRule(NamedTuple):
    key_heads: int
    value_heads: int
    head_dim: int
    taps: int
    attention_interval: int


class Shape(NamedTuple):
    architecture: str
    mix: str | Callable[[int, int], dict[str, T]]
    """The name of a mix of llama-quantize, or the type of each matrix, given its layer and the number of layers."""
    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn: int
    vocabulary: int
    head_dim: int = 128
    rope_dims: int = 128
    rope_base: float = 5e5
    rope_sections: tuple[int, ...] = ()
    context: int = 131072
    epsilon: float = 1e-5
    experts: int = 0
    used_experts: int = 0
    has_shared_expert: bool = False
    delta_rule: DeltaRule | None = None
    window: int = 0
    has_tied_output: bool = False
    has_mtp: bool = False
    """Whether a block for multi-token prediction follows the `layers`."""

    @property
    def stored_layers(self) -> int:
        return self.layers + self.has_mtp


def _q4_k_m(layer: int, layers: int) -> dict[str, T]:
    edge = layers // 8
    finer = T.Q6_K if not edge <= layer < layers - edge or (layer - edge) % 3 == 2 else T.Q4_K
    plain = ("token_embd", "attn_q", "attn_k", "attn_output", "ffn_gate", "ffn_up")
    return dict.fromkeys(plain, T.Q4_K) | {"output": T.Q6_K, "attn_v": finer, "ffn_down": finer}


def _dynamic_2_bit(layer: int, layers: int) -> dict[str, T]:
    """Like the published mixes, whose types vary from layer to layer and are finer for what writes to the stream."""

    def in_turn(*types: T) -> T:
        return types[layer % len(types)]

    return {
        "token_embd": T.Q2_K,
        "output": T.Q4_K,
        **dict.fromkeys(("attn_q", "attn_k", "attn_qkv"), in_turn(T.IQ2_XXS, T.IQ2_XS, T.IQ2_S)),
        "attn_v": T.IQ3_XXS,
        "attn_output": T.IQ3_S,
        "attn_gate": T.IQ3_XXS,
        "ssm_alpha": T.Q8_0,
        "ssm_beta": T.Q8_0,
        "ssm_out": T.Q4_K,
        **dict.fromkeys(("ffn_gate", "ffn_up"), in_turn(T.IQ2_XXS, T.IQ2_S, T.IQ2_XS, T.IQ2_XXS, T.IQ3_XXS)),
        "ffn_down": in_turn(T.IQ3_S, T.Q2_K, T.IQ2_S, T.IQ3_XXS, T.Q2_K),
    }


_QWEN35: dict[str, Any] = {
    "vocabulary": 248320,
    "head_dim": 256,
    "rope_dims": 64,
    "rope_base": 1e7,
    "rope_sections": (11, 11, 10, 0),
    "context": 262144,
    "epsilon": 1e-6,
}
_QWEN35_RULE = DeltaRule(key_heads=16, value_heads=32, head_dim=128, taps=4, attention_interval=4)
_QWEN35_27B = Shape(
    "qwen35",
    "Q4_K_M",
    layers=64,
    width=5120,
    heads=24,
    kv_heads=4,
    ffn=17408,
    delta_rule=_QWEN35_RULE._replace(value_heads=48),
    has_mtp=True,
    **_QWEN35,
)

SHAPES = {
    "llama-8b": Shape("llama", _q4_k_m, layers=32, width=4096, heads=32, kv_heads=8, ffn=14336, vocabulary=128256),
    "qwen3-8b": Shape("qwen3", _q4_k_m, layers=36, width=4096, heads=32, kv_heads=8, ffn=12288, vocabulary=151936),
    "qwen3-30b-a3b": Shape(
        "qwen3moe",
        _q4_k_m,
        layers=48,
        width=2048,
        heads=32,
        kv_heads=4,
        ffn=768,
        vocabulary=151936,
        experts=128,
        used_experts=8,
    ),
    "qwen3.5-9b": Shape(
        "qwen35",
        _dynamic_2_bit,
        layers=32,
        width=4096,
        heads=16,
        kv_heads=4,
        ffn=12288,
        delta_rule=_QWEN35_RULE,
        **_QWEN35,
    ),
    "gemma3-12b": Shape(
        "gemma3",
        _q4_k_m,
        layers=48,
        width=3840,
        heads=16,
        kv_heads=8,
        ffn=15360,
        vocabulary=262208,
        head_dim=256,
        rope_dims=256,
        rope_base=1e6,
        epsilon=1e-6,
        window=1024,
        has_tied_output=True,
    ),
    "llama-1b": Shape(
        "llama",
        _q4_k_m,
        layers=16,
        width=2048,
        heads=32,
        kv_heads=8,
        ffn=8192,
        vocabulary=128256,
        head_dim=64,
        rope_dims=64,
        has_tied_output=True,
    ),
    "qwen3.5-27b": _QWEN35_27B,
    "qwen3.5-27b-iq3": _QWEN35_27B._replace(mix="IQ3_M"),
    "qwen3.5-35b-a3b": Shape(
        "qwen35moe",
        "Q4_K_M",
        layers=40,
        width=2048,
        heads=16,
        kv_heads=2,
        ffn=512,
        experts=256,
        used_experts=8,
        has_shared_expert=True,
        delta_rule=_QWEN35_RULE,
        has_mtp=True,
        **_QWEN35,
    ),
}
MTP_SHAPES = tuple(name for name, shape in SHAPES.items() if shape.has_mtp)
PLAIN_SHAPES = tuple(name for name in SHAPES if name not in MTP_SHAPES)

_SMALLEST_VOCABULARY = min(shape.vocabulary for shape in SHAPES.values())
_PROMPT_TOKENS = np.random.default_rng(0)


def fresh_prompt(length: int) -> list[int]:
    """Random ids of any shape's vocabulary. Each call gives others, so that no prefix cache has them."""
    prompt: list[int] = _PROMPT_TOKENS.integers(_SMALLEST_VOCABULARY, size=length).tolist()
    return prompt


class _Tensor(NamedTuple):
    name: str
    type: T
    shape: tuple[int, ...]

    def blocks(self) -> int:
        return math.prod(self.shape) // gguf.GGML_QUANT_SIZES[self.type][0]


def write(name: str, path: Path, vectors: Path, layers: int | None = None, *, has_vocabulary: bool = False) -> Path:
    """`vectors` is a GGUF with a tensor of each type, from which the blocks come."""
    shape = SHAPES[name] if layers is None else SHAPES[name]._replace(layers=layers)
    if shape.layers < 1:
        raise ValueError(f"layers must be at least 1, found {layers}")
    random = np.random.default_rng(0)
    tensors = _tensors(shape)
    pools = _pools(vectors, tensors, random)

    writer = gguf.GGUFWriter(path, shape.architecture)
    _add_metadata(writer, shape, has_vocabulary)
    for tensor in tensors:
        if tensor.type == T.F32:
            writer.add_tensor(tensor.name, _floats(tensor, random).astype(np.float32))
        else:
            # A view, which goes to the file as it is: memory holds the pools and no more.
            pool, count = pools[tensor.type], tensor.blocks()
            start = random.integers(len(pool) - count)
            rows = pool[start : start + count].reshape(*tensor.shape[:-1], -1)
            if has_vocabulary and tensor.name == ("token_embd.weight" if shape.has_tied_output else "output.weight"):
                rows = rows.copy()
                rows[textless_ids(shape.vocabulary)] = 0  # so that they are never among the likeliest
            writer.add_tensor(tensor.name, rows, raw_dtype=tensor.type)
    return _finish(writer, path)


def write_bfloat16(shape: Shape, path: Path) -> Path:
    """A model before it is quantized. Its matrices are views of one run of normal values, which repeats."""
    random, tensors = np.random.default_rng(0), _tensors(shape)
    largest = max(math.prod(tensor.shape) for tensor in tensors)
    values = gguf.quants.quantize(random.normal(0, 0.02, min(largest, 2**24)).astype(np.float32), T.BF16)
    pool = np.resize(values.view(np.uint16), largest)
    writer = gguf.GGUFWriter(path, shape.architecture)
    _add_metadata(writer, shape)
    for name, type, sizes in tensors:
        if type == T.F32:
            writer.add_tensor(name, _floats(_Tensor(name, type, sizes), random).astype(np.float32))
        else:
            writer.add_tensor(name, pool[: math.prod(sizes)].reshape(sizes), raw_dtype=T.BF16)
    return _finish(writer, path)


def _finish(writer: gguf.GGUFWriter, path: Path) -> Path:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _pools(vectors: Path, tensors: list[_Tensor], random: np.random.Generator) -> dict[T, NDArray[np.uint8]]:
    """Blocks of each type in a random order, from the last tensor in `vectors` that has the type."""
    largest = {tensor.type: tensor.blocks() for tensor in sorted(tensors, key=_Tensor.blocks) if tensor.type != T.F32}
    picks = {}
    for source in gguf.GGUFReader(vectors).tensors:
        if (type := source.tensor_type) in largest:
            blocks = np.asarray(source.data).reshape(-1, gguf.GGML_QUANT_SIZES[type][1])
            size = max(min(4 * largest[type], _POOL_BLOCKS), largest[type] + 1)
            picks[type] = blocks, random.integers(len(blocks), size=size)
    if missing := sorted(type.name for type in largest.keys() - picks.keys()):
        raise ValueError(f"{vectors} has no tensor in {', '.join(missing)}")
    return {type: blocks.take(order, axis=0) for type, (blocks, order) in picks.items()}


def _floats(tensor: _Tensor, random: np.random.Generator) -> NDArray[Any]:
    if tensor.name.endswith("norm.weight"):
        return np.full(tensor.shape, _NORM_WEIGHT)
    if tensor.name.endswith("ssm_a"):  # negative, or the state would grow without bound
        return -np.geomspace(0.01, 4, tensor.shape[0])
    return random.standard_normal(tensor.shape) / 4


def _tensors(shape: Shape) -> list[_Tensor]:
    if callable(shape.mix):
        return list(_tensors_in(shape.mix, shape))
    floats = list(_tensors_in(lambda layer, layers: {}, shape))
    entries = [Entry(name, type, sizes, offset=0, nbytes=0) for name, type, sizes in floats]
    keys = {
        "block_count": shape.stored_layers,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "expert_count": shape.experts,
    }
    metadata = {"general.architecture": shape.architecture} | {f"{shape.architecture}.{key}": keys[key] for key in keys}
    choices = choose_types(metadata, entries, MIXES[shape.mix], overrides=(), has_imatrix=False)
    return [
        _Tensor(name, T(choices[name].format.id) if name in choices else type, sizes) for name, type, sizes in floats
    ]


def _tensors_in(mix: Callable[[int, int], dict[str, T]], shape: Shape) -> Iterator[_Tensor]:
    """What the mix does not name is float32."""
    types = mix(0, shape.stored_layers)
    table = shape.vocabulary, shape.width
    yield _Tensor("token_embd.weight", types.get("output" if shape.has_tied_output else "token_embd", T.F32), table)
    yield _Tensor("output_norm.weight", T.F32, (shape.width,))
    if not shape.has_tied_output:
        yield _Tensor("output.weight", types.get("output", T.F32), table)
    for layer in range(shape.stored_layers):
        types = mix(layer, shape.stored_layers)
        for part, dimensions in _layer(shape, layer).items():
            suffix = {"ssm_a": "", "ssm_dt": ".bias"}.get(part, ".weight")
            yield _Tensor(f"blk.{layer}.{part}{suffix}", types.get(part.removesuffix("_exps"), T.F32), dimensions)


def _layer(shape: Shape, layer: int) -> dict[str, tuple[int, ...]]:
    """The shape of each part, in NumPy's order."""
    width, rule, is_mtp = shape.width, shape.delta_rule, layer == shape.layers
    attends = rule is None or is_mtp or (layer + 1) % rule.attention_interval == 0
    parts = {
        "attn_norm": (width,),
        **(_delta_rule(rule, width) if rule and not attends else _attention(shape)),
        "post_attention_norm" if rule else "ffn_norm": (width,),
        **(_mlp(shape, "_exps", shape.experts) if shape.experts else _mlp(shape)),
    }
    if attends and shape.architecture != "llama":
        parts["attn_q_norm"] = parts["attn_k_norm"] = (shape.head_dim,)
    if shape.architecture == "gemma3":
        parts["post_attention_norm"] = parts["post_ffw_norm"] = (width,)
    if shape.experts:
        parts["ffn_gate_inp"] = (shape.experts, width)
    if shape.has_shared_expert:
        parts |= _mlp(shape, "_shexp") | {"ffn_gate_inp_shexp": (width,)}
    if is_mtp:
        parts["nextn.eh_proj"] = (width, 2 * width)
        parts["nextn.enorm"] = parts["nextn.hnorm"] = parts["nextn.shared_head_norm"] = (width,)
    return parts


def _mlp(shape: Shape, suffix: str = "", *stack: int) -> dict[str, tuple[int, ...]]:
    return {
        f"ffn_gate{suffix}": (*stack, shape.ffn, shape.width),
        f"ffn_up{suffix}": (*stack, shape.ffn, shape.width),
        f"ffn_down{suffix}": (*stack, shape.width, shape.ffn),
    }


def _attention(shape: Shape) -> dict[str, tuple[int, ...]]:
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    gates = queries if shape.architecture in ("qwen35", "qwen35moe") else 0
    return {
        "attn_q": (queries + gates, shape.width),
        "attn_k": (keys, shape.width),
        "attn_v": (keys, shape.width),
        "attn_output": (shape.width, queries),
    }


def _delta_rule(rule: DeltaRule, width: int) -> dict[str, tuple[int, ...]]:
    keys, values = rule.key_heads * rule.head_dim, rule.value_heads * rule.head_dim
    return {
        "attn_qkv": (2 * keys + values, width),
        "attn_gate": (values, width),
        "ssm_conv1d": (2 * keys + values, rule.taps),
        "ssm_alpha": (rule.value_heads, width),
        "ssm_beta": (rule.value_heads, width),
        "ssm_a": (rule.value_heads,),
        "ssm_dt": (rule.value_heads,),
        "ssm_norm": (rule.head_dim,),
        "ssm_out": (width, values),
    }


def _add_metadata(writer: gguf.GGUFWriter, shape: Shape, has_vocabulary: bool = False) -> None:
    writer.add_block_count(shape.stored_layers)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_freq_base(shape.rope_base)
    writer.add_rope_dimension_count(shape.rope_dims)
    writer.add_layer_norm_rms_eps(shape.epsilon)
    writer.add_vocab_size(shape.vocabulary)
    if has_vocabulary:
        add_vocabulary(writer, shape.vocabulary)
    else:
        writer.add_tokenizer_model("none")
    if shape.window:
        writer.add_sliding_window(shape.window)
    if shape.rope_sections:
        writer.add_rope_dimension_sections(shape.rope_sections)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.used_experts)
        writer.add_expert_feed_forward_length(shape.ffn)
    if shape.has_shared_expert:
        writer.add_expert_shared_feed_forward_length(shape.ffn)
    if shape.has_mtp:
        writer.add_nextn_predict_layers(1)
    if rule := shape.delta_rule:
        writer.add_ssm_conv_kernel(rule.taps)
        writer.add_ssm_state_size(rule.head_dim)
        writer.add_ssm_group_count(rule.key_heads)
        writer.add_ssm_time_step_rank(rule.value_heads)
        writer.add_ssm_inner_size(rule.value_heads * rule.head_dim)
        writer.add_full_attention_interval(rule.attention_interval)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shaped_models", description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--vectors", type=Path, required=True, help="a GGUF with a tensor of each type")
    parser.add_argument("--layers", type=int, help="default: as many as the model has")
    parser.add_argument("--vocabulary", action="store_true", help="add a made-up one, and a chat template")
    arguments = parser.parse_args()
    try:
        write(arguments.name, arguments.out, arguments.vectors, arguments.layers, has_vocabulary=arguments.vocabulary)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
