"""Launches the kernels of sparse attention, which are in kernels/kvcache/sparse/."""

from typing import Any

import numpy as np

from qdequant.device import Array, Backend, Geometry
from qdequant.device.driver import Dimensions
from qdequant.dtypes import FLOAT16, FLOAT32
from qdequant.kvcache.indexer import SCORE_THREADS, IndexerInputs, IndexerLayout
from qdequant.kvcache.launcher import NO_FRESH_ROWS, CacheLauncher, Scoring
from qdequant.kvcache.layout import CacheLayout
from qdequant.kvcache.modules import Modules
from qdequant.kvcache.parameters import INDEX
from qdequant.kvcache.plans import is_chained, plan_sparse
from qdequant.kvcache.rope import RopeLayout
from qdequant.kvcache.shapes import sparse_shape
from qdequant.kvcache.sources import attend_source, index_source
from qdequant.kvcache.variant import TILE
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div

MAX_SCORES = 2**24
"""A long step scores a few of its rows at a time, so that its scratch does not grow with the context."""
_SCORING_BLOCKS_PER_SM = 4


class SparseLayer:
    def __init__(
        self,
        backend: Backend,
        parts: tuple[CacheLayout, Modules, CacheLauncher],
        layer: int,
        query_heads: int,
        rope: RopeLayout,
        indexer: IndexerLayout,
    ) -> None:
        layout, self._modules, self._launcher = parts
        self._scratch, self._gpu = backend.memory.scratch, backend.driver.properties()
        self._layer, self._spec, self._indexer = layer, layout.layers[layer], indexer
        self._index_in_page, self._group_size = layout.index_in_page(layer), query_heads // self._spec.kv_heads
        self._max_blocks = min(indexer.longest, layout.max_length) // indexer.block_positions
        variant, is_dependent = self._spec.variant, is_chained(self._gpu)
        self._shape = sparse_shape(self._gpu, variant, self._group_size, indexer.block_positions, indexer.picked_blocks)
        self.sources = (
            index_source(variant, rope, indexer, is_dependent),
            attend_source(variant, self._shape, is_dependent),
        )

    def append(self, inputs: IndexerInputs) -> dict[str, Any]:
        """Stores the indexer's keys, and gives the parameters with which its other kernels find the queries."""
        (rows, heads, _), (q, k, rope) = inputs.q.shape, inputs
        parameters = {
            "memory": self._launcher.layer_memory[self._layer],
            "index_in_page": self._index_in_page,
            "q": _in_place(q),
            "k": _in_place(k),
            "q_norm": rope.q_norm,
            "k_norm": rope.k_norm,
            "rope": rope.fields,
            "queries": self._scratch((rows, heads, self._indexer.dim), FLOAT16),
            "scores": None,
            "picks": None,
            "first_row": 0,
            "max_blocks": self._max_blocks,
        }
        self._launch("append_index", (rows, 1 + heads, 1), LANES, parameters)
        return parameters

    def attend(self, q: Array, inputs: IndexerInputs, scoring: Scoring, out: Array) -> None:
        """Also appends the indexer's keys."""
        picks = self._pick(len(q), self.append(inputs))
        plan = plan_sparse(self._gpu, self._spec, self._shape, self._group_size, len(q))
        launch = plan, self._launcher.attend_kernel(self._spec.variant, plan)
        self._launcher.launch_attend([launch], self._layer, q, NO_FRESH_ROWS, scoring, out, picks)

    def _pick(self, rows: int, parameters: dict[str, Any]) -> Array:
        """None if no sequence can have more blocks than a row picks."""
        if self._max_blocks <= self._indexer.picked_blocks:
            return None
        picks, share = (
            self._scratch((rows, self._indexer.picked_blocks), np.int32),
            max(MAX_SCORES // self._max_blocks, 1),
        )
        scores = self._scratch((min(rows, share), self._max_blocks), FLOAT32)
        most_parts = ceil_div(self._max_blocks, TILE * SCORE_THREADS // LANES)
        for first in range(0, rows, share):
            count, own = min(share, rows - first), parameters | {"scores": scores, "picks": picks, "first_row": first}
            parts = min(ceil_div(_SCORING_BLOCKS_PER_SM * self._gpu.multiprocessors, count), most_parts)
            self._launch("score_blocks", (count, parts, 1), SCORE_THREADS, own)
            self._launch("pick_blocks", (count, 1, 1), self._indexer.pick_threads, own)
        return picks

    def _launch(self, name: str, grid: Dimensions, threads: int, parameters: dict[str, Any]) -> None:
        geometry = Geometry(grid, (threads, 1, 1), dependent=is_chained(self._gpu))
        self._modules.entry(self.sources[0], name, INDEX).launch(geometry, parameters)


def _in_place(array: Array) -> tuple[Array, int, int, int]:
    """The fields of `ROWS` for float32 that is read value by value, and so needs no alignment."""
    return array, array.strides[0] // array.itemsize, array.strides[1] // array.itemsize, 0
