"""Sparse attention against NumPy, over what the cache holds."""

import numpy as np
import pytest

from qdequant.kvcache import sparse
from qdequant.kvcache.indexer import IndexerInputs, IndexerLayout
from qdequant.kvcache.model_cache import ModelCache, padded_step
from qdequant.kvcache.rope import Projections, RopeLayout, RopeWeights
from tests.kvcache.variants import HOPPER
from tests.models.poison import poisoned_scratch
from tests.support import ON_GPU, pretending, relative_error, to_device, to_host

KV_HEADS, TURNED, EPSILON, SCALE = 2, 8, 0.06, 0.2
LEAST_MARGIN = 3e-5
"""A row is not judged if its last pick is no further ahead of the next, as a share of the best score."""
SMALL = IndexerLayout(heads=10, head_dim=24, block_positions=4, picked_blocks=6, longest=2048)
REAL = IndexerLayout(heads=4, head_dim=128, block_positions=4, picked_blocks=512, longest=262144)


def in_float16(values):
    return values.astype(np.float16).astype(np.float64)


class Layer:
    """A cache of one sparse layer, and each sequence's raw keys of the indexer."""

    def __init__(self, indexer=SMALL, head_dim=32, group_size=3, bits=16, capacity=2048):
        self.random, self.indexer, self.head_dim, self.heads = (
            np.random.default_rng(0),
            indexer,
            head_dim,
            KV_HEADS * group_size,
        )
        sizes = {"num_kv_heads": KV_HEADS, "head_dim": head_dim, "capacity": capacity, "page_size": 64, "recent": 20}
        layout = RopeLayout(TURNED, interleaved=False, has_norms=False)
        self.cache = ModelCache([self.heads], [layout], indexers={0: indexer}, **sizes, k_bits=bits, v_bits=bits)
        self.steps = self.random.integers(2**30, size=TURNED // 2, dtype=np.uint32)
        self.norms = self.random.normal(1, 0.3, (2, indexer.head_dim)).astype(np.float32)
        self.rope = RopeWeights(to_device(self.steps), 1.0, EPSILON, *map(to_device, self.norms))
        self.raw_keys = {}

    def new(self, length):
        """A sequence whose rows were only appended."""
        self.raw_keys[seq := self.cache.new_sequence()] = np.empty((0, self.indexer.head_dim))
        if length:
            projections, inputs = self.plan({seq: length}, padding=0)
            self.cache.append_projections(
                0, projections._replace(q=projections.q[:, :0]), self.rope, inputs.without_queries()
            )
        return seq

    def fork(self, parent, length):
        self.raw_keys[seq := self.cache.fork(parent, length)] = self.raw_keys[parent][:length]
        return seq

    def plan(self, counts, padding):
        rows, decodes = sum(counts.values()), sum(count == 1 for count in counts.values())
        self.cache.plan_padded(counts, padded_step(rows + padding, decodes, len(counts) - decodes))
        shapes = (self.heads + 2 * KV_HEADS, self.head_dim), (self.indexer.heads + 1, self.indexer.head_dim)
        heads, index = (self.random.normal(0.5, 1, (rows + padding, *shape)).astype(np.float32) for shape in shapes)
        heads[rows:] = index[rows:] = np.nan
        for seq, keys in zip(counts, np.split(index[:rows, -1], np.cumsum(list(counts.values()))), strict=False):
            self.raw_keys[seq] = np.concatenate([self.raw_keys[seq], keys])
        projections = Projections(*np.split(to_device(heads), [self.heads, self.heads + KV_HEADS], axis=1))
        return projections, IndexerInputs(*np.split(to_device(index), [self.indexer.heads], axis=1), self.rope)

    def turned(self, heads, positions):
        pairs = (heads[..., : TURNED // 2] + 1j * heads[..., TURNED // 2 : TURNED]) * np.exp(
            2j * np.pi * np.reshape(positions, (-1, 1)) * (self.steps / 2**32)
        )
        return np.concatenate([pairs.real, pairs.imag, heads[..., TURNED:]], axis=-1)

    def seen(self, seq, position, queries):
        """The positions that a row sees, or None if rounding might change them."""
        size, picked = self.indexer.block_positions, self.indexer.picked_blocks
        if (blocks := (position + 1) // size) <= picked:
            return np.arange(position + 1)
        keys = in_float16(self.raw_keys[seq][: blocks * size]).reshape(blocks, size, -1).mean(axis=1)
        queries, keys = (
            rows / np.sqrt((rows**2).mean(axis=-1, keepdims=True) + EPSILON) * norm
            for rows, norm in zip((queries, keys), self.norms, strict=True)
        )
        queries, keys = self.turned(queries, position), self.turned(keys, np.arange(blocks) * size)
        scores = np.maximum(in_float16(queries) @ in_float16(keys).T, 0).sum(axis=0)
        order = np.argsort(-scores, kind="stable")
        if 0 < scores[order[picked - 1]] - scores[order[picked]] < LEAST_MARGIN * scores.max():
            return None
        return np.r_[(order[:picked, None] * size + np.arange(size)).ravel(), blocks * size : position + 1]

    @poisoned_scratch()
    def check_step(self, counts, tolerance=2e-3, edit=lambda inputs: None):
        projections, inputs = self.plan(counts, padding=2)
        edit(inputs)
        found = to_host(self.cache.append_and_attend(0, projections, self.rope, scale=SCALE, indexer=inputs))
        rows = zip(found, to_host(projections.q), to_host(inputs.q), self.cache.positions(), strict=True)
        judged = 0
        for seq, count in counts.items():
            k, v = (to_host(side).repeat(self.heads // KV_HEADS, axis=1) for side in self.cache.read(seq, 0))
            for _, (own, q, index_q, position) in zip(range(count), rows, strict=False):
                if (seen := self.seen(seq, position, index_q)) is not None:
                    odds = np.exp(SCALE * np.einsum("hd,khd->hk", self.turned(q, position), k[seen]))
                    expected = np.einsum("hk,khd->hd", odds / odds.sum(axis=-1, keepdims=True), v[seen])
                    assert relative_error(own, expected) < tolerance, position
                    judged += 1
        assert judged > sum(counts.values()) / 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bits": 4, "group_size": 19},
        {"bits": 8, "indexer": SMALL._replace(block_positions=3, picked_blocks=30)},
        *ON_GPU * [{"head_dim": 256, "group_size": 12, "bits": bits} for bits in (3, 8, 16)],
    ],
    ids=str,
)
def test_each_row_of_a_ragged_batch_sees_the_blocks_that_it_picks(options):
    layer = Layer(**options)
    long, short, new = layer.new(301), layer.new(22), layer.new(0)
    layer.check_step({long: 1, short: 9, new: 3})
    layer.check_step({long: 1})


def test_a_fork_may_begin_inside_a_block():
    layer = Layer()
    parent = layer.new(70)
    child = layer.fork(parent, 62)
    layer.check_step({child: 7, parent: 3})


def test_a_long_step_scores_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(sparse, "MAX_SCORES", 3 * 512)
    layer = Layer()
    layer.check_step({layer.new(50): 8})


def test_of_equal_scores_the_first_are_picked():
    layer = Layer()
    layer.check_step({layer.new(300): 2}, edit=lambda inputs: inputs.q.fill(0))


def test_blocks_that_are_not_picked_are_not_read():
    """A weight of 0 would not silence their NaN. Queries of zeros pick the first blocks."""
    layer = Layer()
    seq = layer.new(24)
    projections, inputs = layer.plan({seq: 40}, padding=0)
    projections.v.fill(np.nan)
    layer.cache.append_projections(0, projections, layer.rope, inputs)
    layer.check_step({seq: 3}, edit=lambda inputs: inputs.q.fill(0))


@pytest.mark.skipif(ON_GPU, reason="only the emulator sees an access ahead of the wait")
def test_dependent_launches_wait_their_turn():
    with pretending(**HOPPER):
        layer = Layer()
        layer.check_step({layer.new(40): 2})


@pytest.mark.gpu
@pytest.mark.parametrize("length", [2040, 40_000])
def test_the_sizes_of_a_real_model(length):
    layer = Layer(REAL, head_dim=256, group_size=12, bits=8, capacity=2**17)
    seq = layer.new(length)
    layer.check_step({seq: 100})
    layer.check_step({seq: 1, layer.new(3000): 1, layer.new(5000): 1, layer.new(9): 4})
