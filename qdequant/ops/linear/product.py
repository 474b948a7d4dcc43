"""Carries out the plan of a `linear`."""

import numpy as np

from qdequant.device import Backend
from qdequant.ops.linear.launches import Plan
from qdequant.ops.linear.module import KERNEL
from qdequant.ops.linear.plan import Part, plan_linear
from qdequant.ops.linear.problem import PARAMETERS, Arrays, Request


class Product:
    def __init__(self, backend: Backend, request: Request) -> None:
        self._picks = request.summed_picks or 1
        self._parts = [_LoadedPart(backend, part) for part in plan_linear(request, backend.driver.properties())]

    def __call__(self, arrays: Arrays) -> None:
        if len(self._parts) == 1:
            self._parts[0].run(arrays)
            return
        for part in self._parts:
            start, n = part.first_row // self._picks, arrays.out.shape[-1]
            out, add = (None if array is None else array.reshape(-1, n)[start:] for array in (arrays.out, arrays.add))
            part.run(arrays._replace(out=out, add=add))


class _LoadedPart:
    def __init__(self, backend: Backend, part: Part) -> None:
        self.first_row, self._scratch = part.problem.first_row, backend.memory.scratch
        self._shape = part.problem.rows, part.problem.layout.shape[-2]
        self._product = LoadedPlan(backend, part.product)
        self._gate, self._combine = (plan and LoadedPlan(backend, plan) for plan in (part.gate, part.combine))

    def run(self, arrays: Arrays) -> None:
        if self._gate:
            sums = self._scratch(self._shape, np.float32)
            self._gate.run(arrays._replace(weights=arrays.gate, out=sums))
            arrays = arrays._replace(gate=sums)
        if self._combine:
            results = self._scratch(self._shape, np.float32)
            self._product.run(arrays._replace(out=results))
            self._combine.run(arrays._replace(x=results))
        else:
            self._product.run(arrays)


class LoadedPlan:
    def __init__(self, backend: Backend, plan: Plan) -> None:
        launches = [
            (backend.driver.load_ptx(kernel.module_text()).entry(KERNEL, PARAMETERS, geometry.shared_bytes), geometry)
            for kernel, geometry in plan.launches
        ]
        self._launch = backend.driver.chain(launches, PARAMETERS, plan.numbers)
        self._scratch, self._workspace = backend.memory.scratch, plan.workspace_bytes

    def run(self, arrays: Arrays) -> None:
        self._launch((*arrays, self._scratch((self._workspace,), np.uint8) if self._workspace else None))
