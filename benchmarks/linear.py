"""`linear` by type and number of rows, beside ggml, cuBLAS on float16 and the time to read the weights."""

from collections.abc import Iterator

import cupy

import qdequant
from benchmarks import floor, targets
from benchmarks.cases import ROWS, SHAPES, TYPES, Case, shape_text
from benchmarks.ggml import Ggml, open_ggml
from benchmarks.products import cublas_us, rotated_weights
from benchmarks.record import Row
from benchmarks.report import Options, Table
from benchmarks.timing import host_us, random_floats, stream_us
from benchmarks.warming import compile_ahead

IN_BFLOAT16 = tuple(
    Case(type, SHAPES[0], rows, bfloat16=True) for type in ("Q8_0", "Q4_K", "Q6_K", "IQ3_S", "MXFP4") for rows in ROWS
)
DIRECT = tuple(Case("Q4_K", SHAPES[0], rows) for rows in (1, 64, 512))


def run(options: Options) -> Iterator[Table]:
    compile_ahead([*(Case(type, shape, rows) for type in TYPES for shape in SHAPES for rows in ROWS), *IN_BFLOAT16])
    ggml = open_ggml(options.ggml)
    products = []
    for shape in SHAPES:
        rows = [row for type in TYPES for row in _products(type, shape, ggml)]
        products += rows
        yield Table(shape_text(shape), f"A {shape[0]} x {shape[1]} weight, in µs.", rows)
    calls = [_direct_call(case) for case in DIRECT]
    caption = "Direct calls on {} x {} in Q4_K, in µs: the host's time with and without `out=`, and the device's."
    yield Table("direct", caption.format(*SHAPES[0]), calls)
    yield targets.of_linear(products, calls)


def _products(type: str, shape: tuple[int, int], ggml: Ggml | None) -> Iterator[Row]:
    with rotated_weights(type, shape, ggml) as weights:
        for rows in ROWS:
            case = Case(type, shape, rows)
            row = weights.compare(case)
            row["cuBLAS"] = cublas_us(case)  # again for each type, since the GPU's clock follows its recent load
            row["x cuBLAS"] = row["cuBLAS"] / row["qdequant"]
            if rows == 1:
                row["read floor"] = floor.read_us(weights.ours[0].nbytes)
            if (other := case._replace(bfloat16=True)) in IN_BFLOAT16:
                row["with bfloat16"] = weights.linear_us(other)
            yield row


def _direct_call(case: Case) -> Row:
    x, out = random_floats(*case.x_shape), cupy.empty(case.out_shape, cupy.float16)
    with rotated_weights(case.type, case.shape, None) as weights:
        copies = weights.ours
        return {
            "rows": case.rows,
            "host": host_us(lambda: qdequant.linear(x, copies[0], out=out)),
            "host, allocating": host_us(lambda: qdequant.linear(x, copies[0])),
            "device": stream_us(lambda i: qdequant.linear(x, copies[i % len(copies)], out=out)),
        }
