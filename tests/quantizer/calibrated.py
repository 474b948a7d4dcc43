"""A small model with experts, for which llama-imatrix and llama-quantize have been run."""

from pathlib import Path

import gguf
import numpy as np

from tests.models import samples, vocabularies

DATA = Path(__file__).parents[1] / "data"
IMATRICES = {form: DATA / f"imatrix.{form}" for form in ("dat", "gguf")}
HEADERS = DATA / "quantized-headers.json"


def write_model(path):
    vocabulary = vocabularies.sentencepiece()
    ends = np.random.default_rng(0).normal(size=(2, len(vocabulary["tokenizer.ggml.tokens"]), 64)).astype(np.float32)
    metadata = {"general.file_type": 0, "qwen3moe.vocab_size": None} | vocabulary
    tensors = {"token_embd.weight": ends[0], "output.weight": ends[1]}
    return samples.write("qwen3moe", path, metadata=metadata, tensors=tensors)


def header_of(path):
    """As gguf-py reads it, with the values of the keys that concern quantizing."""
    reader = gguf.GGUFReader(path)
    keys = [
        [key, *(kind.name for kind in field.types), *[field.contents()] * key.startswith(("general.", "quantize."))]
        for key, field in reader.fields.items()
    ]
    return {"keys": keys, "types": {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}}
