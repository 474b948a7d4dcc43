"""The `mma` loop of `linear`, which GPUs other than Hopper run, forced on this one and set beside ggml."""

from collections.abc import Iterator

from benchmarks import targets
from benchmarks.cases import SHAPES, TYPES, Case
from benchmarks.geforce import as_geforce
from benchmarks.ggml import open_ggml
from benchmarks.products import compare_rows
from benchmarks.report import Options, Table
from benchmarks.warming import compile_ahead

ROWS = (16, 32, 64, 128)


def run(options: Options) -> Iterator[Table]:
    compile_ahead((Case(type, shape, rows) for type in TYPES for shape in SHAPES for rows in ROWS), geforce=True)
    ggml = open_ggml(options.ggml)
    with as_geforce():
        products = [row for shape in SHAPES for type in TYPES for row in compare_rows(type, shape, ROWS, ggml)]
    yield Table("products", "`linear`, planned as for sm_89 with 99 KB of shared memory a block, in µs.", products)
    yield targets.of_mma(products)
