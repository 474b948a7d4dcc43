"""The files for timing have the real models' sizes, and are made of the given blocks."""

import math
import subprocess
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as T

from benchmarks import shaped_models
from benchmarks.shaped_models import MTP_SHAPES, SHAPES
from tests.files.llama_cpp import FOLDER, needs_llama_cpp

TYPES = (T.Q4_K, T.Q6_K, T.Q2_K, T.Q8_0, T.IQ2_XXS, T.IQ2_XS, T.IQ2_S, T.IQ3_XXS, T.IQ3_S)


def write_vectors(path, types):
    writer = gguf.GGUFWriter(path, "vectors")
    random = np.random.default_rng(0)
    for type in types:
        blocks = random.integers(256, size=(5, gguf.GGML_QUANT_SIZES[type][1]), dtype=np.uint8)
        writer.add_tensor(type.name, blocks, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def narrow(name):
    shape = SHAPES[name]._replace(width=256, heads=4, kv_heads=1, ffn=256, vocabulary=64)
    if shape.experts:
        shape = shape._replace(experts=2, used_experts=1)
    if shape.delta_rule:
        shape = shape._replace(delta_rule=shape.delta_rule._replace(key_heads=2, value_heads=8))
    return shape


def distinct_blocks(tensor):
    return {bytes(block) for block in np.asarray(tensor.data).reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])}


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-8b", 8.03),
        ("qwen3-8b", 8.19),
        ("qwen3-30b-a3b", 30.53),
        ("qwen3.5-9b", 8.95),
        ("gemma3-12b", 11.77),
        ("llama-1b", 1.24),
        ("qwen3.5-27b", 27.32),
        ("qwen3.5-27b-iq3", 27.32),
        ("qwen3.5-35b-a3b", 35.51),
    ],
)
def test_a_shape_has_as_many_weights_as_its_model(name, billions):
    assert round(sum(math.prod(tensor.shape) for tensor in shaped_models._tensors(SHAPES[name])) / 1e9, 2) == billions


def test_most_of_the_2_bit_mix_is_in_types_of_2_and_3_bits():
    weights = Counter()
    for tensor in shaped_models._tensors(SHAPES["qwen3.5-9b"]):
        weights[tensor.type] += math.prod(tensor.shape)
    shares = [weights[type] / weights.total() for type in TYPES if type.name.startswith(("IQ", "Q2"))]
    assert min(shares) > 0.03
    assert sum(shares) > 0.8


@pytest.mark.parametrize("name", SHAPES)
def test_a_file_is_made_of_the_given_blocks(name, tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, name, small := narrow(name))
    vectors = write_vectors(tmp_path / "vectors.gguf", TYPES)
    given = {tensor.tensor_type: distinct_blocks(tensor) for tensor in gguf.GGUFReader(vectors).tensors}

    file = gguf.GGUFReader(shaped_models.write(name, tmp_path / "model.gguf", vectors, layers=4))
    assert file.fields[f"{small.architecture}.block_count"].contents() == 4 + small.has_mtp
    assert file.tensors[-1].name.startswith("blk.4.nextn." if small.has_mtp else "blk.3.")
    for tensor in file.tensors:
        if tensor.tensor_type != T.F32:
            assert len(distinct_blocks(tensor)) > 1
            assert distinct_blocks(tensor) <= given[tensor.tensor_type]
    decays = [tensor.data for tensor in file.tensors if tensor.name.endswith("ssm_a")]
    assert [(decay < 0).all() for decay in decays] == [True] * (3 if small.delta_rule else 0)


def test_a_tensor_may_be_larger_than_the_usual_pool(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "narrow", narrow("llama-8b"))
    monkeypatch.setattr(shaped_models, "_POOL_BLOCKS", 8)
    path = shaped_models.write("narrow", tmp_path / "m.gguf", write_vectors(tmp_path / "v.gguf", TYPES), layers=1)
    assert max(tensor.n_elements for tensor in gguf.GGUFReader(path).tensors) == 512 * 256


@needs_llama_cpp
@pytest.mark.parametrize("name", MTP_SHAPES)
def test_a_shape_with_an_mtp_block_has_the_types_that_llama_quantize_gives_it(name, tmp_path):
    shape = narrow(name)._replace(layers=16)
    source = shaped_models.write_bfloat16(shape, tmp_path / "source.gguf")
    command = [Path(FOLDER, "llama-quantize"), source, tmp_path / "theirs.gguf", shape.mix, "1"]
    subprocess.run(command, capture_output=True, check=True)
    theirs = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(tmp_path / "theirs.gguf").tensors}
    assert {tensor.name: tensor.type for tensor in shaped_models._tensors(shape)} == theirs


def test_a_missing_type_is_named(tmp_path):
    with pytest.raises(ValueError, match="no tensor in Q4_K, Q6_K"):
        shaped_models.write("llama-8b", tmp_path / "model.gguf", write_vectors(tmp_path / "vectors.gguf", [T.Q8_0]))
