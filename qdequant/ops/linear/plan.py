"""Which way a `linear` goes, from its shapes and the GPU alone."""

from typing import NamedTuple

from qdequant.device import MAX_GRID_HEIGHT, Properties
from qdequant.dtypes import FLOAT_BYTES
from qdequant.ops.linear import combine
from qdequant.ops.linear.few_rows import choice as few_rows_choice
from qdequant.ops.linear.few_rows.plan import plan_few_rows
from qdequant.ops.linear.int8 import plan as int8_plan
from qdequant.ops.linear.launches import KernelSpec, ProductPlan, launch_of, numbers_of, target_for
from qdequant.ops.linear.problem import Finish, LinearCall, Problem
from qdequant.ops.linear.tiles import choice as tile_choice
from qdequant.ops.linear.tiles import plan as tile_plan
from qdequant.ops.linear.tiles import route
from qdequant.ops.linear.tiles.plan import plan_tiles
from qdequant.ptx import WORD_BYTES
from qdequant.sizes import ceil_div

SCRATCH_BYTES = 240_000_000
"""The scratch that one part may plan for, which keeps a call's under 256 MB."""
_MAX_TILED_COLUMNS = 2**20
"""With more columns than this, a few groups of `x` would fill the scratch."""
_MAX_UNGROUPED_PICKS = 8
_MAX_FEW_ROWS = 32
_CHOICES_TRIED = 3


class Part(NamedTuple):
    """All that is done for some neighbouring rows. Between the passes, results lie in scratch."""

    problem: Problem
    gate: ProductPlan | None
    """The gate's own product, if it has another type than the weight."""
    product: ProductPlan
    combine: ProductPlan | None
    """The weighted sum of the picks, with `expert_weights`."""
    picks_dtype: str = "float32"
    """That of the results which `combine` reads. A gate's are always float32."""

    @property
    def kernels(self) -> list[KernelSpec]:
        return [kernel for plan in (self.gate, self.product, self.combine) if plan for kernel in plan.kernels]

    @property
    def scratch_bytes(self) -> int:
        passed_on = (self.gate is not None) * WORD_BYTES + (self.combine is not None) * FLOAT_BYTES[self.picks_dtype]
        plans = [plan for plan in (self.gate, self.product) if plan]
        kept = sum(plan.workspace_bytes for plan in plans if plan.slabs)  # for the other to find
        workspace = kept + max(plan.slab_bytes or plan.workspace_bytes for plan in plans)
        return workspace + passed_on * self.problem.rows * self.problem.layout.shape[-2]


def plan_linear(call: LinearCall, gpu: Properties) -> list[Part]:
    rows = call.problem.rows
    if call.exact_rows:
        exact = call._replace(problem=call.problem._replace(allows_int8=False), allows_bfloat16_picks=False)
        if not int8_plan.suits_int8(call.problem.layout, rows - call.exact_rows, gpu):
            return _plan_rows(exact, 0, rows, gpu)
        return _plan_rows(exact, 0, call.exact_rows, gpu) + _plan_rows(call, call.exact_rows, rows, gpu)
    return _plan_rows(call, 0, rows, gpu)


