"""`linear` with `experts=`, beside ggml's `mul_mat_id` and the time to read the matrices that were picked."""

from collections.abc import Iterator

import cupy
import numpy as np
import numpy.typing as npt

from benchmarks import floor, targets
from benchmarks.cases import Case
from benchmarks.ggml import Ggml, open_ggml
from benchmarks.products import rotated_weights
from benchmarks.record import Row
from benchmarks.report import Options, Table
from benchmarks.timing import ROTATED_BYTES
from benchmarks.warming import compile_ahead
from benchmarks.weights import packed_bytes
from qdequant.formats import find_format

LAYERS = (("Q4_K", (128, 768, 2048), 8), ("MXFP4", (32, 2880, 2880), 4))  # the type, the shape and a token's picks
TOKENS = (1, 16, 512, 4096)

_Picks = npt.NDArray[np.int32]


def run(options: Options) -> Iterator[Table]:
    layers = [[Case(type, shape, tokens, picks) for tokens in TOKENS] for type, shape, picks in LAYERS]
    compile_ahead(case for cases in layers for case in cases)
    ggml = open_ggml(options.ggml)
    products = [row for cases in layers for row in _products(cases, ggml)]
    yield Table("products", "Each row is a token that picks distinct experts at random, in µs.", products)
    yield targets.of_experts(products)


def _products(cases: list[Case], ggml: Ggml | None) -> Iterator[Row]:
    calls = {case: _draw_picks(case) for case in cases}
    with rotated_weights(cases[0].type, cases[0].shape, ggml, copies=max(map(len, calls.values()))) as weights:
        for case, picks in calls.items():
            row = weights.compare(case, [cupy.asarray(ids) for ids in picks])
            yield {"picks": case.picks, **row, "read floor": floor.read_us(_bytes_read(case, picks) // len(picks))}


def _draw_picks(case: Case) -> list[_Picks]:
    """For each call, with as many calls as read enough to defeat the L2. Each has a layer of its own."""
    rng = np.random.default_rng(0)
    experts = np.tile(np.arange(case.shape[0], dtype=np.int32), (case.rows, 1))
    calls: list[_Picks] = []
    while _bytes_read(case, calls) < ROTATED_BYTES:
        calls.append(rng.permuted(experts, axis=1)[:, : case.picks].copy())
    return calls


def _bytes_read(case: Case, calls: list[_Picks]) -> int:
    return sum(len(np.unique(picks)) for picks in calls) * packed_bytes(find_format(case.type), case.shape[1:])
