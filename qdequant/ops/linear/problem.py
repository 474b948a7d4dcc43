"""What a product is asked to do, as far as plans and kernels depend on it."""

import math
from typing import NamedTuple

from qdequant.ops.linear.call import Arrays, Options, Routing, Stored
from qdequant.ops.linear.strip import Strip, step_values_of
from qdequant.ptx import VECTOR_BYTES, wide_parameters
from qdequant.structs import Struct
from qdequant.tensor.layout import Layout

# `experts` is 1 without them. `prefetched` counts stages for few rows, and for tiles the bytes of each weight row.
_SIZES = ("n", "k", "row_bytes", "rows", "first_row", "experts", "steps", "run_steps", "prefetched")
_WEIGHTS = ("matrix_bytes", "array_bytes")  # from one expert or slot to the next, and up to the end of the last
_PICKS = ("id_bytes", "id_repeat", "id_count", "x_repeat", "x_count", "x_stride")
_FEW_ROWS = ("fewest_strips", "longer_blocks")  # the first so many blocks have one strip more
_TILES = ("height", "groups", "tiles", "tile_pairs")
_WORKSPACE_OFFSETS = ("chunks_at", "scales_at", "partials_at", "groups_at", "rows_at", "slots_at", "factors_at")
_INT8 = ("sampled_span", "block_rows", "first_output", "slab_outputs", "slab_slots", "slab_scales_at")
NUMBERS = _SIZES + _WEIGHTS + _PICKS + _FEW_ROWS + _TILES + _WORKSPACE_OFFSETS + _INT8

_POINTERS = (*Arrays._fields[:-1], "workspace", "slab")
PARAMETERS = wide_parameters(_POINTERS, NUMBERS)
"""All kernels of a product take the same parameters, so that they are packed once. Only a LoRA adds to them."""
_LOW_RANK_PARAMETERS = wide_parameters((*_POINTERS, "shrunk", "lora_b"), NUMBERS)


class Finish(NamedTuple):
    """What becomes of the sums. The strings name dtypes, and None stands for an option that was not given."""

    out: str
    bias: str | None = None
    activation: str | None = None
    has_gate_weights: bool = False
    """With an activation, whether the kernel multiplies the gate too, or reads its sums."""
    add: str | None = None
    has_scales: bool = False
    rank: int = 0
    """The padded rank of a LoRA, whose terms join the scaled sums. A gate's has the same."""


def parameters_for(finish: Finish | None) -> Struct:
    return _LOW_RANK_PARAMETERS if finish and finish.rank else PARAMETERS


class Problem(NamedTuple):
    layout: Layout
    """The weight's layout, which has three axes with experts."""
    skew: int
    """The weight's address and the gate's, or'ed, modulo `VECTOR_BYTES`."""
    dtype: str
    """The dtype of `x`."""
    rows: int
    """The rows of the result."""
    finish: Finish
    is_out_aligned: bool = True
    """Whether the result and `add` are aligned to two values, or to a vector if the call allows 8 bits."""
    routing: Routing | None = None
    first_row: int = 0
    """Where these rows begin, if they are part of a larger result. `out`, `add` and a gate's sums begin with them."""
    allows_int8: bool = False
    has_padding: bool = False
    """Whether up to half of the rows, at the end, may hold arbitrary bytes. They must change no other row's result."""

    @property
    def is_pooled(self) -> bool:
        return bool(self.routing and self.routing.pool)

    @property
    def stores_pairs(self) -> bool:
        return self.is_out_aligned and self.layout.shape[-2] % 2 == 0

    @property
    def strip(self) -> Strip:
        return self._strip(is_folded=False)

    @property
    def folded_strip(self) -> Strip | None:
        """None unless the weight has no gate, and each half of a row is whole steps."""
        has_halves = self.layout.row_bytes % (2 * self.strip.step_bytes) == 0
        return self._strip(is_folded=True) if has_halves and not self.finish.has_gate_weights else None

    def _strip(self, is_folded: bool) -> Strip:
        format, row_bytes, has_gate = self.layout.format, self.layout.row_bytes, self.finish.has_gate_weights
        return Strip(
            format,
            row_alignment=math.gcd(self.skew, row_bytes // 2 if is_folded else row_bytes, VECTOR_BYTES),
            has_gate=has_gate,
            has_whole_steps=row_bytes % format.bytes_of(step_values_of(format)) == 0,
            has_one_skew=row_bytes * (1 if has_gate or is_folded else 2) % VECTOR_BYTES == 0,
            is_folded=is_folded,
        )


class LinearCall(NamedTuple):
    """A whole call, which may take more than one product."""

    problem: Problem
    other_gate: Stored | None = None
    """A gate that is stored otherwise than the weight, and so needs a product of its own."""
    experts_per_token: int = 0
    """With `expert_weights`, how many rows make one of the final result."""
    exact_rows: int = 0
    """So many of the first rows are multiplied in float16, whatever the problem allows."""
    allows_bfloat16_picks: bool = False
    """Whether the other rows' results may be bfloat16 until they are summed."""


def describe_call(
    weight: Stored, dtype: str, rows: tuple[int, ...], is_out_aligned: bool, options: Options
) -> LinearCall:
    (layout, skew), (routing, bias, gate, activation, add, out, allows_int8, has_scales, rank) = weight, options
    finish = Finish(out or dtype, bias, activation, add=add, has_scales=has_scales, rank=rank)
    if gate and (gate.layout.format, gate.layout.nbytes) == (layout.format, layout.nbytes):
        finish, skew, gate = finish._replace(has_gate_weights=True), skew | gate.skew, None
    problem = Problem(layout, skew, dtype, math.prod(rows), finish, is_out_aligned, routing, allows_int8=allows_int8)
    return LinearCall(
        problem, gate, rows[-1] if routing and routing.expert_weights else 0, allows_bfloat16_picks=allows_int8
    )
