"""Carries out the plan of a `linear`."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from qdequant.device import Array
from qdequant.device.driver import Chain, Driver, Launches
from qdequant.device.memory import ScratchAllocator
from qdequant.dtypes import FLOAT32, FLOAT_BYTES
from qdequant.ops.linear.call import Arrays
from qdequant.ops.linear.launches import KernelLaunch, ProductPlan
from qdequant.ops.linear.module import KERNEL
from qdequant.ops.linear.plan import Part, plan_linear
from qdequant.ops.linear.problem import LinearCall, parameters_for
from qdequant.ops.linear.texts import module_text
from qdequant.structs import Struct
from qdequant.tensor.packed import BYTE

RoundedRows = dict[str, Array]
"""What products in 8 bits have made of one `x`. Those that are given the same round it only once."""


Turns = Callable[[], Iterable[Array]]
"""For experts in a pool, which may not hold them all at once. It brings some of them there, and gives their slots."""


class LoadedProduct(Protocol):
    def __call__(self, arrays: Arrays, rounded: RoundedRows | None = None, turns: Turns | None = None, /) -> None: ...


class Launcher(NamedTuple):
    """Decides whose arrays a product takes: the back end's own, or torch's."""

    driver: Driver
    chain: Callable[[Launches, Struct, Mapping[str, int]], Chain]
    scratch: ScratchAllocator


def load_product(launcher: Launcher, call: LinearCall, parts: list[Part] | None = None) -> LoadedProduct:
    """Loads the call's kernels, and returns what launches them. `parts` is its plan, if that is made already."""
    parts = parts or plan_linear(call, launcher.driver.properties())
    products = [_load_part(launcher, part) for part in parts]
    if len(parts) == 1:
        return products[0]

    def run_parts(arrays: Arrays, rounded: RoundedRows | None = None, turns: Turns | None = None) -> None:
        for part, product in zip(parts, products, strict=True):
            start, n = part.problem.first_row // (call.experts_per_token or 1), arrays.out.shape[-1]
            out, add = (None if array is None else array.reshape(-1, n)[start:] for array in (arrays.out, arrays.add))
            product(arrays._replace(out=out, add=add), rounded, turns)

    return run_parts


def _load_part(launcher: Launcher, part: Part) -> LoadedProduct:
    product, shape = _load_plan(launcher, part.product), (part.problem.rows, part.problem.layout.shape[-2])
    gate, combine = (plan and _load_plan(launcher, plan) for plan in (part.gate, part.combine))

    def run_passes(arrays: Arrays, rounded: RoundedRows | None = None, turns: Turns | None = None) -> None:
        rounded = {} if rounded is None else rounded
        if gate:
            sums = launcher.scratch(shape, FLOAT32)
            gate(arrays._replace(weights=arrays.gate, out=sums), rounded, turns)
            arrays = arrays._replace(gate=sums)
        if combine:
            results = launcher.scratch((*shape, FLOAT_BYTES[part.picks_dtype]), BYTE)
            product(arrays._replace(out=results), rounded, turns)
            combine(arrays._replace(x=results))
        else:
            product(arrays, rounded, turns)

    return run_passes if gate or combine else product


def _load_plan(launcher: Launcher, plan: ProductPlan) -> LoadedProduct:
    launch, scratch, nbytes = _chain(launcher, plan), launcher.scratch, plan.workspace_bytes
    if plan.slabs:
        return _with_slabs(launcher, plan, launch)

    def run(arrays: Arrays, rounded: RoundedRows | None = None, turns: Turns | None = None) -> None:
        workspace = scratch((nbytes,), BYTE) if nbytes else None
        if turns is None:
            launch(arrays.pointers(workspace))
            return
        for slots in turns():  # each writes only its own experts' rows, so together they give one launch's bits
            launch(arrays._replace(slots=slots).pointers(workspace))

    return run


def _with_slabs(launcher: Launcher, plan: ProductPlan, round_x: Chain) -> LoadedProduct:
    slabs, slab_bytes = [_chain(launcher, slab) for slab in plan.slabs], plan.slab_bytes
    key = repr((plan.launches, plan.numbers))

    def run_slabs(arrays: Arrays, rounded: RoundedRows | None = None, turns: Turns | None = None) -> None:
        assert turns is None
        rounded = {} if rounded is None else rounded
        if key not in rounded:
            rounded[key] = launcher.scratch((plan.workspace_bytes,), BYTE)
            round_x(arrays.pointers(rounded[key]))
        pointers = arrays.pointers(rounded[key], launcher.scratch((slab_bytes,), BYTE))
        for launch in slabs:
            launch(pointers)

    return run_slabs


def _chain(launcher: Launcher, plan: ProductPlan) -> Chain:
    """Neighbours with the same parameters are packed together. Only the kernel that adds a LoRA has others."""

    def load(parameters: Struct, launches: Iterable[KernelLaunch]) -> tuple[Chain, int]:
        entries = [
            (launcher.driver.load_ptx(module_text(kernel)).entry(KERNEL, parameters, geometry.shared_bytes), geometry)
            for kernel, geometry in launches
        ]
        return launcher.chain(entries, parameters, plan.numbers), len(parameters.pointers)

    alike = itertools.groupby(plan.launches, lambda launch: parameters_for(getattr(launch.kernel, "finish", None)))
    chains = list(itertools.starmap(load, alike))

    def launch(pointers: Sequence[Array]) -> None:
        for chain, count in chains:
            chain(pointers[:count])

    return launch
