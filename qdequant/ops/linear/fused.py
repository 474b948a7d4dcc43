"""Launches the fused product."""

import math

from qdequant.device import Array, Backend
from qdequant.ops.linear import kernel
from qdequant.ops.linear.plan import FusedPlan, Problem
from qdequant.ptx import VECTOR_BYTES
from qdequant.tensor.packed import PackedData


class FusedProduct:
    def __init__(self, backend: Backend, problem: Problem, plan: FusedPlan) -> None:
        layout, with_experts = problem.layout, len(problem.layout.shape) == 3
        module = backend.driver.load_ptx(kernel.write_module(plan.tiling, problem.dtype, with_experts))
        self._kernel = module.entry(kernel.KERNEL, kernel.parameters(with_experts), plan.tiling.shared_bytes)
        self._backend, self._plan = backend, plan
        self._numbers = {
            "n": layout.shape[-2],
            "k": plan.k,
            "row_bytes": layout.row_bytes,
            "rows": problem.rows,
            "groups": plan.groups,
            "fewest_tiles": plan.fewest_tiles,
            "blocks_with_one_more": plan.blocks_with_one_more,
        }

    def __call__(self, x: Array, weight: PackedData, ids: Array | None, out: Array) -> None:
        x = self._as_whole_vectors(x)
        parameters = dict(self._numbers, weights=weight.data, x=x, out=out)
        if ids is not None:
            x, x_repeat, x_count = self._walk(x, x.shape[:-1], out.shape[:-1])
            ids, id_repeat, id_count = self._walk(ids, ids.shape, out.shape[:-1])
            parameters.update(x=x, x_repeat=x_repeat, x_count=x_count, experts=weight.layout.shape[0])
            parameters.update(ids=ids, id_repeat=id_repeat, id_count=id_count, id_bytes=ids.itemsize)
        self._kernel.launch(self._plan.geometry, parameters)

    def _as_whole_vectors(self, x: Array) -> Array:
        """The kernel reads rows in aligned vectors, so an odd length is filled up with zeros."""
        if (columns := x.shape[-1]) == self._plan.k:
            return self._backend.memory.contiguous(x, VECTOR_BYTES)
        padded = self._backend.memory.scratch((*x.shape[:-1], self._plan.k), x.dtype)
        padded[..., :columns], padded[..., columns:] = x, 0
        return padded

    def _walk(self, array: Array, own: tuple[int, ...], full: tuple[int, ...]) -> tuple[Array, int, int]:
        """An array, `repeat` and `count`, so that its item `i // repeat % count` is item `i` of the broadcast."""
        padded = (1,) * (len(full) - len(own)) + own
        varying = [axis for axis, size in enumerate(padded) if size > 1]
        start, stop = (varying[0], varying[-1] + 1) if varying else (0, 0)
        if padded[start:stop] == full[start:stop]:
            return array, math.prod(full[stop:]), math.prod(own)
        broadcast = self._backend.xp.broadcast_to(array, full + array.shape[len(own) :])
        return self._backend.memory.contiguous(broadcast), 1, math.prod(full)
