"""The small models with a vocabulary of letters, a text, and what llama-imatrix makes of them.

After any change here, record again: `python -m tests.calibration.recorded path/to/llama-imatrix`.
"""

import functools
import string
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

import qdequant
from tests.models import converted, samples

RECORD = Path(__file__).parents[1] / "data" / "imatrices.npz"
NAMES = *samples.SAMPLES, *(name for name in converted.NAMES if name != "qwen4exp-late-ngrams")
"""llama.cpp refuses that one, whose convolution of one tap its converter has squeezed."""
CONTEXT, CHUNKS = 17, 2
"""llama-imatrix ignores batches of under 16 tokens."""
TEXT = "How vexingly quick daft zebras jump; pack my box with 5 dozen liquor jugs! " * 3
"""No router's choice on it is a near tie."""

_TOKENS = ["<unk>", "<s>", "</s>", "▁", *(string.ascii_letters + string.digits + string.punctuation)][
    : samples.VOCABULARY
]
LETTERS = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": _TOKENS,
    "tokenizer.ggml.scores": np.zeros(len(_TOKENS), np.float32),
    "tokenizer.ggml.token_type": np.int32([2, 3, 3] + [1] * (len(_TOKENS) - 3)),
    "tokenizer.ggml.add_bos_token": True,
    "tokenizer.ggml.add_space_prefix": True,
    "tokenizer.ggml.bos_token_id": 1,
    "tokenizer.ggml.eos_token_id": 2,
}
_EPSILON = {"deepseek2.attention.layer_norm_rms_epsilon": 1e-6}
_USUAL_YARN = {"deepseek2.rope.scaling.yarn_beta_fast": 32.0, "deepseek2.rope.scaling.yarn_beta_slow": 1.0}
_SIGMOID = {"deepseek2.expert_gating_func": 2}
_NO_GROUPS = {"deepseek2.expert_group_count": 1, "deepseek2.expert_group_used_count": 1}
_FOR_LLAMA_CPP = {
    "qwen4exp": {"qwen4exp.rope.dimension_sections": np.int32([3, 3, 2, 0])},
    "glm4-moe-lite": _EPSILON | _SIGMOID,
    "deepseek-v3": _EPSILON | _USUAL_YARN | _SIGMOID,
    "deepseek-v2": _EPSILON | _USUAL_YARN | _NO_GROUPS | {"deepseek2.attention.q_lora_rank": 0},
}
"""Keys with which llama.cpp computes what transformers does. docs/supported-models.md says where the two differ."""


def write_files(name, folder, tensors=None):
    """The model and the text."""
    (text := folder / "text.txt").write_text(TEXT)
    plain = samples.write(name, folder / "plain.gguf") if name in samples.SAMPLES else converted.FOLDER / f"{name}.gguf"
    with qdequant.open(plain) as file:
        keys = dict(file.metadata) | LETTERS | _FOR_LLAMA_CPP.get(name, {})
        qdequant.save(path := folder / f"{name}.gguf", dict(file) | (tensors or {}), keys)
    return path, text


def entries_of(path):
    """As gguf-py reads them."""
    tensors = gguf.GGUFReader(path).tensors
    return {own.name: np.array(own.data) for own in tensors if own.name.endswith((".in_sum2", ".counts"))}


@functools.cache
def recorded(name):
    with np.load(RECORD) as record:
        keys, shapes, values = (record[f"{name}/{part}"] for part in ("keys", "shapes", "values"))
    pieces = np.split(values, shapes.prod(axis=1).cumsum()[:-1])
    return {key: piece.reshape(shape) for key, piece, shape in zip(keys.tolist(), pieces, shapes, strict=True)}


def _record(program, name, folder):
    (model, text), out = write_files(name, folder), folder / "imatrix.gguf"
    flags = "-c", CONTEXT, "-b", CONTEXT, "--chunks", CHUNKS, "-t", 1, "-fa", "off", "-ctk", "f32", "-ctv", "f32"
    subprocess.run(
        list(map(str, [program, "-m", model, "-f", text, "-o", out, *flags])), capture_output=True, check=True
    )
    entries = {key: values.reshape(-1, values.shape[-1]) for key, values in entries_of(out).items()}
    parts = list(entries), [own.shape for own in entries.values()], np.hstack([own.ravel() for own in entries.values()])
    return {f"{name}/{part}": own for part, own in zip(("keys", "shapes", "values"), parts, strict=True)}


def main(program):
    with tempfile.TemporaryDirectory() as folder:
        parts = [_record(program, name, Path(folder)) for name in NAMES]
    np.savez_compressed(RECORD, **{key: values for part in parts for key, values in part.items()})


if __name__ == "__main__":
    main(sys.argv[1])
