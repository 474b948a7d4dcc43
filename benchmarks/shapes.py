"""`linear` beside ggml on the shapes of well-known models, and on a weight with few outputs."""

from collections.abc import Iterator

from benchmarks import targets
from benchmarks.cases import ROWS, TYPES, Case
from benchmarks.ggml import open_ggml
from benchmarks.known_models import MODELS, swept_weights
from benchmarks.products import compare_rows
from benchmarks.report import Options, Table
from benchmarks.warming import compile_ahead

MODEL_ROWS = (1, 32)
NARROW = (1024, 4096)


def run(options: Options) -> Iterator[Table]:
    weights = swept_weights()
    cases = [Case(weight.type, weight.shape, rows) for weight in weights for rows in MODEL_ROWS]
    compile_ahead(cases + [Case(type, NARROW, rows) for type in TYPES for rows in ROWS])
    ggml = open_ggml(options.ggml)
    models = [
        {"model": weight.name, **row}
        for weight in weights
        for row in compare_rows(weight.type, weight.shape, MODEL_ROWS, ggml)
    ]
    caption = f"The projections and output heads of {len(MODELS)} models, in µs. A shape stands under its first model."
    yield Table("models", caption, models)
    narrow = [row for type in TYPES for row in compare_rows(type, NARROW, ROWS, ggml)]
    yield Table("narrow", f"A narrow weight, {NARROW[0]} x {NARROW[1]}, in µs.", narrow)
    yield targets.of_shapes(models, narrow)
