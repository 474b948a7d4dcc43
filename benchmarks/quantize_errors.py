"""The error of each searched type on a model's weights, beside that of `ggml_quantize_chunk`.

The emulator gives the bytes of a GPU, so this part of the quantize suite also runs by itself, on either.
"""

import argparse
import ctypes
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

import qdequant
from benchmarks.libraries import load_library
from benchmarks.report import Cell, Table
from qdequant.device import get_backend
from qdequant.device.host_bytes import Bytes
from qdequant.files.imatrix import Floats, read_imatrix
from qdequant.formats import Format, find_format, reference
from qdequant.ops.quantize import SEARCHED_TYPES
from qdequant.ops.quantize.recipes import is_searched

ROWS, COLUMNS = 16, 512
"""Of each matrix: rows from all over it, and the first columns."""


class Sample(NamedTuple):
    weights: Floats
    """(matrices, rows, columns)"""
    importance: Floats | None
    """(matrices, columns)"""


Quantizer = Callable[[Sample, Format], Bytes]


def take_sample(source: Path, imatrix: Path | None, rows: int = ROWS) -> Sample:
    """From every matrix of the layers that is large enough, and that the importance matrix knows."""
    tensors, known = qdequant.open(source), imatrix and read_imatrix(str(imatrix))
    weights, importance = [], []
    for name, tensor in tensors.items():
        is_matrix = name.startswith("blk.") and len(tensor.shape) == 2
        is_known = not known or name in known.entries
        if not (is_matrix and is_known) or tensor.shape[0] < rows or tensor.shape[1] < COLUMNS:
            continue
        picked = [tensor[int(row)].data for row in np.linspace(0, tensor.shape[0] - 1, rows)]
        weights.append([reference.dequantize(data, find_format(tensor.qtype))[:COLUMNS] for data in picked])
        if known:
            importance.append(known.importance(name)[:COLUMNS])
    if not weights:
        raise ValueError(f"expected a layer's matrix of at least {rows} x {COLUMNS} in {source}, found none to take")
    return Sample(np.array(weights), np.array(importance) if known else None)


def ours(sample: Sample, format: Format) -> Bytes:
    tensor = qdequant.quantize(sample.weights, format.qtype, importance=sample.importance)
    return get_backend().memory.download(tensor.data)


def ggml_in(folder: Path) -> Quantizer:
    library = load_library(folder, "libggml-base")
    library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    chunk = library.ggml_quantize_chunk
    chunk.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]

    def quantize(sample: Sample, format: Format) -> Bytes:
        (count, rows, columns), importance = sample.weights.shape, sample.importance
        if importance is None and library.ggml_quantize_requires_imatrix(format.id):
            importance = np.ones((count, columns), np.float32)
        out = np.empty((count, format.bytes_of(rows * columns)), np.uint8)
        for i, matrix in enumerate(sample.weights):
            weights = None if importance is None else importance[i].ctypes.data
            chunk(format.id, matrix.ctypes.data, out[i].ctypes.data, 0, rows, columns, weights)
        return out

    return quantize


def errors(sample: Sample, format: Format, data: Bytes) -> npt.NDArray[Any]:
    """Each matrix's weighted squared error, as a share of its weighted squares."""
    x = sample.weights.astype(np.float64)
    weights = 1.0 if sample.importance is None else sample.importance[:, None].astype(np.float64)
    misses = reference.dequantize(data, format).reshape(x.shape) - x
    return np.asarray((weights * misses**2).sum(axis=(1, 2)) / (weights * x**2).sum(axis=(1, 2)))


def cases(sample: Sample) -> Iterator[tuple[Format, Sample]]:
    """Each type without and with importance, where it is searched."""
    forms = [sample] if sample.importance is None else [Sample(sample.weights, None), sample]
    for type in SEARCHED_TYPES:
        yield from ((find_format(type), form) for form in forms if is_searched(type, form.importance is not None))


def compare(source: Path, imatrix: Path | None, ggml: Path | None) -> Table:
    whole, peer, rows = take_sample(source, imatrix), ggml and ggml_in(ggml), []
    count = len(whole.weights)
    for format, sample in cases(whole):
        found = errors(sample, format, ours(sample, format))
        row: dict[str, Cell] = {"type": format.name, "importance": "no" if sample.importance is None else "yes"}
        row |= {"rows": count * ROWS, "qdequant": _mean(100 * found), "ggml": None, "ours / its": None, "worst": None}
        if peer:
            its = errors(sample, format, peer(sample, format))
            row |= {"ggml": _mean(100 * its), "ours / its": _mean(found / its), "worst": float(max(found / its))}
        rows.append(row)
    caption = (
        f"Weighted squared error in % of the weighted squares, on {ROWS} x {COLUMNS} values of each of the {count} "
        f"matrices of {source.name}: geometric means, and the ratio of the worst matrix."
    )
    return Table("errors", caption, rows)


def _mean(values: npt.NDArray[Any]) -> float:
    return statistics.geometric_mean(values.tolist())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantize_errors", description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="a GGUF in 16 or 32 bits")
    parser.add_argument("--imatrix", type=Path, help="its importance matrix")
    parser.add_argument("--ggml", type=Path, help="the folder of libggml-base.so")
    print(compare(**vars(parser.parse_args(argv))).markdown())


if __name__ == "__main__":
    main()
