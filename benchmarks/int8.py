"""Prompts in 8 bits: `linear` beside float16, cuBLAS and ggml, and whole prefills at each precision."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import qdequant
from benchmarks import shaped_models, targets
from benchmarks.cases import SHAPES, TYPES, Case, shape_text
from benchmarks.geforce import as_geforce
from benchmarks.generate import prompt_speed
from benchmarks.ggml import Ggml, open_ggml
from benchmarks.llama_cpp import Case as Prompt
from benchmarks.products import cublas_us, rotated_weights
from benchmarks.record import Row
from benchmarks.report import Options, Table, ratio
from benchmarks.warming import compile_ahead
from qdequant.models.layers.precision import PROMPT_PRECISIONS
from qdequant.ops.linear.call import PRECISIONS

ROWS, MMA_ROWS = (1024, 4096), (512, 1024, 4096)
PROMPT_LENGTHS = {"llama-8b": (1024, 4096, 32768), "qwen3-30b-a3b": (4096,)}
_USUAL_LENGTH, _RUNS = 4096, 5


def run(options: Options) -> Iterator[Table]:
    ggml = open_ggml(options.ggml)
    compile_ahead(_cases(ROWS))
    products = [row | _beside_cublas(case, row) for case, row in _products(ROWS, ggml=None)]
    yield Table("products", "`linear` at each precision with all its passes, and float16 cuBLAS, in µs.", products)
    compile_ahead(_cases(MMA_ROWS), geforce=True)
    with as_geforce():
        mma = [row for _, row in _products(MMA_ROWS, ggml)]
    yield Table("mma", "The same, planned as for sm_89 with 99 KB of shared memory a block, and ggml.", mma)
    prompts = [row for name in options.shapes or PROMPT_LENGTHS for row in _prompts(name, options)]
    yield Table("prompts", "Tokens a second for one prompt, by `prompt_precision`.", prompts)
    yield targets.of_int8(products, mma, prompts)


def _cases(counts: tuple[int, ...]) -> list[Case]:
    products = [(type, shape, rows) for type in TYPES for shape in SHAPES for rows in counts]
    return [Case(*product, precision=precision) for product in products for precision in PRECISIONS]


def _products(counts: tuple[int, ...], ggml: Ggml | None) -> Iterator[tuple[Case, Row]]:
    for shape in SHAPES:
        for type in TYPES:
            with rotated_weights(type, shape, ggml) as weights:
                for case in (Case(type, shape, rows) for rows in counts):
                    int8, float16 = (weights.linear_us(case._replace(precision=own)) for own in ("int8", "float16"))
                    row: Row = {"weight": shape_text(shape), "type": type, "rows": case.rows}
                    row |= {"int8": int8, "float16": float16, "x float16": float16 / int8}
                    theirs = weights.ggml_us(case)
                    yield case, row | ({"ggml": theirs, "x ggml": ratio(theirs, int8)} if ggml else {})


def _beside_cublas(case: Case, row: Row) -> Row:
    theirs = cublas_us(case)  # again for each type, since the GPU's clock follows its recent load
    return {"cuBLAS": theirs, "x cuBLAS": theirs / row["int8"]}


def _prompts(name: str, options: Options) -> list[Row]:
    lengths = PROMPT_LENGTHS.get(name, (_USUAL_LENGTH,))
    rows: list[Row] = [{"model": name, "tokens": length} for length in lengths]
    with tempfile.TemporaryDirectory() as folder:
        path = shaped_models.write(name, Path(folder, "model.gguf"), options.vectors)
        sizes = {"capacity": max(lengths) + 1, "max_sequences": 1}
        for precision in PROMPT_PRECISIONS:
            with qdequant.Model(path, speculate=None, prompt_precision=precision, **sizes) as model:
                for row in rows:
                    _, *speeds = (prompt_speed(model, Prompt(row["tokens"], 1, 1)) for _ in range(1 + _RUNS))
                    row[precision] = statistics.median(speeds)
    return [row | {"auto over float16": row["auto"] / row["float16"]} for row in rows]
