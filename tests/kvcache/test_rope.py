"""A model's append, which applies the heads' norms and RoPE on its way, against NumPy."""

import numpy as np
import pytest

from qdequant.kvcache import modules, sources
from qdequant.kvcache.launcher import NO_FRESH_ROWS
from qdequant.kvcache.model_cache import ModelCache, padded_step
from qdequant.kvcache.rope import Projections, RopeLayout, RopeWeights
from tests.models.poison import poisoned_scratch
from tests.support import ON_GPU, relative_error, to_device, to_host

HEADS, KV_HEADS = 4, 2
MAGNITUDE, EPSILON, SCALE = 1.5, 0.06, 0.05
FLOAT16_ROUNDING = 4e-4


class Layer:
    """Random weights, and a cache of one layer."""

    def __init__(self, head_dim, layout, bits):
        self.random, self.head_dim, self.layout = np.random.default_rng(head_dim), head_dim, layout
        self.norms = self.random.normal(size=(2, head_dim)).astype(np.float32)
        self.steps = self.random.integers(2**30, size=layout.turned // 2, dtype=np.uint32)
        self.weights = RopeWeights(to_device(self.steps), MAGNITUDE, EPSILON, *map(to_device, self.norms))
        sizes = {"num_kv_heads": KV_HEADS, "head_dim": head_dim, "capacity": 8192, "max_sequences": 3}
        self.cache = ModelCache([HEADS], [layout], **sizes, k_bits=bits, v_bits=bits)

    def plan(self, counts, rows, has_short_context=False):
        """Gives the step's projections on the device, which are columns of one array, and what they must become."""
        decodes = sum(count == 1 for count in counts.values())
        self.cache.plan_padded(counts, padded_step(rows, decodes, len(counts) - decodes, has_short_context))
        heads = self.random.normal(size=(rows, HEADS + 2 * KV_HEADS, self.head_dim)).astype(np.float32)
        heads[(real := sum(counts.values())) :] = np.nan
        q, k, v = np.split(heads[:real].astype(np.float64), [HEADS, HEADS + KV_HEADS], axis=1)
        expected = self.turned(q, self.norms[0]), self.turned(k, self.norms[1]), v
        return Projections(*np.split(to_device(heads), [HEADS, HEADS + KV_HEADS], axis=1)), expected

    def turned(self, heads, norm):
        if self.layout.has_norms:
            heads = heads / np.sqrt((heads**2).mean(axis=-1, keepdims=True) + EPSILON) * norm
        channels, positions = np.arange(self.layout.turned), self.cache.positions()[: len(heads), None, None]
        real, imaginary = channels.reshape(-1, 2).T if self.layout.interleaved else channels.reshape(2, -1)
        turns = MAGNITUDE * np.exp(2j * np.pi * positions * (self.steps / 2**32))
        pairs = (heads[..., real] + 1j * heads[..., imaginary]) * turns
        heads[..., real], heads[..., imaginary] = pairs.real, pairs.imag
        return heads


@pytest.mark.parametrize(
    ("head_dim", "layout", "prefill"),
    [
        (128, RopeLayout(128, interleaved=True, has_norms=False), 5),
        (168, RopeLayout(164, interleaved=False, has_norms=True), 130),
        *ON_GPU * [(256, RopeLayout(64, interleaved=False, has_norms=True), 5)],
        *ON_GPU * [(64, RopeLayout(20, interleaved=True, has_norms=True), 130)],
        *ON_GPU * [(96, RopeLayout(96, interleaved=False, has_norms=True), 5)],
    ],
    ids=str,
)
@poisoned_scratch()
def test_heads_are_normalized_and_turned_at_any_position(head_dim, layout, prefill):
    layer = Layer(head_dim, layout, bits=16)
    cache = layer.cache
    late, early, new = (cache.new_sequence() for _ in range(3))
    cache.plan({late: 5000, early: 77})
    projections, (q, k, v) = layer.plan({late: 1, early: 1, new: prefill}, rows=prefill + 5)
    found = cache._launcher.append_with_rope(0, cache._step, projections, layout, layer.weights, NO_FRESH_ROWS)
    assert relative_error(to_host(found)[: len(q)], q) < FLOAT16_ROUNDING
    for side, expected in enumerate((k, v)):
        late_rows, early_rows, new_rows = (to_host(cache.read(each, 0)[side]) for each in (late, early, new))
        assert relative_error(np.concatenate([late_rows[-1:], early_rows[-1:], new_rows]), expected) < FLOAT16_ROUNDING


def attention(q, k, v):
    """Causal, for queries that are the last rows."""
    k, v = (rows.repeat(HEADS // KV_HEADS, axis=1) for rows in (k, v))
    odds = np.tril(np.exp(SCALE * np.einsum("qhd,khd->hqk", q, k)), len(k) - len(q))
    return np.einsum("hqk,khd->qhd", odds / odds.sum(axis=-1, keepdims=True), v)


def attend(layer, projections):
    options = {"scale": SCALE, "fresh": layer.cache.new_fresh(0)}
    return to_host(layer.cache.append_and_attend(0, projections, layer.weights, **options))


@pytest.mark.parametrize(("bits", "length"), [(4, 130), *ON_GPU * [(8, 130), (8, 13), (4, 13), (16, 13), (8, 1500)]])
@poisoned_scratch()
def test_prefills_see_their_own_rows_exactly_and_store_them(bits, length):
    """The second prefill's sink tokens lie in two blocks."""
    layer = Layer(64, RopeLayout(64, interleaved=False, has_norms=True), bits)
    counts = {layer.cache.new_sequence(): count for count in (11, length)}
    projections, expected = layer.plan(counts, rows=length + 14)
    q, k, v = (rows[11:] for rows in expected)
    assert relative_error(attend(layer, projections)[11 : 11 + length], attention(q, k, v)) < 3 * FLOAT16_ROUNDING
    for stored, rows in zip(layer.cache.read(list(counts)[1], 0), (k, v), strict=True):
        assert relative_error(to_host(stored)[:8], rows[:8]) < FLOAT16_ROUNDING
        assert relative_error(to_host(stored)[-128:], rows[-128:]) < 0.01


@pytest.mark.parametrize("gpu", ["hopper"], indirect=True)
@pytest.mark.parametrize(("head_dim", "bits"), [(64, 8), *ON_GPU * [(128, 8), (128, 4), (256, 8), (80, 16)]])
@poisoned_scratch()
def test_the_kernel_for_short_contexts_sees_the_cache_and_its_own_rows(head_dim, bits, gpu):
    layer = Layer(head_dim, RopeLayout(64, interleaved=False, has_norms=True), bits)
    sequence, keys = layer.cache.new_sequence(), []
    for count in (3, 9, 70, 5, *ON_GPU * (200, 600, 17)):
        projections, (q, *own) = layer.plan({sequence: count}, rows=count + 3, has_short_context=True)
        found = attend(layer, projections)[:count]
        cached = [to_host(side)[:-count] for side in layer.cache.read(sequence, 0)]  # the step has moved the ring
        k, v = map(np.concatenate, zip(cached, own, strict=True))
        assert relative_error(found, attention(q, k, v)) < 5 * FLOAT16_ROUNDING
        keys.append(own[0])
    sink_tokens = to_host(layer.cache.read(sequence, 0)[0])[:8]  # which two steps have written
    assert relative_error(sink_tokens, np.concatenate(keys)[:8]) < FLOAT16_ROUNDING


@pytest.mark.parametrize("bits", [4, *ON_GPU * [8, 16]])
@pytest.mark.parametrize("side", [1, 2], ids=["k", "v"])
def test_a_row_past_the_range_of_float16_spoils_its_own_step(side, bits):
    layer = Layer(64, RopeLayout(32, interleaved=False, has_norms=False), bits)
    sequence = layer.cache.new_sequence()
    attend(layer, layer.plan({sequence: 9}, rows=9)[0])
    projections, _ = layer.plan({sequence: 2}, rows=2)
    projections[side][:, :, -1] = 1e5
    assert np.isnan(attend(layer, projections)).any(axis=(1, 2)).all()


@pytest.mark.parametrize("gpu", ["hopper"], indirect=True)
def test_a_dependent_launch_waits_before_it_reads_spilled_tables(gpu, monkeypatch):
    monkeypatch.setattr(modules, "BANK_BYTES", 64)
    monkeypatch.setitem(sources._COMMON_CONSTANTS, "BANK_BYTES", 64)
    layer = Layer(32, layout := RopeLayout(32, interleaved=True, has_norms=False), bits=16)
    projections, (q, _, _) = layer.plan({layer.cache.new_sequence(): count for count in (1, 1, 3)}, rows=5)
    found = layer.cache._launcher.append_with_rope(
        0, layer.cache._step, projections, layout, layer.weights, NO_FRESH_ROWS
    )
    assert relative_error(to_host(found), q) < FLOAT16_ROUNDING
