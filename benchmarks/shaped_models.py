"""Writes GGUF files with the shapes and types of well-known models, for timing.

Their weights are real blocks in a random order, so values stay finite and mean nothing. They have no tokenizer,
unless a made-up one is asked for.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as T
from gguf import GGUFValueType as ValueType
from numpy.typing import NDArray

from benchmarks.made_up_vocabulary import add_vocabulary, textless_ids
from benchmarks.shaped import SHAPES as SHAPES
from benchmarks.shaped.shape import Shape
from qdequant.files.header import Entry
from qdequant.quantizer.choices import choose_types
from qdequant.quantizer.mixes import MIXES

PLAIN_SHAPES = ("llama-8b", "qwen3-8b", "qwen3-30b-a3b", "qwen3.5-9b", "gemma3-12b", "llama-1b")
MTP_SHAPES = ("qwen3.5-27b", "qwen3.5-27b-iq3", "qwen3.5-35b-a3b")
"""With `PLAIN_SHAPES`, those that the suites time unless others are named."""

_POOL_BLOCKS = 1 << 22  # more only for a tensor that has more
_LEFT_IN_BFLOAT16 = ("per_layer_model_proj", "indexer.q_proj", "indexer.k_proj")
"""The matrices that neither the converter widens nor llama-quantize narrows."""
_VALUE_TYPES = {int: ValueType.UINT32, float: ValueType.FLOAT32, bool: ValueType.BOOL, str: ValueType.STRING}

_SMALLEST_VOCABULARY = min(shape.vocabulary for shape in SHAPES.values())
_PROMPT_TOKENS = np.random.default_rng(0)


def fresh_prompt(length: int) -> list[int]:
    """Random ids of any shape's vocabulary. Each call gives others, so that no prefix cache has them."""
    prompt: list[int] = _PROMPT_TOKENS.integers(_SMALLEST_VOCABULARY, size=length).tolist()
    return prompt


class _Tensor(NamedTuple):
    layer: int | None
    part: str
    type: T
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        prefix = "" if self.layer is None else f"blk.{self.layer}."
        suffix = "" if self.part.endswith(("ssm_a", ".bias", ".scale")) else ".weight"
        return prefix + self.part + suffix

    def blocks(self) -> int:
        return math.prod(self.shape) // gguf.GGML_QUANT_SIZES[self.type][0]


def write(name: str, path: Path, vectors: Path, layers: int | None = None, *, has_vocabulary: bool = False) -> Path:
    """`vectors` is a GGUF with a tensor of each type, from which the blocks come."""
    shape = SHAPES[name]
    shape = shape.with_layers((shape.default_layers or shape.layers) if layers is None else layers)
    random = np.random.default_rng(0)
    tensors = _tensors(shape)
    pools = _pools(vectors, tensors, random)

    writer = gguf.GGUFWriter(path, shape.architecture)
    _add_metadata(writer, shape, has_vocabulary)
    for tensor in tensors:
        if tensor.type == T.F32:
            writer.add_tensor(tensor.name, _floats(shape, tensor, random))
        else:
            # A view, which goes to the file as it is: memory holds the pools and no more.
            pool, count = pools[tensor.type], tensor.blocks()
            start = random.integers(len(pool) - count)
            rows = pool[start : start + count].reshape(*tensor.shape[:-1], -1)
            rows = shape.family.planted(shape, tensor.name, rows)
            if has_vocabulary and tensor.part == ("token_embd" if shape.has_tied_output else "output"):
                rows = rows.copy()
                rows[textless_ids(shape.vocabulary)] = 0  # so that they are never among the likeliest
            writer.add_tensor(tensor.name, rows, raw_dtype=tensor.type)
    return _finish(writer, path)


