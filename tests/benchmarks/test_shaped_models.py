"""The files for timing have the real models' sizes, and are made of the given blocks."""

import dataclasses
import itertools
import math
import re
import subprocess
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as T

from benchmarks import shaped_models
from benchmarks.shaped import skewed
from benchmarks.shaped.shape import without
from benchmarks.shaped_models import MTP_SHAPES, SHAPES
from tests.files.llama_cpp import FOLDER, needs_llama_cpp

TYPES = (T.Q4_K, T.Q6_K, T.Q2_K, T.Q8_0, T.IQ2_XXS, T.IQ2_XS, T.IQ2_S, T.IQ3_XXS, T.IQ3_S)
FALLBACK_TYPES = (T.Q5_0, T.F16, T.BF16, T.MXFP4)
CONVERTED = Path(__file__).parents[1] / "data" / "converted"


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
        shape = shape._replace(experts=2, used_experts=1, expert_ffn=shape.expert_ffn % 256 + 256)
    if shape.delta_rule:
        shape = shape._replace(delta_rule=shape.delta_rule._replace(key_heads=2, value_heads=8))
    if shape.architecture == "qwen4exp":
        shape = shape._replace(family=dataclasses.replace(shape.family, ngram_head_rows=10))
    return shape


def keys_of(name, layers):
    shape = SHAPES[name].with_layers(layers)
    return shape.family.keys(shape)


@pytest.fixture
def write_narrow(tmp_path, monkeypatch):
    def write(name, layers):
        monkeypatch.setitem(SHAPES, name, narrow(name))
        vectors = write_vectors(tmp_path / "vectors.gguf", TYPES + FALLBACK_TYPES)
        return gguf.GGUFReader(shaped_models.write(name, tmp_path / "model.gguf", vectors, layers))

    return write


