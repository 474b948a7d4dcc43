"""Chooses the tiled product's tiling and splits, and lays out its kernels."""

from qdequant.device import Properties
from qdequant.ops.linear.launches import Plan, launch_of, numbers_of, target_for
from qdequant.ops.linear.problem import Problem
from qdequant.ops.linear.tiles import prepare, route
from qdequant.ops.linear.tiles.kernel import TileKernel
from qdequant.ops.linear.tiles.tiling import SLAB_COLUMNS, Tiling
from qdequant.ops.linear.tiles.workspace import Workspace
from qdequant.ptx import LANES, WORD_BYTES
from qdequant.sizes import ceil_div, round_up

_PREFETCH_BYTES = 8 << 20


def plan_tiles(problem: Problem, gpu: Properties) -> Plan:
    height = min(64, 1 << (max(problem.rows, 8) - 1).bit_length())
    tiling = Tiling(problem.strip, height, 4, 1, 2, 2, 1, 1)
    steps = ceil_div(problem.layout.shape[-1], problem.strip.step_values)
    return plan_with(problem, gpu, tiling, min(steps, 3), 1, True, _PREFETCH_BYTES)


def count_groups(problem: Problem, height: int) -> int:
    """With experts, the most that any ids can make: each expert, and the ids out of range, may leave one unfilled."""
    if not problem.routing:
        return ceil_div(problem.rows, height)
    buckets = min(problem.layout.shape[0] + 1, problem.rows)
    return buckets + (problem.rows - buckets) // height


def plan_with(
    problem: Problem, gpu: Properties, tiling: Tiling, splits: int, per_multiprocessor: int, wgmma: bool, prefetch: int
) -> Plan:
    (n, k), strip, routing, rows = problem.layout.shape[-2:], tiling.strip, problem.routing, problem.rows
    groups, tiles, steps = (
        count_groups(problem, tiling.height),
        ceil_div(n, tiling.outputs),
        ceil_div(k, strip.step_values),
    )
    blocks = min(groups * tiles * splits, gpu.multiprocessors * per_multiprocessor)
    counters = groups * tiles * tiling.warps if splits > 1 else 0
    offsets = Workspace(
        chunks=groups * steps * tiling.step_chunks * tiling.chunk_bytes // WORD_BYTES,
        scales=groups * tiling.height,
        counters=counters,
        partials=counters * splits * tiling.lane_sums * LANES,
        groups=2 * (groups + 1) if routing else 0,
        rows=groups * tiling.height if routing else 0,
        slots=rows if routing else 0,
    ).offsets()
    nbytes = offsets.pop("end")
    numbers = numbers_of(problem, steps=steps, tiles=tiles, groups=groups, splits=splits, counters=counters, **offsets)
    numbers.update(height=tiling.height, prefetch_bytes=prefetch // (blocks * tiling.warps * tiling.strips * 16))

    target, launches = target_for(gpu), []
    if routing:
        threads = min(round_up(max(rows, numbers["experts"]), LANES), route.MAX_THREADS)
        router = route.RouteKernel(target, routing.pick_weights)
        launches.append(launch_of(router, target, 1, threads, route.shared_bytes(numbers["experts"])))
    preparer = prepare.PrepareKernel(target, problem.dtype, strip.step_values, strip.quartering, bool(routing))
    threads = min(round_up(steps * strip.step_values // SLAB_COLUMNS, LANES), prepare.MAX_THREADS)
    launches.append(launch_of(preparer, target, rows, threads, prepare.SHARED_BYTES))
    stores_pairs = problem.is_out_aligned and n % 2 == 0
    kernel = TileKernel(
        target_for(gpu, wgmma), tiling, problem.dtype != "float16", problem.finish, stores_pairs, bool(routing)
    )
    launches.append(launch_of(kernel, target, blocks, tiling.threads, tiling.shared_bytes))
    return Plan(tuple(launches), numbers, nbytes)
