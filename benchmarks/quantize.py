"""`quantize`: the time of its kernels, and its error beside ggml's."""

from collections.abc import Iterator

import cupy

from benchmarks import quantize_errors, targets
from benchmarks.cases import shape_text
from benchmarks.record import Row
from benchmarks.report import Options, Table
from benchmarks.timing import copies_past_l2, random_floats, stream_us
from qdequant.ops.quantize import WRITABLE_TYPES, start_quantize

SHAPE = (14336, 4096)
_DEVIATION = 0.02  # of trained weights


def run(options: Options) -> Iterator[Table]:
    sources = [random_floats(*SHAPE) * _DEVIATION for _ in range(copies_past_l2(2 * SHAPE[0] * SHAPE[1]))]
    importance = cupy.exp(random_floats(SHAPE[1], dtype="float32"))

    def milliseconds(type: str, weights: cupy.ndarray | None) -> float:
        return stream_us(lambda i: start_quantize(sources[i % len(sources)], type, importance=weights), calls=4) / 1000

    times: list[Row] = [
        {"type": type, "rows": SHAPE[0], "plain": milliseconds(type, None), "weighted": milliseconds(type, importance)}
        for type in WRITABLE_TYPES
    ]
    yield Table("times", f"{shape_text(SHAPE)} float16 on the GPU, without and with importance, in ms.", times)
    errors: list[Row] = []
    if options.source:
        yield (table := quantize_errors.compare(options.source, options.imatrix, options.ggml))
        errors = table.rows
    yield targets.of_quantize(times, errors)
