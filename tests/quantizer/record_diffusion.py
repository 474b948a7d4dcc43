"""Records the types that ComfyUI-GGUF's llama-quantize chooses: `python -m tests.quantizer.record_diffusion FOLDER`."""

import tempfile
from pathlib import Path

import gguf
import numpy as np

import qdequant
from tests.quantizer.diffusion_outlines import CHOICES, FAMILIES, MIX_NAMES, shapes_of
from tests.quantizer.record import run


def choices(family, folder):
    """Type ids by mix and by tensor."""
    shapes = shapes_of(family)
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    qdequant.save(folder / "m.gguf", tensors, {"general.architecture": family})

    def types(mix):
        run("llama-quantize", "m.gguf", "q.gguf", mix, "1", folder=folder)
        found = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(folder / "q.gguf").tensors}
        return [found[name] for name in shapes]

    return np.array([types(mix) for mix in MIX_NAMES], np.uint8)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        np.savez_compressed(CHOICES, **{family: choices(family, Path(name)) for family in FAMILIES})
