"""Small random models that llama.cpp's converter wrote, and transformers' logits for them. See record_converted.py."""

from pathlib import Path

import numpy as np

import qdequant

FOLDER = Path(__file__).resolve().parents[1] / "data" / "converted"
NAMES = "mistral3", "qwen3next"


def transformers_logits(name):
    """After each of `samples.TOKENS`."""
    return np.load(FOLDER / f"{name}.npy")


def rewritten(name, path, keys=None, tensors=None):
    """A copy, in which these keys under the architecture's name and these tensors are replaced, or dropped for None."""
    with qdequant.open(FOLDER / f"{name}.gguf") as file:
        changed = {f"{name}.{key}": value for key, value in (keys or {}).items()}
        entries = dict(file) | (tensors or {}), dict(file.metadata) | changed
        qdequant.save(path, *({key: value for key, value in own.items() if value is not None} for own in entries))
    return path
