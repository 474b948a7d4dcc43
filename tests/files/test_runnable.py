"""A model for llama.cpp or ComfyUI is written in types that run there, whatever types it is given in."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

import qdequant
from qdequant.cli import main
from qdequant.files import writer
from tests.files.llama_cpp import logits, needs_llama_cpp, write_sample
from tests.files.test_save import lazily
from tests.models import samples
from tests.support import relative_error, to_device

BF16 = ml_dtypes.bfloat16
LLAMA = {"general.architecture": "llama"}
PRODUCTS = "token_embd output attn_q attn_k attn_v attn_qkv attn_gate attn_output ssm_alpha ssm_beta ssm_out"
PRODUCTS += "".join(f" ffn_{part}{suffix}" for part in ("gate", "up", "down") for suffix in ("", "_exps", "_shexp"))
PRODUCTS += " ffn_gate_up_exps"
"""The samples' weights that llama.cpp's converter writes in the type asked for. It writes all else in float32."""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.gguf"


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def read(path):
    """Each tensor's type, and its values by gguf-py."""
    tensors = gguf.GGUFReader(path).tensors
    return {each.name: (each.tensor_type.name, gguf.quants.dequantize(each.data, each.tensor_type)) for each in tensors}


def types(path):
    return {name: qtype for name, (qtype, _) in read(path).items()}


@pytest.mark.parametrize("name", samples.SAMPLES)
@pytest.mark.parametrize(("dtype", "qtype", "form"), [(BF16, "BF16", dict), (np.float16, "F16", lazily)])
def test_only_the_operands_of_products_stay_in_16_bits(path, name, dtype, qtype, form):
    sample = samples.SAMPLES[name]
    arrays = {key: values.clip(-6e4, 6e4).astype(dtype) for key, values in sample.tensors().items()}
    qdequant.save(path, form(arrays), sample.metadata())
    for key, (found, values) in read(path).items():
        *_, layer, suffix = key.split(".")
        assert found == (qtype if suffix == "weight" and layer in PRODUCTS.split() else "F32"), key
        np.testing.assert_array_equal(values, arrays[key].astype(np.float32))


@pytest.mark.parametrize(
    ("metadata", "name", "shape", "expected"),
    [
        ({"general.architecture": "new", "new.block_count": 1}, "blk.0.attn_norm.weight", (8,), "F32"),
        ({"general.architecture": "bert"}, "token_types.weight", (2, 8), "F32"),
        ({"general.architecture": "mamba2"}, "blk.0.ssm_a", (4, 1), "F32"),
        ({"general.architecture": "mamba2"}, "blk.0.ssm_norm.weight", (2, 8), "F32"),
        ({"general.architecture": "rwkv7"}, "blk.0.time_mix_lerp_fused.weight", (6, 1, 1, 8), "F32"),
        ({"general.architecture": "deepseek2"}, "blk.0.attn_k_b.weight", (2, 2, 8), "BF16"),
        ({"general.architecture": "clip"}, "v.patch_embd.weight.1", (4, 3, 2, 2), "F32"),
        ({"general.architecture": "clip"}, "mm.0.weight", (4, 3, 2, 2), "F32"),
        ({"general.architecture": "clip"}, "a.conv1d.1.weight", (4, 4, 3), "F16"),
        ({"general.architecture": "controlvector"}, "direction.1", (8,), "F32"),
        ({"general.type": "imatrix"}, "blk.0.ffn_up_exps.weight.in_sum2", (2, 8), "F32"),
        (LLAMA, "blk.0.attn_q.weight.lora_a", (2, 8), "BF16"),
        ({"general.architecture": "wan"}, "blocks.0.modulation", (1, 6, 8), "F32"),
        ({"general.architecture": "wan"}, "patch_embedding.weight", (4, 2, 1, 2, 2), "F32"),
        ({"general.architecture": "wan"}, "blocks.0.norm3.weight", (8,), "BF16"),
        ({"general.architecture": "hidream"}, "double_stream_blocks.0.block.ff_i.gate.weight", (4, 8), "F32"),
        ({"general.architecture": "sd3"}, "x_embedder.proj.weight", (4, 3, 2, 2), "BF16"),
        ({}, "model.diffusion_model.head.modulation", (1, 2, 8), "F32"),
        ({}, "transformer_blocks.0.experts.up_proj", (2, 2, 8), "BF16"),
        ({}, "blk.0.attn_norm.weight", (8,), "BF16"),
    ],
)
@pytest.mark.filterwarnings("ignore:llama.cpp will not open")
def test_other_kinds_of_model(path, metadata, name, shape, expected):
    values = normal(*shape).astype(BF16)
    qdequant.save(path, {name: values, "ids": np.arange(3, dtype=np.int32)}, metadata)
    file = qdequant.open(path)
    assert (file[name].qtype.name, file[name].shape, file["ids"].qtype.name) == (expected, shape, "I32")
    stored = file[name].data.view({"F32": np.float32, "F16": np.float16, "BF16": BF16}[expected])
    np.testing.assert_array_equal(stored.astype(np.float32), values.astype(np.float32).reshape(-1))


