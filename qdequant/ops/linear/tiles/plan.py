"""Chooses the tiled product's tiling and splits, and lays out its kernels."""

from qdequant.device import Properties
from qdequant.ops.linear.launches import Plan, launch_of, numbers_of, target_for
from qdequant.ops.linear.problem import Problem
from qdequant.ops.linear.strip import HALF_ROWS
from qdequant.ops.linear.tiles import merge, prepare, route
from qdequant.ops.linear.tiles.kernel import TileKernel
from qdequant.ops.linear.tiles.tiling import Tiling
from qdequant.ops.linear.tiles.workspace import Workspace
from qdequant.ptx import LANES, WORD_BYTES
from qdequant.sizes import ceil_div, round_up

_PREFETCH_BYTES = 8 << 20


def plan_tiles(problem: Problem, gpu: Properties) -> Plan:
    height = min(64, 1 << (max(problem.rows, 8) - 1).bit_length())
    tiling = Tiling(problem.strip, height, 4, 3, 2, 2, 1)
    steps = ceil_div(problem.layout.shape[-1], problem.strip.step_values)
    return plan_with(problem, gpu, tiling, steps if problem.routing or steps < 3 else 2, True, _PREFETCH_BYTES)


def count_groups(problem: Problem, height: int) -> int:
    """With experts, the most that any ids can make: each expert, and the ids out of range, may leave one unfilled."""
    if not problem.routing:
        return ceil_div(problem.rows, height)
    buckets = min(problem.layout.shape[0] + 1, problem.rows)
    return buckets + (problem.rows - buckets) // height


def plan_with(
    problem: Problem, gpu: Properties, tiling: Tiling, run_steps: int, wgmma: bool, prefetch: int, pt: int = 256
) -> Plan:
    (n, k), strip, routing, rows = problem.layout.shape[-2:], tiling.strip, problem.routing, problem.rows
    groups, tiles = count_groups(problem, tiling.height), ceil_div(n, tiling.outputs)
    steps, tile_pairs = ceil_div(k, strip.step_values), tiling.warps * HALF_ROWS
    blocks = min(ceil_div(groups * tiles * steps, run_steps), gpu.multiprocessors * tiling.resident_blocks)
    shares = ceil_div(steps - 1, run_steps) + 1 if run_steps % steps else 0
    offsets = Workspace(
        chunks=groups * steps * tiling.step_chunks * tiling.chunk_bytes // WORD_BYTES,
        scales=groups * tiling.height,
        partials=shares * rows * tiles * tile_pairs * 2,
        groups=2 * (groups + 1) if routing else 0,
        rows=groups * tiling.height if routing else 0,
        slots=rows if routing else 0,
    ).offsets()
    nbytes = offsets.pop("end")
    numbers = numbers_of(problem, steps=steps, tiles=tiles, groups=groups, run_steps=run_steps, **offsets)
    numbers.update(height=tiling.height, tile_pairs=tile_pairs, prefetched=prefetch // (blocks * tile_pairs * 2))

    target, launches = target_for(gpu), []
    if routing:
        threads = min(round_up(max(rows, numbers["experts"]), LANES), route.MAX_THREADS)
        router = route.RouteKernel(target, routing.pick_weights)
        launches.append(launch_of(router, target, 1, threads, route.shared_bytes(numbers["experts"])))
    preparer = prepare.PrepareKernel(
        target, problem.dtype, strip.step_values, strip.quartering, strip.pairing, bool(routing)
    )
    vectors = 2 * steps * tiling.step_slabs
    threads = min(round_up(vectors, LANES), pt)
    pieces = max(1, min(ceil_div(vectors, threads), 4 * gpu.multiprocessors // rows))
    launches.append(launch_of(preparer, target, rows, threads, prepare.SHARED_BYTES, pieces))
    stores_pairs = problem.is_out_aligned and n % 2 == 0
    is_scaled, finish = problem.dtype != "float16", None if shares else problem.finish
    kernel = TileKernel(target_for(gpu, wgmma), tiling, is_scaled, bool(routing), finish, stores_pairs)
    crowding = gpu.shared_bytes_per_multiprocessor // (tiling.resident_blocks + 1)
    launches.append(launch_of(kernel, target, blocks, tiling.threads, max(tiling.shared_bytes, crowding)))
    if shares:
        merger = merge.MergeKernel(target, problem.finish, stores_pairs)
        blocks = ceil_div(rows * tiles * tile_pairs, merge.THREADS * merge.THREAD_PAIRS)
        launches.append(launch_of(merger, target, blocks, merge.THREADS))
    return Plan(tuple(launches), numbers, nbytes)
