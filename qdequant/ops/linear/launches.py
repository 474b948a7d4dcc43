"""What a planner gives: kernels, their geometries and their parameters, with no GPU touched."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple, Protocol

from qdequant.device import AMPERE, BLACKWELL, HOPPER, Geometry, Properties
from qdequant.device.driver import Dimensions
from qdequant.ops.linear.call import X_COLUMN_MULTIPLE
from qdequant.ops.linear.problem import NUMBERS, Problem
from qdequant.ptx import Target
from qdequant.sizes import round_up


class KernelSpec(Hashable, Protocol):
    def module_text(self) -> str: ...


class KernelLaunch(NamedTuple):
    kernel: KernelSpec
    geometry: Geometry


class ProductPlan(NamedTuple):
    launches: tuple[KernelLaunch, ...]
    numbers: Mapping[str, int]
    workspace_bytes: int = 0
    slabs: tuple["ProductPlan", ...] = ()
    """In 8 bits, what follows for each part of the weights. They read this workspace, and take turns at their own."""

    @property
    def kernels(self) -> list[KernelSpec]:
        return [kernel for plan in (self, *self.slabs) for kernel, _ in plan.launches]

    @property
    def slab_bytes(self) -> int:
        return max((slab.workspace_bytes for slab in self.slabs), default=0)


def target_for(gpu: Properties, uses_wgmma: bool = False) -> Target:
    if gpu.compute_capability < HOPPER:
        return Target(AMPERE)
    return Target(HOPPER, uses_wgmma, copies_within_block=gpu.compute_capability >= BLACKWELL)


def launch_of(
    kernel: KernelSpec, target: Target, grid: int | Dimensions, threads: int, shared_bytes: int = 0
) -> KernelLaunch:
    blocks = (grid, 1, 1) if isinstance(grid, int) else grid
    return KernelLaunch(kernel, Geometry(blocks, (threads, 1, 1), shared_bytes, None, target.has_dependent_launch))


def filling_bytes(gpu: Properties, needed: int, resident_blocks: int) -> int:
    """Enough shared memory that no more blocks fit. Those that start early would pile onto the first free places."""
    if gpu.compute_capability < HOPPER:
        return needed
    return max(needed, gpu.shared_bytes_per_multiprocessor // (resident_blocks + 1))


def numbers_of(problem: Problem, **own: int) -> dict[str, int]:
    """A launch's numbers: the problem's, the planner's own, and zero for those that its kernels do not read."""
    *experts, n, k = problem.layout.shape
    numbers = dict.fromkeys(NUMBERS, 0)
    numbers.update(n=n, k=round_up(k, X_COLUMN_MULTIPLE), row_bytes=problem.layout.row_bytes)
    numbers.update(rows=problem.rows, first_row=problem.first_row, experts=experts[0] if experts else 1)
    matrix_bytes = n * problem.layout.row_bytes
    count, stride = (problem.routing and problem.routing.pool) or (numbers["experts"], matrix_bytes)
    numbers.update(matrix_bytes=stride, array_bytes=(count - 1) * stride + matrix_bytes)
    if routing := problem.routing:
        numbers.update(id_bytes=routing.id_bytes, id_repeat=routing.ids.repeat, id_count=routing.ids.items)
        numbers.update(x_repeat=routing.x.repeat, x_count=routing.x.items, x_stride=routing.x_stride or numbers["k"])
    return numbers | own
