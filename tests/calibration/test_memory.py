"""The GPU memory of the commands that take a text through a model layer by layer."""

import gc
import re
import weakref

import numpy as np
import pytest

from qdequant.cli import main
from qdequant.cli.calibration import Calibration
from qdequant.files.model import read_model
from qdequant.models.calibration.probes import _Probes
from qdequant.models.layerwise.matrices import StreamedMatrices
from tests.calibration.recorded import write_files
from tests.calibration.test_importance import assert_is_llama_imatrixs, gather
from tests.support import ON_GPU


@pytest.fixture
def matrix_bytes(monkeypatch):
    """Gets the estimates, and the bytes that are alive after each upload or probe's copy."""
    arrays, found = [], {"estimates": [], "alive": []}

    def watch(owner, method, array_of):
        usual = getattr(owner, method)

        def watched(*arguments):
            array = array_of(result := usual(*arguments), *arguments)
            if array is not None and not any(own() is array for own in arrays):
                if not ON_GPU:  # the emulator's launches leave cycles of references
                    gc.collect()
                arrays.append(weakref.ref(array))
                found["alive"].append(sum(own().nbytes for own in arrays if own() is not None))
            return result

        monkeypatch.setattr(owner, method, watched)

    watch(StreamedMatrices, "load", lambda _, matrices, matrix, parts: matrix.data.array)
    watch(_Probes, "_coarsened", lambda coarse, *_: coarse.array)
    watch(StreamedMatrices, "most_bytes", lambda nbytes, *_: found["estimates"].append(nbytes))
    return found


@pytest.mark.parametrize("vocab_size", [96, 1024], ids=["a layer is largest", "the head is largest"])
def test_the_matrices_keep_within_their_estimate(vocab_size, matrix_bytes, tmp_path):
    random, names = np.random.default_rng(0), ("token_embd.weight", "output.weight")
    tables = {name: random.normal(0, 0.1, (vocab_size, 64)).astype(np.float32) for name in names}
    path, text = map(str, write_files("llama", tmp_path, tables))
    assert main(["eval", path, "--base", path, "--text", text, "--context", "5", "--chunks", "1"]) == 0
    calibration = Calibration(read_model(path), text, context=5, limit=1, with_head=True)
    assert len(calibration.divergences([*names, "blk.1.ffn_down.weight"])) == 3
    (estimate,) = set(matrix_bytes["estimates"])
    assert 0.8 * estimate < max(matrix_bytes["alive"]) <= estimate


def test_too_little_memory_is_refused_with_what_would_do(tmp_path, backend, monkeypatch, capsys):
    def needed_for(*flags):
        monkeypatch.setattr(backend.memory, "free_bytes", lambda: 1000)
        assert gather(*files, *flags)[0] == 1
        pattern = r"needs ([\d,]+) bytes of GPU memory for one layer and one chunk, found 1,000"
        return int(re.search(pattern, capsys.readouterr().err)[1].replace(",", ""))

    files = write_files("qwen3moe", tmp_path)
    needed = needed_for()
    assert needed_for("--context", 100) > needed
    monkeypatch.setattr(backend.memory, "free_bytes", lambda: needed)
    assert_is_llama_imatrixs(gather(*files)[1], "qwen3moe")
