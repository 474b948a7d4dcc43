"""ollama's first gpt-oss files, whose MXFP4 has the id 4 and neighbouring values in each byte."""

import pickle

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors.numpy import load_file

import qdequant
from qdequant.cli import main
from tests.files.builders import expected_values, packed
from tests.support import assert_same_bits, relative_error, to_device, to_host

SHAPE = (2, 5, 96)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gpt-oss.gguf"


def write_both_ways(path, exponents):
    """Writes random codes in ollama's order. Returns gguf-py's values for the same codes in ggml's."""
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(0, 16, (30, 32), np.uint8), rng.choice(exponents, (30, 1)).astype(np.uint8)
    ollamas = np.hstack([scales, codes[:, 0::2] | codes[:, 1::2] << 4])
    ggmls = np.hstack([scales, codes[:, :16] | codes[:, 16:] << 4])
    path.write_bytes(packed(dict.fromkeys(("first", "last"), (SHAPE, 4, ollamas)), pad_last=False))
    return expected_values(ggmls, Type.MXFP4).reshape(SHAPE)


def test_dequantize_and_load(path):
    expected = write_both_ways(path, [0, 1, 2, 100, 127, 254, 255])
    file = qdequant.open(path)
    for tensor in (*file.values(), *qdequant.load(path).values(), pickle.loads(pickle.dumps(file["last"]))):
        assert_same_bits(to_host(qdequant.dequantize(tensor)), expected)
        assert_same_bits(to_host(qdequant.dequantize(tensor[1], rows=[4, 0])), expected[1, [4, 0]])


def test_linear_with_experts(path):
    weights = write_both_ways(path, range(120, 130))
    x, experts = np.random.default_rng(1).normal(size=(3, 96)).astype(np.float32), np.array([1, 0, 1])
    found = qdequant.linear(to_device(x), qdequant.open(path)["first"], experts=to_device(experts))
    assert relative_error(to_host(found), np.einsum("rk,rnk->rn", x, weights[experts])) < 2e-3


def test_convert(path, tmp_path):
    expected = write_both_ways(path, range(256))
    assert main(["convert", str(path), str(tmp_path / "out.safetensors")]) == 0
    assert_same_bits(load_file(tmp_path / "out.safetensors")["last"], expected)


def test_the_bare_id_means_nothing_outside_a_file():
    with pytest.raises(qdequant.UnsupportedTypeError, match="unknown ggml type 4;"):
        qdequant.dequantize(bytes(17), 4)
