"""Lays out the tiled product's kernels and their workspace."""

from qdequant.device import Properties
from qdequant.ops.linear.launches import KernelLaunch, ProductPlan, filling_bytes, launch_of, numbers_of, target_for
from qdequant.ops.linear.merge import plan_merge
from qdequant.ops.linear.problem import Problem
from qdequant.ops.linear.strip import HALF_ROWS
from qdequant.ops.linear.tiles import normalize, prepare, route
from qdequant.ops.linear.tiles.choice import TileChoice
from qdequant.ops.linear.tiles.kernel import TileKernel
from qdequant.ops.linear.tiles.tiling import SLAB_COLUMNS, Tiling
from qdequant.ops.linear.tiles.workspace import Workspace
from qdequant.ptx import LANES, WORD_BYTES
from qdequant.sizes import ceil_div, round_up

_PREFETCH_BYTES = 4 << 20
"""The bytes that all blocks prefetch: about what memory delivers while the kernels ahead end. More measures slower."""
_PREPARING_BLOCKS_PER_MULTIPROCESSOR = 4


def plan_tiles(problem: Problem, gpu: Properties, choice: TileChoice) -> ProductPlan:
    (n, k), (_, tiling, uses_wgmma, run_steps) = problem.layout.shape[-2:], choice
    groups, tiles = most_groups(problem, tiling.height), ceil_div(n, tiling.outputs)
    steps, tile_pairs = ceil_div(k, tiling.strip.step_values), tiling.warps * HALF_ROWS
    blocks = min(ceil_div(groups * tiles * steps, run_steps), gpu.multiprocessors * tiling.resident_blocks)
    shares = ceil_div(steps - 1, run_steps) + 1 if run_steps % steps else 0
    offsets = _workspace(problem, tiling, groups, steps, shares * problem.rows * tiles * tile_pairs).offsets()
    workspace_bytes = offsets.pop("end")
    numbers = numbers_of(problem, steps=steps, tiles=tiles, groups=groups, run_steps=run_steps, **offsets)
    numbers.update(height=tiling.height, tile_pairs=tile_pairs, prefetched=_PREFETCH_BYTES // (blocks * tile_pairs * 2))

    target, is_x_scaled = target_for(gpu, uses_wgmma), problem.dtype != "float16"
    finish = None if shares else problem.finish
    kernel = TileKernel(
        target, tiling, is_x_scaled, bool(problem.routing), finish, problem.stores_pairs, problem.is_pooled
    )
    shared_bytes = filling_bytes(gpu, tiling.shared_bytes, tiling.resident_blocks)
    launches = [
        *_preparing(problem, gpu, 2 * steps * tiling.step_slabs),
        launch_of(kernel, target, blocks, tiling.threads, shared_bytes),
        *([plan_merge(problem, gpu, tiles * tile_pairs)] if shares else []),
    ]
    return ProductPlan(tuple(launches), numbers, workspace_bytes)


def most_groups(problem: Problem, height: int) -> int:
    """The most groups for any ids: each expert, and the ids out of range, may leave one nearly empty."""
    if not problem.routing:
        return ceil_div(problem.rows, height)
    buckets = min(problem.layout.shape[0] + 1, problem.rows)
    return buckets + (problem.rows - buckets) // height


def _workspace(problem: Problem, tiling: Tiling, groups: int, steps: int, merged_pairs: int) -> Workspace:
    is_routed = problem.routing is not None
    return Workspace(
        chunks=groups * steps * tiling.step_chunks * tiling.chunk_bytes // WORD_BYTES,
        scales=groups * tiling.height,
        partials=2 * merged_pairs,
        groups=2 * (groups + 1) * is_routed,
        rows=groups * tiling.height * is_routed,
        slots=problem.rows * is_routed,
    )


def _preparing(problem: Problem, gpu: Properties, row_vectors: int) -> list[KernelLaunch]:
    """The launches that route and prepare `x`. Where rows are few, several blocks share each."""
    target, strip, experts = target_for(gpu), problem.strip, problem.layout.shape[0]
    threads = min(round_up(row_vectors, LANES), prepare.MAX_THREADS)
    wanted = ceil_div(_PREPARING_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors, problem.rows)
    grid = problem.rows, min(ceil_div(row_vectors, threads), wanted), 1
    order = prepare.SlabOrder(strip.step_values, strip.quartering, strip.pairing)
    kernel = prepare.PrepareKernel(target, problem.dtype, order, bool(problem.routing))
    preparing = launch_of(kernel, target, grid, threads, prepare.SHARED_BYTES)
    if not problem.routing:
        return [preparing]
    if problem.rows > route.FEW_ROWS:
        return [plan_routing(problem, gpu), preparing]
    routing = route.RouteKernel(target, problem.routing.expert_weights, problem.is_pooled)
    return [launch_of(kernel._replace(own_routing=routing), target, grid, threads, route.shared_bytes(experts))]


def plan_routing(problem: Problem, gpu: Properties) -> KernelLaunch:
    assert problem.routing
    target, experts = target_for(gpu), problem.layout.shape[0]
    threads = min(round_up(max(problem.rows, experts), LANES), route.MAX_THREADS)
    kernel = route.RouteKernel(target, problem.routing.expert_weights, problem.is_pooled)
    return launch_of(kernel, target, 1, threads, route.shared_bytes(experts))


def with_norm(plan: ProductPlan, epsilon: float) -> ProductPlan | None:
    """The plan for an `x` of float32 whose RMS norm is still to be taken, if there is one. `plan` is for that norm."""
    (first, _), *others = plan.launches
    if not isinstance(first, prepare.PrepareKernel) or first.with_experts or first.dtype != "float16":
        return None
    threads = round_up(plan.numbers["steps"] * first.order.step_values // SLAB_COLUMNS, LANES)
    if threads > normalize.MAX_THREADS:
        return None
    kernel = normalize.NormalizeKernel(first.target, first.order, plan.numbers["k"], epsilon)
    launch = launch_of(kernel, first.target, plan.numbers["rows"], threads, normalize.SHARED_BYTES)
    return plan._replace(launches=(launch, *others))
