import json
import math
import os
import re
import struct
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Kind

import qdequant
from tests.files.builders import array, key, random_tensor, raw, small_model, string, with_unknown_type, write
from tests.models import converted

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


def test_json_is_laid_out_as_the_standard_library_does(run, tmp_path):
    values = {
        "long": np.random.default_rng(0).integers(0, 2**31, 10_000).tolist(),
        "nested": [[["a", "é"], ["\n"]], [[0.5, 2.0]], [[True]]],
    }
    (path,) = write(tmp_path / "m.gguf", small_model(), [(name, value, Kind.ARRAY) for name, value in values.items()])
    out = run("inspect", path, "--json").out
    assert json.loads(out)["metadata"] == {"general.architecture": "test", **values}
    assert out == json.dumps(json.loads(out), indent=2) + "\n"


def test_nested_and_empty_arrays(run, tmp_path):
    path, inner = tmp_path / "m.gguf", array(Kind.INT8, 9, bytes(range(9))) + array(Kind.STRING, 1, string("x"))
    path.write_bytes(raw([key("k", Kind.ARRAY, array(Kind.ARRAY, 3, inner + array(Kind.BOOL, 0)))]))
    expected = [list(range(9)), ["x"], []]
    assert f"k array[3] {expected}" in words(run("inspect", path).out)
    assert json.loads(run("inspect", path, "--json").out)["metadata"] == {"k": expected}


def peak_memory(function, *arguments):
    tracemalloc.start()
    try:
        assert function(*arguments).status == 0
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def write_ending_in_zeros(path, kind, start, count):
    header = raw([key("k", kind, start)])
    path.write_bytes(header)
    os.truncate(path, len(header) + count)
    return path


@pytest.mark.parametrize(
    ("kind", "start"),
    [
        (Kind.ARRAY, array(Kind.UINT8, 2**24)),
        (Kind.ARRAY, array(Kind.ARRAY, 1, array(Kind.UINT8, 2**24))),
        (Kind.ARRAY, array(Kind.STRING, 1, struct.pack("<Q", 2**24))),
        (Kind.STRING, struct.pack("<Q", 2**24)),
    ],
    ids=["array", "inner array", "string in an array", "string"],
)
def test_text_decodes_only_what_it_shows(run, tmp_path, kind, start):
    assert peak_memory(run, "inspect", write_ending_in_zeros(tmp_path / "m.gguf", kind, start, 2**24)) < 2**20


def test_json_holds_no_array_whole(run, tmp_path, monkeypatch):
    path = write_ending_in_zeros(tmp_path / "m.gguf", Kind.ARRAY, array(Kind.UINT8, 2**18), 2**18)
    with (tmp_path / "out.json").open("w") as out, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        assert peak_memory(run, "inspect", path, "--json") < 2**20
    assert json.loads((tmp_path / "out.json").read_text())["metadata"]["k"] == [0] * 2**18


def test_it_says_that_a_model_runs_and_in_how_much_memory(run, tmp_path):
    path = converted.FOLDER / "qwen4exp.gguf"
    verdict = json.loads(run("inspect", path, "--json")[1])["model"]
    assert (verdict["runs"], verdict["lacks"]) == (True, None)
    assert "it takes token ids, but no text" in verdict["notes"][0]
    memory, table = verdict["memory"], converted.tensors_of("qwen4exp")["per_layer_token_embd.weight"]
    assert (memory["capacity"], memory["host_bytes"]) == (384, table.nbytes)
    assert memory["weight_bytes"] == pytest.approx(path.stat().st_size - table.nbytes, rel=0.03)
    longer = {"per_layer_token_embd.weight": np.tile(table, (2, 1))}
    other = json.loads(run("inspect", converted.rewritten("qwen4exp", tmp_path / "m.gguf", {}, longer), "--json")[1])
    assert other["model"]["memory"] == memory | {"host_bytes": 2 * table.nbytes}
    assert memory["bytes_per_position"] == 2 * 2 * (32 + 2) + 2 * 32 * 1.25  # two heads at 8 bits, and the indexer
    assert f"Model runs it in about {memory['gpu_bytes'] / 1e9:.2f} GB of GPU memory:" in run("inspect", path)[1]


def test_it_counts_an_mtp_block_or_says_why_that_is_left_out(run, tmp_path):
    def verdict_on(path):
        return json.loads(run("inspect", path, "--json")[1])["model"]

    path = converted.with_mtp("glm4-moe-lite", tmp_path / "whole.gguf")
    with qdequant.open(path) as file:
        tensors = {name: tensor for name, tensor in file.items() if "eh_proj" not in name}
        qdequant.save(tmp_path / "lacking.gguf", tensors, file.metadata)
    whole, lacking = verdict_on(path), verdict_on(tmp_path / "lacking.gguf")
    assert whole["memory"]["weight_bytes"] == pytest.approx(path.stat().st_size, rel=0.03)
    assert lacking["memory"]["weight_bytes"] < 0.7 * path.stat().st_size
    assert re.search("without its MTP block.*eh_proj", lacking["notes"][0])


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({}, {"blk.1.attn_k_b.weight": None}, "lacks the tensor blk.1.attn_k_b.weight"),
        ({"rope.scaling.type": "longrope"}, {}, "rope.scaling.type is implemented only as"),
    ],
)
def test_it_says_what_a_model_lacks(keys, tensors, cause, run, tmp_path):
    path = converted.rewritten("deepseek-v3", tmp_path / "model.gguf", keys, tensors)
    status, out, err = run("inspect", path)
    assert (status, err) == (0, "")
    assert re.search(f"Model cannot run it: .*{cause}", out)
    verdict = json.loads(run("inspect", path, "--json")[1])["model"]
    assert (verdict["runs"], verdict["memory"], cause in verdict["lacks"]) == (False, None, True)
