import json
import math

import gguf
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

from tests.files.builders import random_tensor, raw, with_unknown_type, write

HOSTILE = "a\x1b[2J\x07\r\n\x7f\x9b\u202e\u2028z"


@pytest.fixture(autouse=True)
def no_device(monkeypatch):
    monkeypatch.setenv("QDEQUANT_DEVICE", "none at all")


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_text_has_metadata_tensors_and_shares(run, tmp_path):
    tensors = {"a": random_tensor(Type.Q4_K, (2, 256)), "b": random_tensor(Type.F32, (24,))}
    metadata = [("eps", 1e-5, Kind.FLOAT32), ("ids", list(range(99)), Kind.ARRAY), ("text", "x" * 999, Kind.STRING)]
    paths = write(tmp_path / "m.gguf", tensors, metadata, split_max_tensors=1)
    status, out, err = run("inspect", paths[1])
    assert (status, err) == (0, "")
    assert {
        "general.architecture string 'test'",
        "eps float32 1e-05",
        "ids int32[99] [0, 1, 2, 3, 4, 5, 6, 7, ...]",
        f"text string '{'x' * 96}...",
        "a Q4_K 2 x 256 288",
        "Q4_K 1 288 75.0% 4.5",
        "F32 1 96 25.0% 32",
    } <= set(words(out))
    assert out.endswith("GGUF version 3, 2 files, 2 tensors, 536 weights, 384 bytes, 5.73 bits per weight\n")


def test_json_agrees_with_the_reader(run, model):
    report, tensors = json.loads(run("inspect", model, "--json").out), gguf.GGUFReader(model).tensors
    assert report["metadata"] == {"general.architecture": "test"}
    assert report["tensors"] == [
        {"name": t.name, "type": t.tensor_type.name, "shape": t.shape[::-1].tolist(), "nbytes": t.n_bytes}
        for t in tensors
    ]
    assert report["types"] == [
        {
            "type": t.tensor_type.name,
            "tensors": 1,
            "nbytes": t.n_bytes,
            "share": t.n_bytes / sum(other.n_bytes for other in tensors),
            "bits_per_weight": 8 * t.n_bytes / t.n_elements,
        }
        for t in sorted(tensors, key=lambda t: -t.n_bytes)
    ]


def test_json_has_whole_arrays_and_no_bare_nan(run, tmp_path):
    (path,) = write(tmp_path / "m.gguf", {}, [("scores", [math.nan, -math.inf, *[0.5] * 99], Kind.ARRAY)])
    assert json.loads(run("inspect", "--json", path).out)["metadata"]["scores"] == ["NaN", "-Infinity", *[0.5] * 99]


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_control_characters_never_reach_the_terminal(run, tmp_path, flags):
    metadata = [(HOSTILE, HOSTILE, Kind.STRING), ("list", [HOSTILE], Kind.ARRAY), ("bytes", b"\x9b", Kind.STRING)]
    (path,) = write(tmp_path / HOSTILE, {HOSTILE: random_tensor(Type.F32, (1,))}, metadata)
    status, out, _ = run("inspect", path, *flags)
    assert status == 0
    assert out.replace("\n", "").isprintable()
    assert "\\r\\n" in out


def test_an_unknown_type_is_listed_without_sizes(run, tmp_path):
    path = tmp_path / "odd.gguf"
    path.write_bytes(with_unknown_type())
    assert "odd unknown(99) 2 x 5 ?" in words(run("inspect", path).out)
    assert json.loads(run("inspect", path, "--json").out)["tensors"][1]["nbytes"] is None


def test_a_file_with_nothing_in_it(run, tmp_path):
    path = tmp_path / "bare.gguf"
    path.write_bytes(raw())
    assert run("inspect", path).out.endswith("0 tensors, 0 weights\n")