def _plan_rows(call: LinearCall, start: int, stop: int, gpu: Properties) -> list[Part]:
    """Cuts the rows into as few parts as keep the scratch small. A token's picks stay together."""
    picks = call.experts_per_token or 1
    tokens = (stop - start) // picks
    is_tiled = _may_be_tiled(call.problem._replace(rows=stop - start), gpu)
    share = tokens if is_tiled else min(tokens, MAX_GRID_HEIGHT // picks)
    while (first := _plan_part(call, start, share * picks, gpu)).scratch_bytes > SCRATCH_BYTES and share > 1:
        share = min(share - 1, ceil_div(tokens, ceil_div(tokens * first.scratch_bytes, share * SCRATCH_BYTES)))
    if share < tokens and call.problem.allows_int8 and not first.product.slabs:  # parts too small for it to pay
        return _plan_rows(call._replace(problem=call.problem._replace(allows_int8=False)), start, stop, gpu)
    rows = share * picks
    return [first, *(_plan_part(call, at, min(rows, stop - at), gpu) for at in range(start + rows, stop, rows))]


def plan_with_norm(parts: list[Part], epsilon: float) -> list[Part] | None:
    """The same plan with the RMS norm of `x` taken on the way, if all its products can do that."""

    def with_norm(plan: ProductPlan) -> ProductPlan | None:
        return (int8_plan.with_norm if plan.slabs else tile_plan.with_norm)(plan, epsilon)

    fused = []
    for part in parts:
        gate, product = part.gate and with_norm(part.gate), with_norm(part.product)
        if not product or (part.gate and not gate):
            return None
        fused.append(part._replace(gate=gate, product=product))
    return fused


def _plan_part(call: LinearCall, first_row: int, rows: int, gpu: Properties) -> Part:
    problem = call.problem._replace(first_row=first_row, rows=rows)
    into_scratch = problem._replace(finish=Finish("float32"), is_out_aligned=True)
    gate = None
    if call.other_gate:
        layout, skew = call.other_gate
        gate = _plan_product(into_scratch._replace(layout=layout, skew=skew), gpu)
    if not call.experts_per_token:
        return Part(problem, gate, _plan_product(problem, gpu), None)
    dtype = _picks_dtype(problem, rows // call.experts_per_token, gpu) if call.allows_bfloat16_picks else "float32"
    each_pick = into_scratch._replace(finish=problem.finish._replace(out=dtype, add=None))
    weighted_sum = _plan_combine(problem, call.experts_per_token, dtype, gpu)
    return Part(problem, gate, _plan_product(each_pick, gpu), weighted_sum, dtype)


def _picks_dtype(problem: Problem, tokens: int, gpu: Properties) -> str:
    """With tokens enough for 8 bits, the picks' results are bfloat16, which halves their traffic and errs far less."""
    is_whole = problem.is_out_aligned and problem.layout.shape[-2] * FLOAT_BYTES["bfloat16"] % combine.THREAD_BYTES == 0
    return "bfloat16" if is_whole and tokens >= int8_plan.fewest_rows(gpu) else "float32"


def _plan_product(problem: Problem, gpu: Properties) -> ProductPlan:
    if problem.allows_int8 and int8_plan.suits_int8(problem.layout, problem.rows, gpu):
        return int8_plan.plan_int8(problem, gpu, int8_plan.ranked_tilings(problem, gpu)[0])
    tiled = tile_choice.ranked_choices(problem, gpu)[:_CHOICES_TRIED] if _may_be_tiled(problem, gpu) else []
    if not tiled or (problem.rows <= _MAX_FEW_ROWS and not problem.routing):
        few_rows = few_rows_choice.ranked_choices(problem, gpu)[0]
        if not tiled or few_rows.nanoseconds < tiled[0].nanoseconds:
            return plan_few_rows(problem, gpu, few_rows)
    # A slightly slower plan whose workspace fits is better than reading the weights once more.
    for choice in tiled:
        if (plan := plan_tiles(problem, gpu, choice)).workspace_bytes <= SCRATCH_BYTES:
            return plan
    return plan_tiles(problem, gpu, tiled[0])


def _may_be_tiled(problem: Problem, gpu: Properties) -> bool:
    """Whether the tiled product is worth trying. Picks that seldom share an expert are not: the L2 serves repeats."""
    *experts, _, k = problem.layout.shape
    if k > _MAX_TILED_COLUMNS or (experts and experts[0] > route.MAX_EXPERTS):
        return False
    return problem.rows > (max(_MAX_UNGROUPED_PICKS, min(experts[0], gpu.multiprocessors)) if experts else 1)


def _plan_combine(problem: Problem, experts_per_token: int, dtype: str, gpu: Properties) -> ProductPlan:
    assert problem.routing
    assert problem.routing.expert_weights
    target, finish = target_for(gpu), Finish(problem.finish.out, add=problem.finish.add)
    kernel = combine.CombineKernel(target, problem.routing.expert_weights, finish, dtype)
    tiles = ceil_div(problem.layout.shape[-2], combine.THREADS * kernel.thread_columns)
    launch = launch_of(kernel, target, problem.rows // experts_per_token * tiles, combine.THREADS)
    return ProductPlan((launch,), numbers_of(problem, steps=experts_per_token, tiles=tiles))
