"""What the tests of `quantize` share: a sample of trained weights, and the record of how ggml and we quantize it.

To record both again: python -m tests.ops.quantized GGML_FOLDER [SOURCE.gguf IMATRIX]
"""

import functools
import hashlib
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import qdequant
from benchmarks import quantize_errors
from qdequant.device import get_backend
from qdequant.dtypes import bfloat16
from qdequant.formats import find_format, reference

SAMPLE = Path(__file__).parent.parent / "data" / "trained-weights.npz"
RECORD = SAMPLE.with_suffix(".json")


@functools.cache
def trained():
    with np.load(SAMPLE) as stored:
        return quantize_errors.Sample(stored["weights"].view(bfloat16()).astype(np.float32), stored["importance"])


def case_name(format, sample):
    return format.name if sample.importance is None else f"{format.name} weighted"


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def packed(x, qtype, **options):
    """The bytes on the host. The output was poisoned, so one that nothing wrote is wrong."""
    memory = get_backend().memory
    allocate = memory.allocate

    def poisoned(shape, dtype):
        array = allocate(shape, dtype)
        if array.dtype == np.uint8:
            array.fill(0x7F)  # two of which are a float16 NaN
        return array

    with mock.patch.object(memory, "allocate", poisoned):
        return memory.download(qdequant.quantize(x, qtype, **options).data)


def round_trip(x, qtype, **options):
    """Decoded by gguf-py."""
    return reference.dequantize(packed(x, qtype, **options), find_format(qtype)).reshape(x.shape)


def record(ggml, source=None, imatrix=None):
    if source:
        weights, importance = quantize_errors.take_sample(source, imatrix, rows=4)
        some = slice(None, None, 17)
        np.savez(SAMPLE, weights=weights[some].astype(bfloat16()).view(np.uint16), importance=importance[some])
    peer, lines = quantize_errors.ggml_in(ggml), []
    for format, sample in quantize_errors.cases(trained()):
        errors = [float(f"{error:.4g}") for error in quantize_errors.errors(sample, format, peer(sample, format))]
        facts = {"our bytes": digest(quantize_errors.ours(sample, format)), "ggml's errors": errors}
        lines.append(f'"{case_name(format, sample)}": {json.dumps(facts)}')
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(*map(Path, sys.argv[1:]))
