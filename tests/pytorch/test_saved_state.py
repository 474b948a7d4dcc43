"""A state dict that is saved again runs in llama.cpp, whatever dtype it was loaded in."""

import gguf
import numpy as np
import pytest
import torch

import qdequant
from qdequant.torch import load_state_dict
from tests.files.llama_cpp import logits, needs_llama_cpp, write_sample
from tests.models import samples
from tests.support import relative_error

DTYPES = torch.bfloat16, torch.float16, torch.float32


def save_again(source, dtype):
    path = source.with_name("out.gguf")
    qdequant.save(path, load_state_dict(source, dtype=dtype), qdequant.open(source).metadata)
    return path


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["llama", "qwen35moe", "gpt-oss"])
def test_a_quantized_file_keeps_its_types(tmp_path, name, dtype):
    """As in llama.cpp's own files, the matrices are blocks and everything else is float32."""
    tensors, q8_0 = samples.SAMPLES[name].tensors(), gguf.GGMLQuantizationType.Q8_0
    matrices = {
        key: (gguf.quants.quantize(values, q8_0), q8_0)
        for key, values in tensors.items()
        if values.ndim > 1 and key.endswith(".weight") and "_inp" not in key and "conv" not in key
    }
    source = samples.write(name, tmp_path / "m.gguf", tensors=matrices)
    before, after = (gguf.GGUFReader(path).tensors for path in (source, save_again(source, dtype)))
    for old, new in zip(before, after, strict=True):
        assert (new.name, new.tensor_type) == (old.name, old.tensor_type)
        rounded = old.data if old.name in matrices else torch.tensor(old.data).to(dtype).float()
        np.testing.assert_array_equal(new.data, rounded)


@needs_llama_cpp
@pytest.mark.parametrize("name", samples.SAMPLES)
def test_llama_cpp_runs_it(tmp_path, name):
    source = write_sample(name, tmp_path / "m.gguf")
    expected = logits(source)
    for dtype in DTYPES:
        if (name, dtype) != ("gemma3", torch.float16):  # whose norms pass float16's range on purpose
            assert relative_error(logits(save_again(source, dtype)), expected) < 0.1
