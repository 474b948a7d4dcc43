"""Prompts in 8 bits: `linear` beside float16, cuBLAS and ggml, and whole prefills at each precision."""

import itertools
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import qdequant
from benchmarks import attend, shaped_models, targets
from benchmarks.cases import SHAPES, TYPES, Case, shape_text
from benchmarks.geforce import as_geforce, prefilling_as_geforce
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
_USUAL_LENGTH, _RUNS = 4096, 3


def run(options: Options) -> Iterator[Table]:
    assert options.vectors
    compile_ahead(_cases(ROWS))
    products = [row | beside_cublas(case, row) for case, row in time_products(TYPES, SHAPES, ROWS, ggml=None)]
    yield Table("products", "`linear` at each precision with all its passes, and float16 cuBLAS, in µs.", products)
    compile_ahead(_cases(MMA_ROWS), geforce=True)
    with as_geforce():
        mma = [row for _, row in time_products(TYPES, SHAPES, MMA_ROWS, open_ggml(options.ggml))]
    yield Table("mma", "The same, planned as for sm_89 with 99 KB of shared memory a block, and ggml.", mma)
    caption = "`attend` at 8 bits, planned in that way, and PyTorch's flash attention on float16, in µs."
    yield Table("mma_attention", caption, list(map(_attention_by_mma, attend.PREFILLS)))
    prompts: list[Row] = []
    for name in options.shapes or PROMPT_LENGTHS:
        with tempfile.TemporaryDirectory() as folder:
            path = shaped_models.write(name, Path(folder, "model.gguf"), options.vectors)
            prompts += [{"model": name} | row for row in time_prompts(path, PROMPT_LENGTHS.get(name, [_USUAL_LENGTH]))]
    yield Table("prompts", "Tokens a second for one prompt, by `prompt_precision`.", prompts)
    yield targets.of_int8(products, mma, prompts)


def time_products(
    types: Sequence[str], shapes: Sequence[tuple[int, int]], counts: Sequence[int], ggml: Ggml | None
) -> Iterator[tuple[Case, Row]]:
    for shape, type in itertools.product(shapes, types):
        with rotated_weights(type, shape, ggml) as weights:
            for case in (Case(type, shape, rows) for rows in counts):
                int8, float16 = (weights.linear_us(case._replace(precision=own)) for own in ("int8", "float16"))
                row: Row = {"weight": shape_text(shape), "type": type, "rows": case.rows}
                row |= {"int8": int8, "float16": float16, "x float16": float16 / int8}
                theirs = weights.ggml_us(case)
                yield case, row | ({"ggml": theirs, "x ggml": ratio(theirs, int8)} if ggml else {})


def beside_cublas(case: Case, row: Row) -> Row:
    theirs = cublas_us(case)  # again for each type, since the GPU's clock follows its recent load
    return {"cuBLAS": theirs, "x cuBLAS": theirs / row["int8"]}


def time_prompts(path: Path, lengths: Sequence[int]) -> list[Row]:
    rows: list[Row] = [{"tokens": length} for length in lengths]
    capacity = max(lengths) + 1
    for precision in PROMPT_PRECISIONS:
        with qdequant.Model(
            path, capacity=capacity, max_sequences=1, speculate=None, prompt_precision=precision
        ) as model:
            for row in rows:
                _, *speeds = (prompt_speed(model, Prompt(row["tokens"], 1, 1)) for _ in range(1 + _RUNS))
                row[precision] = statistics.median(speeds)
    return [row | {"auto over float16": row["auto"] / row["float16"]} for row in rows]


def _cases(counts: tuple[int, ...]) -> list[Case]:
    products = itertools.product(TYPES, SHAPES, counts)
    return [Case(*product, precision=precision) for product in products for precision in PRECISIONS]


def _attention_by_mma(case: attend.Case) -> Row:
    with prefilling_as_geforce():
        ours = attend.attend_us(case, bits=8)
    theirs = attend.torch_us(case, "FLASH_ATTENTION")
    return {**case.cells(), "rows": case.rows, "qdequant": ours, "flash": theirs, "x flash": ratio(theirs, ours)}
