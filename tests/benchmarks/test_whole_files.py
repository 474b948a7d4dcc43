"""The suite on a toy, with a stand-in for llama.cpp's programs."""

import sys

import numpy as np
import pytest

import qdequant
from benchmarks import shaped_models, whole_files

TOY = shaped_models.SHAPES["llama-8b"]._replace(layers=1, width=32, heads=1, kv_heads=1, ffn=32, vocabulary=8)

# It writes "theirs" as llama-quantize, and finds the files of the two programs unequally good.
STAND_IN = """
import pathlib, sys
name, words = pathlib.Path(sys.argv[0]).name, sys.argv[1:]
option = dict(zip(words, words[1:]))
if name == "llama-quantize":
    pathlib.Path([word for word in words if word.endswith(".gguf")][-1]).write_text("theirs")
elif "--kl-divergence" in words:
    print("Mean    KLD:   %s ±   0.001" % (0.04 if pathlib.Path(option["-m"]).read_bytes() == b"theirs" else 0.03))
"""
OURS = "import pathlib, sys; memory = b'x' * 50_000_000; pathlib.Path(sys.argv[-2]).write_text('ours' * 1000)"


@pytest.fixture
def peer(tmp_path, monkeypatch):
    monkeypatch.setattr(whole_files, "_OURS", (sys.executable, "-S", "-c", OURS))
    for name in ("llama-quantize", "llama-imatrix", "llama-perplexity"):
        (tmp_path / name).write_text(f"#!{sys.executable} -S\n{STAND_IN}", encoding="utf-8")
        (tmp_path / name).chmod(0o755)
    return tmp_path


@pytest.fixture
def source(tmp_path):
    return shaped_models.write_bfloat16(TOY, tmp_path / "source.gguf")


def test_each_program_has_its_own_peak_of_memory(source, peer, tmp_path):
    ours, *_, theirs = whole_files.timing(source, tmp_path / "out.gguf", peer).rows
    assert theirs["host MB"] < 50 < ours["host MB"] < 100
    assert ours["speed-up"] == theirs["seconds"] / ours["seconds"]


def test_each_file_gets_its_own_score(source, peer, tmp_path, monkeypatch):
    monkeypatch.setattr(whole_files, "SCORED_MIXES", ("IQ3_M",))
    (text := tmp_path / "text").write_text("some words")
    rows = whole_files.quality(source, text, peer, tmp_path).rows
    assert [(row["imatrix"], row["ours / its"], row["qdequant MB"]) for row in rows] == [
        (imatrix, 0.75, 0.004) for imatrix in ("no", "yes")
    ]


def test_a_quantized_model_is_no_reference(tmp_path):
    qdequant.save(path := tmp_path / "m.gguf", {"w": qdequant.Tensor(np.zeros(34, np.uint8), "Q8_0")})
    with pytest.raises(ValueError, match="must be in 16 or 32 bits, found Q8_0"):
        whole_files.quality(path, path, tmp_path, tmp_path)