def write_bfloat16(shape: Shape, path: Path, *, has_vocabulary: bool = False) -> Path:
    """A model before it is quantized. Its matrices are views of one run of normal values, which repeats."""
    random, tensors = np.random.default_rng(0), _tensors(shape)
    largest = max(math.prod(tensor.shape) for tensor in tensors)
    values = gguf.quants.quantize(random.normal(0, 0.02, min(largest, 2**24)).astype(np.float32), T.BF16)
    pool = np.resize(values.view(np.uint16), largest)
    writer = gguf.GGUFWriter(path, shape.architecture)
    _add_metadata(writer, shape, has_vocabulary)
    for tensor in tensors:
        if tensor.type == T.F32:
            writer.add_tensor(tensor.name, _floats(shape, tensor, random))
        else:
            writer.add_tensor(tensor.name, pool[: math.prod(tensor.shape)].reshape(tensor.shape), raw_dtype=T.BF16)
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
            blocks = np.asarray(source.data).view(np.uint8).reshape(-1, gguf.GGML_QUANT_SIZES[type][1])
            size = max(min(4 * largest[type], _POOL_BLOCKS), largest[type] + 1)
            picks[type] = blocks, random.integers(len(blocks), size=size)
    if missing := sorted(type.name for type in largest.keys() - picks.keys()):
        raise ValueError(f"{vectors} has no tensor in {', '.join(missing)}")
    return {type: blocks.take(order, axis=0) for type, (blocks, order) in picks.items()}


def _floats(shape: Shape, tensor: _Tensor, random: np.random.Generator) -> NDArray[np.float32]:
    values = shape.family.floats(tensor.part, tensor.shape, random)
    return shape.family.planted(shape, tensor.name, values).astype(np.float32)


def _tensors(shape: Shape) -> list[_Tensor]:
    tensors = list(_converted(shape))
    types = _mixed_types(shape, tensors)
    return [tensor._replace(type=types.get(tensor.name, tensor.type)) for tensor in tensors]


def _converted(shape: Shape) -> Iterator[_Tensor]:
    """Each tensor, in the type that it has if the mix gives it none."""
    for layer in (None, *range(shape.stored_layers)):
        parts = shape.family.outer_parts(shape) if layer is None else shape.family.layer_parts(shape, layer)
        for part, sizes in parts.items():
            yield _Tensor(layer, part, T.BF16 if part in _LEFT_IN_BFLOAT16 else T.F32, sizes)


def _mixed_types(shape: Shape, tensors: list[_Tensor]) -> dict[str, T]:
    if callable(shape.mix):
        types = {}
        for tensor in tensors:
            role = "output" if shape.has_tied_output and tensor.part == "token_embd" else tensor.part
            mix = shape.mix(tensor.layer or 0, shape.stored_layers)
            types[tensor.name] = mix.get(role.removesuffix("_exps"), tensor.type)
        return types
    entries = [Entry(tensor.name, tensor.type, tensor.shape, offset=0, nbytes=0) for tensor in tensors]
    metadata = {f"{shape.architecture}.{key}": value for key, value in shape.family.keys(shape).items()}
    metadata["general.architecture"] = shape.architecture
    choices = choose_types(metadata, entries, MIXES[shape.mix], overrides=(), has_imatrix=False)
    return {name: T(choice.format.id) for name, choice in choices.items()}


def _add_metadata(writer: gguf.GGUFWriter, shape: Shape, has_vocabulary: bool = False) -> None:
    for key, value in shape.family.keys(shape).items():
        name = f"{shape.architecture}.{key}"
        if isinstance(value, np.ndarray):
            writer.add_key_value(name, value.tolist(), ValueType.ARRAY, ValueType[value.dtype.name.upper()])
        else:
            writer.add_key_value(name, value, ValueType.ARRAY if isinstance(value, list) else _VALUE_TYPES[type(value)])
        if key == "vocab_size":
            _add_tokenizer(writer, value, has_vocabulary)


def _add_tokenizer(writer: gguf.GGUFWriter, size: int, has_vocabulary: bool) -> None:
    if has_vocabulary:
        add_vocabulary(writer, size)
    else:
        writer.add_tokenizer_model("none")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shaped_models", description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--vectors", type=Path, required=True, help="a GGUF with a tensor of each type")
    parser.add_argument("--layers", type=int, help="default: all, or fewer for the largest models")
    parser.add_argument("--vocabulary", action="store_true", help="add a made-up one, and a chat template")
    arguments = parser.parse_args()
    try:
        write(arguments.name, arguments.out, arguments.vectors, arguments.layers, has_vocabulary=arguments.vocabulary)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
