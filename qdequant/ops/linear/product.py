"""Carries out the plan of a `linear`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from qdequant.device.driver import Chain, Driver, Launches
from qdequant.device.memory import ScratchAllocator
from qdequant.dtypes import FLOAT32
from qdequant.ops.linear.call import Arrays
from qdequant.ops.linear.launches import ProductPlan
from qdequant.ops.linear.module import KERNEL
from qdequant.ops.linear.plan import Part, plan_linear
from qdequant.ops.linear.problem import PARAMETERS, LinearCall
from qdequant.ops.linear.texts import module_text
from qdequant.structs import Struct
from qdequant.tensor.packed import BYTE

Product = Callable[[Arrays], None]


class Launcher(NamedTuple):
    """Decides whose arrays a product takes: the back end's own, or torch's."""

    driver: Driver
    chain: Callable[[Launches, Struct, Mapping[str, int]], Chain]
    scratch: ScratchAllocator


def load_product(launcher: Launcher, call: LinearCall, parts: list[Part] | None = None) -> Product:
    """Loads the call's kernels, and returns what launches them. `parts` is its plan, if that is made already."""
    parts = parts or plan_linear(call, launcher.driver.properties())
    products = [_load_part(launcher, part) for part in parts]
    if len(parts) == 1:
        return products[0]

    def run_parts(arrays: Arrays) -> None:
        for part, product in zip(parts, products, strict=True):
            start, n = part.problem.first_row // (call.experts_per_token or 1), arrays.out.shape[-1]
            out, add = (None if array is None else array.reshape(-1, n)[start:] for array in (arrays.out, arrays.add))
            product(arrays._replace(out=out, add=add))

    return run_parts


def _load_part(launcher: Launcher, part: Part) -> Product:
    product, shape = _load_plan(launcher, part.product), (part.problem.rows, part.problem.layout.shape[-2])
    gate, combine = (plan and _load_plan(launcher, plan) for plan in (part.gate, part.combine))

    def run_passes(arrays: Arrays) -> None:
        if gate:
            sums = launcher.scratch(shape, FLOAT32)
            gate(arrays._replace(weights=arrays.gate, out=sums))
            arrays = arrays._replace(gate=sums)
        if combine:
            results = launcher.scratch(shape, FLOAT32)
            product(arrays._replace(out=results))
            combine(arrays._replace(x=results))
        else:
            product(arrays)

    return run_passes if gate or combine else product


def _load_plan(launcher: Launcher, plan: ProductPlan) -> Product:
    launches = [
        (launcher.driver.load_ptx(module_text(kernel)).entry(KERNEL, PARAMETERS, geometry.shared_bytes), geometry)
        for kernel, geometry in plan.launches
    ]
    launch, scratch = launcher.chain(launches, PARAMETERS, plan.numbers), launcher.scratch
    if not (nbytes := plan.workspace_bytes):
        return lambda arrays: launch((*arrays, None))
    return lambda arrays: launch((*arrays, scratch((nbytes,), BYTE)))
