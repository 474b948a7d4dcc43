"""`linear` beside ggml, cuBLAS on float16 and the time to read the weights."""

import functools
import statistics
from collections.abc import Iterator

import cupy

import qdequant
from benchmarks import floor
from benchmarks.ggml import Ggml, open_ggml
from benchmarks.report import Cell, Options, Table, ratio
from benchmarks.timing import copies_past_l2, graph_us, host_us, random_bytes, random_floats, stream_us
from benchmarks.weights import as_tensors, packed_bytes, rotated_bytes
from qdequant.formats import Format, find_format

TYPES = tuple(
    map(find_format, "Q8_0 Q4_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ2_XXS IQ2_S IQ3_XXS IQ3_S IQ4_XS MXFP4".split())  # noqa: SIM905
)
SHAPES = ((14336, 4096), (4096, 14336), (4096, 4096))
FEW_ROWS, MANY_ROWS = (1, 8), 512
EXPERTS, PICKED_EXPERTS, EXPERT_SHAPE = 128, 8, (768, 2048)


def run(options: Options) -> Iterator[Table]:
    ggml = open_ggml(options.ggml)
    products = [_products(shape, ggml) for shape in SHAPES]
    yield _summary(products)
    yield from products
    yield _cublas()
    yield _row_counts(ggml)
    yield _all_experts()
    yield _host_time()


def linear_us(weights: list[qdequant.Tensor], rows: int, in_graph: bool) -> float:
    n, k = weights[0].shape
    x, out = random_floats(rows, k), cupy.empty((rows, n), cupy.float16)

    def call(i: int) -> None:
        qdequant.linear(x, weights[i % len(weights)], out=out)

    return graph_us(call, len(weights)) if in_graph else stream_us(call)


@functools.cache
def _cublas_us(shape: tuple[int, int], rows: int) -> float:
    weights = [random_floats(*shape) for _ in range(copies_past_l2(2 * shape[0] * shape[1]))]
    x, out = random_floats(rows, shape[1]), cupy.empty((rows, shape[0]), cupy.float16)
    return stream_us(lambda i: cupy.matmul(x, weights[i % len(weights)].T, out=out))


def _products(shape: tuple[int, int], ggml: Ggml | None) -> Table:
    table = Table(f"{shape[0]}x{shape[1]}", f"A {shape[0]} x {shape[1]} weight, in µs by number of rows.")
    row_counts = (*FEW_ROWS, MANY_ROWS)
    for format in TYPES:
        weights = as_tensors(rotated_bytes(format, shape), format, shape)
        row: dict[str, Cell] = {"type": format.name, "read floor": floor.read_us(packed_bytes(format, shape))}
        for rows in row_counts:
            row[f"qdequant {rows}"] = linear_us(weights, rows, in_graph=rows in FEW_ROWS)
            row[f"ggml {rows}"] = ggml.linear_us(format.id, *shape, rows) if ggml else None
        table.rows.append(row)
    return table


def _cublas() -> Table:
    rows: list[dict[str, Cell]] = [
        {"weight": f"{n}x{k}", **{f"cuBLAS {rows}": _cublas_us((n, k), rows) for rows in (*FEW_ROWS, MANY_ROWS)}}
        for n, k in SHAPES
    ]
    return Table("cublas", "The same products on float16 weights, through `cupy.matmul`.", rows)


def _summary(products: list[Table]) -> Table:
    table = Table("summary", f"Geometric means over the {len(TYPES)} types, by number of rows.")
    for name, tables in [*((table.name, [table]) for table in products), ("all", products)]:
        rows: list[dict[str, float]] = [row for table in tables for row in table.rows]  # type: ignore[misc]

        def speedups(theirs: str, ours: str, rows: list[dict[str, float]] = rows) -> list[float]:
            return [speedup for row in rows if (speedup := ratio(row[theirs], row[ours]))]

        row: dict[str, Cell] = {"weight": name}
        for count in (*FEW_ROWS, MANY_ROWS):
            if found := speedups(f"ggml {count}", f"qdequant {count}"):
                row[f"times ggml, {count}"] = statistics.geometric_mean(found)
        row["least times ggml, 1"] = min(speedups("ggml 1", "qdequant 1"), default=None)
        row["% of read floor, 1"] = 100 * statistics.geometric_mean(speedups("read floor", "qdequant 1"))
        row["time of 8 over 1"] = statistics.geometric_mean(speedups("qdequant 8", "qdequant 1"))
        table.rows.append(row)
    return table


def _row_counts(ggml: Ggml | None) -> Table:
    """Under capture every row count takes the fused kernel, which shows where cuBLAS should take over."""
    format, shape = find_format("Q4_K"), SHAPES[0]
    weights = as_tensors(rotated_bytes(format, shape), format, shape)
    table = Table("rows", f"A {shape[0]} x {shape[1]} Q4_K weight, in µs.")
    for rows in (1, 8, 16, 32, 48, 64, 96, 128, 512, 4096):
        graphed = linear_us(weights, rows, in_graph=True) if rows <= MANY_ROWS else None
        direct = linear_us(weights, rows, in_graph=False)
        table.rows.append(
            {
                "rows": rows,
                "in a graph": graphed,
                "called directly": direct,
                "ggml": ggml.linear_us(format.id, *shape, rows) if ggml else None,
                "cuBLAS on float16": _cublas_us(shape, rows),
            }
        )
    return table


def _all_experts() -> Table:
    caption = f"One token through {PICKED_EXPERTS} of {EXPERTS} experts of {EXPERT_SHAPE[0]} x {EXPERT_SHAPE[1]}"
    return Table("experts", f"{caption}, in µs.", [_experts(format) for format in TYPES])


def _experts(format: Format) -> dict[str, Cell]:
    n, k = EXPERT_SHAPE
    layers = as_tensors(rotated_bytes(format, (EXPERTS, n, k)), format, (EXPERTS, n, k))
    choices = cupy.random.permutation(EXPERTS).reshape(-1, PICKED_EXPERTS)
    x, out = random_floats(k), cupy.empty((PICKED_EXPERTS, n), cupy.float16)
    calls = [(layer, ids) for layer in layers for ids in choices]
    sparse = graph_us(lambda i: qdequant.linear(x, calls[i][0], experts=calls[i][1], out=out), len(calls))
    dense_shape = (PICKED_EXPERTS * n, k)
    dense = linear_us(as_tensors(rotated_bytes(format, dense_shape), format, dense_shape), 1, in_graph=True)
    return {"type": format.name, "experts": sparse, "dense, same bytes": dense, "ratio": sparse / dense}


def _host_time() -> Table:
    format, shape = find_format("Q4_K"), (256, 256)
    weight = qdequant.Tensor(random_bytes(packed_bytes(format, shape)), format.qtype, shape)

    def row(rows: int) -> dict[str, Cell]:
        x, out = random_floats(rows, shape[1]), cupy.empty((rows, shape[0]), cupy.float16)
        return {"rows": rows, "host time": host_us(lambda: qdequant.linear(x, weight, out=out))}

    return Table("host", "Host time of a call, in µs.", [row(1), row(MANY_ROWS)])
