"""A short run that needs no files and fits a card of 8 GB, for the figures of GPUs that we have not timed."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import qdequant
from benchmarks import attend, generate, int8, shaped_models
from benchmarks.cases import SHAPES
from benchmarks.ggml import open_ggml
from benchmarks.llama_cpp import Case as Work
from benchmarks.report import Options, Table
from benchmarks.timing import random_floats

_TYPES, _ROWS = ("Q4_K", "Q6_K", "IQ3_S"), (1, 8, 64, 256, 512, 1024, 4096)
_MODEL, _MODEL_TYPES, _PROMPT_LENGTHS = "llama-8b", ("Q4_K", "Q6_K"), (512, 4096)
_DECODING = tuple(Work(512, generate.DECODED_STEPS, sequences) for sequences in (1, 8))


def run(options: Options) -> Iterator[Table]:
    cases = int8.time_products(_TYPES, SHAPES, _ROWS, open_ggml(options.ggml))
    products = [row | int8.beside_cublas(case, row) for case, row in cases]
    yield Table("products", "`linear` at each precision, and its peers, in µs.", products)
    attention = [
        {**case.cells(), "rows": case.rows, "qdequant": attend.attend_us(case, bits=8)}
        for case in (attend.Case(1, 32768), *attend.PREFILLS)
    ]
    yield Table("attention", "`attend` at 8 bits, in µs.", attention)
    with tempfile.TemporaryDirectory() as folder:
        path = shaped_models.write(_MODEL, Path(folder, "model.gguf"), options.vectors or _random_blocks(Path(folder)))
        prompts = int8.time_prompts(path, _PROMPT_LENGTHS)
        yield Table("prompts", f"Tokens a second for one prompt of {_MODEL}, by `prompt_precision`.", prompts)
        decoding = list(generate.compare(path, _DECODING, options.ggml))
        yield Table("decoding", "Its tokens a second over all sequences.", decoding)


def _random_blocks(folder: Path) -> Path:
    values, path = random_floats(256, 1024, dtype="float32") * 0.05, folder / "blocks.gguf"
    qdequant.save(path, {type: qdequant.quantize(values, type) for type in _MODEL_TYPES}, {})
    return path