def distinct_blocks(tensor):
    block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type][1]
    return set(np.frombuffer(tensor.data, f"V{block_bytes}", min(tensor.n_bytes // block_bytes, 1000)).tolist())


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
        ("qwen3-next-80b", 81.32),
        ("gemma4-e2b", 4.65),
        ("gemma4-e4b", 7.52),
        ("gemma4-12b", 11.91),
        ("gemma4-26b-a4b", 25.23),
        ("gemma4-31b", 30.70),
        ("ministral3-3b", 3.43),
        ("ministral3-8b", 8.49),
        ("ministral3-14b", 13.51),
        ("devstral-small-2", 23.57),
        ("devstral-2-123b", 125.03),
        ("deepseek-v2-lite", 15.71),
        ("deepseek-v2-lite-kv-b", 15.71),
        ("deepseek-v2", 235.74),
        ("deepseek-r1", 671.03),
        ("kimi-k2", 1026.41),
        ("glm-4.7-flash", 31.22),
        ("qwen3-30b-a3b-skewed", 30.53),
        ("gpt-oss-120b-skewed", 116.83),
    ],
)
def test_a_shape_has_as_many_weights_as_its_model(name, billions):
    assert round(sum(math.prod(tensor.shape) for tensor in shaped_models._tensors(SHAPES[name])) / 1e9, 2) == billions


def test_qwen38_with_its_whole_table_has_the_published_rows_and_weights():
    shape = SHAPES["qwen3.8-flash-next"]
    shape = shape._replace(family=dataclasses.replace(shape.family, ngram_head_rows=20_000_000), has_mtp=False)
    sizes = {tensor.name: tensor.shape for tensor in shaped_models._tensors(shape)}
    assert sizes["per_layer_token_embd.weight"] == (320_001_536, 160)
    assert shape.family.keys(shape)["ple.head_offsets"][-1] == 300_001_275
    assert round(sum(map(math.prod, sizes.values())) / 1e9, 1) == 176.9


@pytest.mark.parametrize(("name", "count"), [("gemma4-e2b", 601), ("gemma4-31b", 833), ("devstral-small-2", 363)])
def test_a_shape_has_as_many_tensors_as_the_published_files(name, count):
    assert len(shaped_models._tensors(SHAPES[name])) == count


@pytest.mark.parametrize("name", SHAPES)
def test_a_default_file_fits_the_benchmarks_disk(name):
    shape = SHAPES[name].with_layers(SHAPES[name].default_layers or SHAPES[name].layers)
    size = sum(tensor.blocks() * gguf.GGML_QUANT_SIZES[tensor.type][1] for tensor in shaped_models._tensors(shape))
    assert size < 22e9


@pytest.mark.parametrize("name", ["ministral3-14b", "qwen3-next-80b"])
def test_keys_and_tensors_are_named_as_by_the_converter(name, write_narrow):
    def outline(file):
        keys = {key: field.types for key, field in file.fields.items() if key.startswith(architecture)}
        parts = {(re.sub(r"\d+", "", tensor.name), len(tensor.shape)) for tensor in file.tensors}
        # Ours need the size for lack of a tokenizer, and the converted samples have no MTP block.
        keys = without(keys, f"{architecture}.vocab_size", f"{architecture}.nextn_predict_layers")
        return keys, {part for part in parts if "nextn" not in part[0]}

    architecture = SHAPES[name].architecture
    assert outline(write_narrow(name, 4)) == outline(gguf.GGUFReader(CONVERTED / f"{architecture}.gguf"))


@pytest.mark.parametrize(
    ("name", "layers", "caching", "sharing"),
    [
        ("gemma4-31b", 2, "LG", ""),
        ("gemma4-31b", 12, "LLLLLG" * 2, ""),
        ("gemma4-e2b", 2, "LG", ""),
        ("gemma4-e2b", 4, "LG", "LG"),
        ("gemma4-e2b", 35, "LLLLG" * 3, "LLLLG" * 4),
        ("gemma4-e4b", 12, "GLLLLLG", "LLLLG"),
    ],
)
def test_gemma4_keeps_its_local_global_and_sharing_layers(name, layers, caching, sharing):
    keys = keys_of(name, layers)
    assert "".join("GL"[is_local] for is_local in keys["attention.sliding_window_pattern"]) == caching + sharing
    assert keys["attention.shared_kv_layers"] == len(sharing)


@pytest.mark.parametrize(("layers", "dense"), [(2, 1), (30, 2), (61, 3)])
def test_r1_keeps_its_share_of_dense_layers(layers, dense):
    assert keys_of("deepseek-r1", layers)["leading_dense_block_count"] == dense


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("deepseek-v2-lite", "attention.q_lora_rank", 0), ("glm-4.7-flash", "expert_gating_func", 2)],
)
def test_what_llama_cpp_infers_from_the_layers_is_stated_only_with_fewer(name, key, value):
    assert key not in keys_of(name, SHAPES[name].layers)
    assert keys_of(name, 3)[key] == value


def test_the_hash_keys_cover_the_ngram_table(write_narrow):
    file = write_narrow("qwen3.8-flash-next", 4)
    offsets, sizes = (file.fields[f"qwen4exp.ple.head_{key}"] for key in ("offsets", "vocab_sizes"))
    assert offsets.types[-1] == sizes.types[-1] == gguf.GGUFValueType.UINT64
    *starts, end = itertools.accumulate(sizes.contents(), initial=0)
    (rows,) = (tensor.shape[1] for tensor in file.tensors if tensor.name == "per_layer_token_embd.weight")
    assert offsets.contents() == starts
    assert end <= rows < end + 128
    assert file.fields["qwen4exp.attention.compress_ratios"].contents() == [0, 0, 0, 4, 4]


@pytest.mark.parametrize(("name", "fewest"), [("llama-8b", 1), ("gemma4-31b", 2), ("qwen3-next-80b", 4)])
def test_too_few_layers_for_one_of_each_kind_are_refused(name, fewest, write_narrow):
    with pytest.raises(ValueError, match=f"at least {fewest}, found {fewest - 1}"):
        write_narrow(name, fewest - 1)


def test_most_of_the_2_bit_mix_is_in_types_of_2_and_3_bits():
    weights = Counter()
    for tensor in shaped_models._tensors(SHAPES["qwen3.5-9b"]):
        weights[tensor.type] += math.prod(tensor.shape)
    shares = [weights[type] / weights.total() for type in TYPES if type.name.startswith(("IQ", "Q2"))]
    assert min(shares) > 0.03
    assert sum(shares) > 0.8


