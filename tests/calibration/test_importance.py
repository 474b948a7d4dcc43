"""`qdequant imatrix`, against llama-imatrix's output for the same files."""

from unittest import mock

import gguf
import numpy as np
import pytest

from qdequant.cli import calibration, main
from qdequant.files.imatrix import read_imatrix
from qdequant.files.model import read_model
from qdequant.models.calibration.importance import SquareSums
from qdequant.models.calibration.moments import gather_moments
from qdequant.models.layers.kernels import Kernels
from qdequant.models.layerwise import model as layerwise
from tests.calibration.recorded import CHUNKS, CONTEXT, NAMES, entries_of, recorded, write_files
from tests.models import samples
from tests.support import relative_error, to_host


def gather(model, text, *flags):
    out = model.with_name("imatrix.gguf")
    arguments = "imatrix", model, out, "--text", text, *(flags or ("--context", CONTEXT, "--chunks", CHUNKS))
    return main(list(map(str, arguments))), out


def assert_is_llama_imatrixs(path, name):
    found, expected = entries_of(path), recorded(name)
    assert list(found) == list(expected)
    for key, values in expected.items():
        assert found[key].shape == (values[0] if len(values) == 1 else values).shape
        assert relative_error(found[key].reshape(values.shape), values) <= (0 if key.endswith("counts") else 4e-3), key


@pytest.mark.parametrize("name", NAMES)
def test_the_values_are_llama_imatrixs(name, tmp_path):
    status, out = gather(*write_files(name, tmp_path))
    assert status == 0
    assert_is_llama_imatrixs(out, name)


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4-small"])
@pytest.mark.parametrize("limits", [{"MAX_STEP_ROWS": CONTEXT}, {"MAX_STEP_ROWS": 9}, {"_ACTIVATION_SHARE": 0}])
def test_batches_steps_and_passes_change_nothing(name, limits, tmp_path, monkeypatch):
    """One model has a recurrent state, and the other layers that share keys and values."""
    for limit, value in limits.items():
        monkeypatch.setattr(layerwise, limit, value)
    assert_is_llama_imatrixs(gather(*write_files(name, tmp_path))[1], name)


def test_the_header_is_what_llama_quantize_needs(tmp_path, capsys):
    model, text = write_files("llama", tmp_path)
    _, out = gather(model, text)
    fields = gguf.GGUFReader(out).fields
    assert {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF")} == {
        "general.type": "imatrix",
        "imatrix.datasets": [str(text)],
        "imatrix.chunk_count": CHUNKS,
        "imatrix.chunk_size": CONTEXT,
    }
    assert read_imatrix(str(out)).has_data("blk.1.ffn_down.weight")
    assert capsys.readouterr() == (f"{out}: the importance for 14 tensors, from 2 chunks of 17 tokens\n", "")


def test_experts_that_no_token_reached_are_named(tmp_path, capsys):
    bias = np.float32([0, -1e4, 0, 0])
    _, out = gather(*write_files("gpt-oss", tmp_path, {"blk.0.ffn_gate_inp.bias": bias}))
    assert entries_of(out)["blk.0.ffn_up_exps.weight.counts"][1] == 0
    assert "(1 in layer 0" in capsys.readouterr().err


def test_inputs_that_are_not_finite_are_refused(tmp_path, capsys):
    broken = samples.SAMPLES["llama"].tensors()["blk.0.ffn_up.weight"]
    broken[3, 5] = np.nan
    status, out = gather(*write_files("llama", tmp_path, {"blk.0.ffn_up.weight": broken}))
    assert (status, out.exists()) == (1, False)
    assert "the inputs of blk.0.ffn_down.weight must be finite" in capsys.readouterr().err


def test_a_short_text_and_an_output_over_an_input_are_refused(tmp_path, capsys, monkeypatch):
    model, text = write_files("llama", tmp_path)
    monkeypatch.setattr(Kernels, "kernel", None)
    assert gather(model, text, "--context", 200)[0] == 1
    assert "at least 400 tokens" in capsys.readouterr().err
    for out in model, text:
        before = out.read_bytes()
        assert main(["imatrix", str(model), str(out), "--text", str(text)]) == 1
        assert "would replace the input" in capsys.readouterr().err
        assert out.read_bytes() == before


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_sums_of_many_rows_and_strided_columns(dtype, backend):
    random, (tokens, experts, columns) = np.random.default_rng(0), (700, 3, 40)
    x, ids = random.normal(size=(tokens, 64)).astype(dtype), random.integers(experts, size=(tokens, 2), dtype=np.int32)
    layout = mock.Mock(shape=(experts, 8, columns))
    linear = mock.Mock(matrices=[mock.Mock(layout=layout)], in_features=columns, names=["w"], is_per_head=False)
    sums = SquareSums(Kernels(backend))
    sums.add(layerwise.ProductInput(linear, backend.memory.upload(x), backend.memory.upload(ids)))
    found, picks = sums.take_later()()["w"], (ids[..., None] == np.arange(experts)).sum(axis=1)
    assert found.counts.tolist() == picks.sum(axis=0).tolist()
    assert relative_error(found.squares, picks.T @ x[:, :columns].astype(np.float64) ** 2) < 1e-6


def test_moments_cover_all_batches(tmp_path, monkeypatch):
    """The first product's input is the normalized embedding."""
    monkeypatch.setattr(layerwise, "MAX_STEP_ROWS", CONTEXT)
    path, text = write_files("llama", tmp_path)
    model = calibration.Calibration(read_model(path), str(text), CONTEXT, CHUNKS, with_head=False)._model
    [(names, [found], rows)] = gather_moments(model, ["blk.0.attn_k.weight"])
    tensors = samples.SAMPLES["llama"].tensors()
    x = tensors["token_embd.weight"][model.chunks.ravel()] * tensors["blk.0.attn_norm.weight"]
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    assert (names, rows) == (["blk.0.attn_k.weight"], CHUNKS * CONTEXT)
    assert relative_error(to_host(found), x.T @ x) < 3e-3
