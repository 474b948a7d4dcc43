"""What the tests of `linear` share: data, the promised accuracy, and the GPUs that it plans for."""

import contextlib
import math
from unittest import mock

import numpy as np
import pytest

import qdequant
from qdequant.device import HOPPER, get_backend
from qdequant.dtypes import float_type
from qdequant.formats import find_format
from qdequant.ops.linear import plan
from qdequant.ops.linear.few_rows import choice as few_rows_choice
from qdequant.ops.linear.few_rows.plan import plan_few_rows
from qdequant.ops.linear.int8 import plan as int8_plan
from qdequant.ops.linear.tiles import choice as tile_choice
from qdequant.ops.linear.tiles.plan import plan_tiles
from tests.oracle import at_offset, tame_weights
from tests.support import ON_GPU, planning_anew, pretending

GPUS = {  # which loop they run, and how `x` reaches it
    "wgmma": {"compute_capability": 90, "shared_bytes_per_block": 232448, "shared_bytes_per_multiprocessor": 233472},
    "mma": {"compute_capability": 89, "shared_bytes_per_block": 101376, "shared_bytes_per_multiprocessor": 102400},
    "bulk mma": {
        "compute_capability": 120,
        "shared_bytes_per_block": 101376,
        "shared_bytes_per_multiprocessor": 102400,
    },
}
PATHS = ("few rows, whole", "few rows, shared", "tiles, whole", "tiles, shared")
each_gpu = pytest.mark.parametrize("gpu", GPUS)


def runs_here(gpu):
    found = get_backend().driver.properties().compute_capability
    return not ON_GPU or gpu == "mma" or found == HOPPER or (gpu == "bulk mma" and found > HOPPER)


@contextlib.contextmanager
def planned_for(gpu, multiprocessors=None):
    """Few multiprocessors make each block take several items."""
    if not runs_here(gpu):
        pytest.skip(f"this GPU cannot run the {gpu} loop")
    with pretending(**GPUS[gpu], **({"multiprocessors": multiprocessors} if multiprocessors else {})):
        yield


@contextlib.contextmanager
def forced(path, pick=0, wanted=lambda choice: True):
    """Takes plan number `pick` of that path, counting round from the quickest, if the product can go that way."""
    usual = plan._plan_product

    def plan_product(problem, gpu):
        kernel, runs = path.split(", ")
        chooser, planner = (tile_choice, plan_tiles) if kernel == "tiles" else (few_rows_choice, plan_few_rows)
        choices = [
            choice
            for choice in filter(wanted, chooser.ranked_choices(problem, gpu))
            if (choice.run_steps % choice.tiling.strip.steps_in(problem.layout.shape[-1]) != 0) == (runs == "shared")
        ]
        taken.append(choices[pick % len(choices)] if choices else None)
        return planner(problem, gpu, taken[-1]) if choices else usual(problem, gpu)

    taken = []
    with planning_anew(), mock.patch.object(plan, "_plan_product", plan_product):
        yield taken


@contextlib.contextmanager
def in_int8(pick=0):
    """Where 8 bits are allowed, takes their tiling number `pick` for any number of rows, and checks that it did."""
    usual, taken = int8_plan.ranked_tilings, []

    def ranked_tilings(problem, gpu):
        tilings = usual(problem, gpu)
        taken.append(tilings[pick % len(tilings)])
        return taken[-1:]

    with planning_anew(), mock.patch.multiple(int8_plan, fewest_rows=lambda gpu: 0, ranked_tilings=ranked_tilings):
        yield taken
    assert taken


def tolerance(dtype):
    return 2e-3 + (2**-9 if np.dtype(dtype).name == "bfloat16" else 0)


def activations(shape, dtype="float16", seed=1, scale=2**-6):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(float_type(dtype))


def weight_of(name, shape, offset=0, **options):
    data, values = tame_weights(find_format(name), shape, **options)
    return qdequant.Tensor(at_offset(data, offset), name, shape), values


ACTIVATIONS = {
    "silu": lambda g: g * (1 + np.tanh(g / 2)) / 2,
    "gelu": lambda g: g * (1 + np.vectorize(math.erf)(g / math.sqrt(2))) / 2,
    "gelu_tanh": lambda g: g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2,
}


def in_float64(x, weight, experts=None, bias=None, gate=None, activation="silu", expert_weights=None, add=None):
    """`linear` on host arrays, with the weights as values. The ids are in range."""
    x = x.astype(np.float64)

    def product(values):
        if experts is None:
            return x @ values.T
        ids = np.broadcast_to(experts, np.broadcast_shapes(x.shape[:-1], experts.shape))
        rows, result = np.broadcast_to(x, (*ids.shape, x.shape[-1])), np.empty((*ids.shape, values.shape[1]))
        for expert in np.unique(ids):
            result[ids == expert] = rows[ids == expert] @ values[expert].T
        return result

    result = product(weight)
    if bias is not None:
        result += (bias if experts is None else bias[experts]).astype(np.float64)
    if gate is not None:
        result *= ACTIVATIONS[activation](product(gate))
    if expert_weights is not None:
        result = (result * expert_weights.astype(np.float64)[..., None]).sum(-2)
    return result if add is None else result + add.astype(np.float64)