@pytest.mark.parametrize("place", [np.asarray, to_device])
@pytest.mark.parametrize("qtype", [Type.Q8_0, Type.F16])
def test_a_chosen_type_stays_wherever_it_runs(path, monkeypatch, place, qtype):
    monkeypatch.setattr(writer, "SLAB_BYTES", 300)
    shapes = {"attn_norm.weight": (160,), "ffn_up_exps.bias": (3, 32), "ffn_gate_inp.weight": (3, 32)}
    packed = {f"blk.0.{name}": gguf.quants.quantize(normal(*shape), qtype) for name, shape in shapes.items()}
    qdequant.save(path, {name: qdequant.Tensor(place(data), qtype) for name, data in packed.items()}, LLAMA)
    assert list(types(path).values()) == ["F32", "F32", qtype.name]
    for name, (_, values) in read(path).items():
        np.testing.assert_array_equal(values, gguf.quants.dequantize(packed[name], qtype))


def test_float64_is_rounded_but_never_to_infinity(path):
    values = np.random.default_rng(0).normal(size=(2, 8))
    qdequant.save(path, {"output.weight": values}, LLAMA)
    np.testing.assert_array_equal(read(path)["output.weight"][1], values.astype(np.float32))
    with pytest.raises(ValueError, match=r"'output\.bias' must fit F32, .* found 1e\+300"):
        qdequant.save(path, {"output.bias": np.array([-np.inf, -1e300])}, LLAMA)


@pytest.mark.parametrize(
    ("architecture", "name", "shape"),
    [("llama", "blk.0.attn_norm.weight", (32,)), ("wan", "patch_embedding.weight", (2, 2, 1, 2, 2))],
)
@pytest.mark.filterwarnings("ignore:llama.cpp will not open")
def test_a_file_that_does_not_run_is_copied_whole_but_mended_by_quantize(tmp_path, path, architecture, name, shape):
    source, values = tmp_path / "m.gguf", normal(*shape).astype(BF16)
    qdequant.save(source, {name: values, "a.weight": normal(2, 32)})
    qdequant.save(source, qdequant.open(source), {"general.architecture": architecture})
    assert types(source)[name] == "BF16"
    assert main(["quantize", str(source), str(path), "Q8_0"]) == 0
    assert types(path) == {name: "F32", "a.weight": "Q8_0"}
    np.testing.assert_array_equal(read(path)[name][1], values.astype(np.float32))


def test_comfyuis_shapes_are_int32_whatever_they_are_given_as(path):
    key = "comfy.gguf.orig_shape.conv.weight"
    qdequant.save(path, {"conv.weight": normal(2, 256)}, {"general.architecture": "sdxl", key: [16, 8, 2, 2]})
    field = gguf.GGUFReader(path).fields[key]
    assert (field.types, field.contents()) == ([Kind.ARRAY, Kind.INT32], [16, 8, 2, 2])


@needs_llama_cpp
@pytest.mark.parametrize("name", samples.SAMPLES)
def test_llama_cpp_runs_what_quantize_writes(tmp_path, path, name):
    source = write_sample(name, tmp_path / "m.gguf")
    expected = logits(source)
    for mix in "BF16", "Q8_0":
        assert main(["quantize", str(source), str(path), mix]) == 0
        assert relative_error(logits(path), expected) < 0.15
