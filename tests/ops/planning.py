"""Plans of `linear` for GPUs that are not here."""

import math

from qdequant.device import Properties
from qdequant.formats import find_format
from qdequant.ops.linear.call import Options, Routing, Stored, Walk
from qdequant.ops.linear.plan import plan_linear
from qdequant.ops.linear.problem import describe_call
from qdequant.tensor.layout import layout_of

MACHINES = {
    "sm_80": Properties("A100", 80, 108, 163 * 1024, 164 * 1024),
    "sm_86": Properties("RTX 3090", 86, 82, 99 * 1024, 100 * 1024),
    "sm_89": Properties("RTX 4090", 89, 128, 99 * 1024, 100 * 1024),
    "sm_90": Properties("H100", 90, 132, 227 * 1024, 228 * 1024),
    "sm_100": Properties("B200", 100, 148, 227 * 1024, 228 * 1024),
    "sm_120": Properties("RTX 5090", 120, 170, 99 * 1024, 100 * 1024),
    "sm_121": Properties("GB10", 121, 48, 99 * 1024, 100 * 1024),
}


def layout(name, *shape):
    format = find_format(name)
    return layout_of(format, shape, format.bytes_of(math.prod(shape)))


def parts_of(gpu, layout, tokens, dtype="float16", picks=0, skew=0, **options):
    """With `picks`, they are weighted and summed."""
    routing = Routing(4, Walk(1, tokens * picks), Walk(picks, tokens), "float32") if picks else None
    rows = (tokens, picks) if picks else (tokens,)
    return plan_linear(describe_call(Stored(layout, skew), dtype, rows, True, Options(routing, **options)), gpu)


def main_launch(plan):
    return next(launch for launch in plan.launches if hasattr(launch.kernel, "tiling"))