@pytest.mark.parametrize("name", SHAPES)
def test_a_file_is_made_of_the_given_blocks(name, tmp_path, write_narrow):
    file, small = write_narrow(name, 4), SHAPES[name]
    given = {
        tensor.tensor_type: distinct_blocks(tensor) for tensor in gguf.GGUFReader(tmp_path / "vectors.gguf").tensors
    }

    assert file.fields[f"{small.architecture}.block_count"].contents() == 4 + small.has_mtp
    assert file.tensors[-1].name.startswith("blk.4.nextn." if small.has_mtp else "blk.3.")
    planted = ("token_embd.", "blk.0.attn_q.", "blk.0.attn_k.") if name.endswith("-skewed") else ()
    for tensor in file.tensors:
        if tensor.tensor_type != T.F32 and not tensor.name.startswith(planted):
            assert len(distinct_blocks(tensor)) > 1
            assert distinct_blocks(tensor) <= given[tensor.tensor_type]
    decays = [tensor.data for tensor in file.tensors if tensor.name.endswith("ssm_a")]
    assert [(decay < 0).all() for decay in decays] == [True] * (3 if small.delta_rule else 0)


def test_skewed_qwen3_has_constant_channels_and_first_queries_and_keys_that_read_only_them(write_narrow):
    values = {tensor.name: tensor.data for tensor in write_narrow("qwen3-30b-a3b-skewed", 1).tensors}
    for part, value in {"token_embd": skewed.SkewedQwen3.constant, "blk.0.attn_q": 1, "blk.0.attn_k": 1}.items():
        assert (gguf.quants.dequantize(values[f"{part}.weight"], T.Q4_K) == np.float16(value)).all()


def test_centering_negates_about_half_of_the_blocks():
    blocks = skewed._with_first_block(np.zeros((1000, 144), np.uint8), 1)
    ones = gguf.quants.quantize(np.ones((1000, 32), np.float32), T.Q8_0)
    for rows, type in (blocks, T.Q4_K), (ones, T.Q8_0):
        signs = gguf.quants.dequantize(skewed._centered(rows, type), type) / gguf.quants.dequantize(rows, type)
        assert set(signs.mean(axis=1)) == {-1, 1}
        assert abs(signs.mean()) < 0.1


def test_recency_weights_keep_attention_on_recent_tokens_in_the_longest_context():
    shape = SHAPES["qwen3-30b-a3b-skewed"]
    angles = np.arange(shape.context)[:, None] * shape.rope_base ** -(np.arange(64) / 64)
    scores = np.cos(angles) @ skewed.recency_weights(shape, 30)[:64] ** 2 * 2 / math.sqrt(128)
    attention = np.exp(scores) / np.exp(scores).sum()
    assert attention[:30].sum() == pytest.approx(1 - 1 / math.e, abs=0.03)
    assert attention[:300].sum() > 0.99


def test_a_tensor_may_be_larger_than_the_usual_pool(tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, "narrow", narrow("llama-8b"))
    monkeypatch.setattr(shaped_models, "_POOL_BLOCKS", 8)
    path = shaped_models.write("narrow", tmp_path / "m.gguf", write_vectors(tmp_path / "v.gguf", TYPES), layers=1)
    assert max(tensor.n_elements for tensor in gguf.GGUFReader(path).tensors) == 512 * 256


@needs_llama_cpp
@pytest.mark.parametrize("name", [*MTP_SHAPES, "gemma4-e2b", "gemma4-26b-a4b", "deepseek-v2-lite", "ministral3-14b"])
def test_a_shape_has_the_types_that_llama_quantize_gives_it(name, tmp_path):
    shape = narrow(name).with_layers(16)
    source = shaped_models.write_bfloat16(shape, tmp_path / "source.gguf")
    command = [Path(FOLDER, "llama-quantize"), source, tmp_path / "theirs.gguf", shape.mix, "1"]
    subprocess.run(command, capture_output=True, check=True)
    theirs = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(tmp_path / "theirs.gguf").tensors}
    assert {tensor.name: tensor.type for tensor in shaped_models._tensors(shape)} == theirs


def test_a_missing_type_is_named(tmp_path):
    with pytest.raises(ValueError, match="no tensor in Q4_K, Q6_K"):
        shaped_models.write("llama-8b", tmp_path / "model.gguf", write_vectors(tmp_path / "vectors.gguf", [T.Q8_0]))
