"""A probe's KL, against that of `Model` on a file in which that tensor alone is quantized."""

import numpy as np
import pytest

import qdequant
from qdequant.cli.calibration import Calibration
from qdequant.files.model import read_model
from qdequant.models.calibration import probes
from qdequant.models.layerwise import model as layerwise
from tests.calibration.recorded import write_files
from tests.support import ON_GPU, to_host

CONTEXT, CHUNKS = (40, 2) if ON_GPU else (6, 1)
CASES = {
    "llama": ["token_embd.weight", "blk.0.attn_v.weight", "blk.1.ffn_gate.weight", "output.weight"],
    "gemma4-small": ["token_embd.weight", "blk.0.attn_k.weight"],
    "gemma4-sparse": ["blk.0.ffn_down_exps.weight"],
}
"""The Gemmas' embedding is their head too."""


def logprobs(path, chunks):
    with qdequant.Model(path, k_bits=16, v_bits=16, speculate=None, prefix_cache=False) as model:
        logits = np.vstack([to_host(model.logits(chunk.tolist())) for chunk in chunks]).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


@pytest.mark.parametrize(("name", "room"), [("llama", 3), *((name, 100) for name in CASES)])
def test_a_probe_finds_the_kl_of_its_tensor_alone(name, room, tmp_path, monkeypatch):
    """With room for three chunks' activations, each probe takes a pass of its own."""
    monkeypatch.setattr(layerwise, "MAX_HEAD_ROWS", CONTEXT - 2)
    monkeypatch.setattr(probes, "_SLAB_VALUES", 3000)
    path, text = write_files(name, tmp_path)
    calibration = Calibration(read_model(path), str(text), CONTEXT, CHUNKS, with_head=True)
    imatrix, model = calibration.imatrix, calibration._model
    model.most_chunks = room * CHUNKS
    found, exact = calibration.divergences(CASES[name]), logprobs(path, model.chunks)
    assert set(found) == set(CASES[name])
    for tensor, (format, divergence) in found.items():
        with qdequant.open(path) as file:
            own = file[tensor]
            importance = imatrix.importance(tensor).reshape(*own.shape[:-2], -1) if imatrix.has_data(tensor) else None
            coarse = qdequant.dequantize(qdequant.quantize(own, format.qtype, importance=importance))
            qdequant.save(tmp_path / "coarse.gguf", dict(file) | {tensor: coarse}, file.metadata)
        expected = (np.exp(exact) * (exact - logprobs(tmp_path / "coarse.gguf", model.chunks))).sum(axis=1).mean()
        assert divergence == pytest.approx(expected, rel=0.05), tensor


def test_a_fused_tensor_gets_the_sum_of_its_parts(tmp_path):
    path, text = write_files("gemma4-sparse", tmp_path)
    calibration = Calibration(read_model(path), str(text), CONTEXT, CHUNKS, with_head=True)
    parts = [f"blk.1.ffn_{part}_exps.weight" for part in ("up", "gate")]
    each = [own for _, own in probes.measure_divergences(calibration._model, parts, calibration._sums).values()]
    [(_, total)] = calibration.divergences(["blk.1.ffn_gate_up_exps.weight"]).values()
    assert len(each) == 2
    assert total == sum(each)


@pytest.mark.parametrize(("stored", "is_probed"), [("Q8_0", True), ("BF16", True), ("Q4_0", False)])
def test_a_tensor_is_probed_only_in_a_coarser_type_than_its_own(stored, is_probed, tmp_path):
    path, text = write_files("llama", tmp_path)
    with qdequant.open(path) as file:
        own = qdequant.quantize(file[name := "blk.1.ffn_down.weight"], stored)
    calibration = Calibration(
        read_model(write_files("llama", tmp_path, {name: own})[0]), str(text), CONTEXT, CHUNKS, False
    )
    assert [divergence > 1e-5 for _, divergence in calibration.divergences([name]).values()] == [True] * is_probed
