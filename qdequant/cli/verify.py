"""`qdequant verify`."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import numpy as np

from qdequant.cli.terminal import Columns, counted, printable, shape_text
from qdequant.device import DEVICE_VARIABLE, get_backend
from qdequant.dtypes import FLOAT_NAMES
from qdequant.errors import Error, NoDeviceError
from qdequant.files.header import Entry
from qdequant.files.model import Stored, read_model
from qdequant.formats import FORMATS, reference
from qdequant.ops.dequantize import dequantize

_SAMPLE_SHAPE = (16, 1024)


def verify(path: str | None) -> None:
    if path is None:
        tensors, dtypes = _samples(), FLOAT_NAMES
    else:
        model = read_model(path)
        model.check_undamaged()
        tensors, dtypes = list(model.tensors.values()), ("float32",)
    with _gpu_or_emulator() as device:
        print(f"device: {printable(device)}\n")
        failed = _print_results(tensors, dtypes)
    if failed:
        raise Error(
            f"{path or 'samples'}: {len(failed)} of {counted(len(tensors), 'tensor')} failed, first {failed[0]}"
        )
    print(f"\n{counted(len(tensors), 'tensor')} with the same bits as the CPU reference")


@contextlib.contextmanager
def _gpu_or_emulator() -> Iterator[str]:
    """Falls back only where the user has not chosen a device. Gives what to say about it."""
    try:
        name = get_backend().driver.properties().name
    except NoDeviceError as error:
        if os.environ.get(DEVICE_VARIABLE):
            raise
        cause = str(error).splitlines()[0]
    else:
        yield name
        return
    os.environ[DEVICE_VARIABLE] = "emulator"
    try:
        yield f"emulator, which runs the same PTX on the CPU. There is no GPU to use: {cause}"
    finally:
        del os.environ[DEVICE_VARIABLE]


def _samples() -> list[Stored]:
    rng, (rows, columns) = np.random.default_rng(0), _SAMPLE_SHAPE
    blocks = {format: reference.random_blocks(format, rows * columns // format.block_values, rng) for format in FORMATS}
    return [Stored(Entry("random", format.id, _SAMPLE_SHAPE, 0, data.size), data) for format, data in blocks.items()]


def _print_results(tensors: Sequence[Stored], dtypes: Sequence[str]) -> list[str]:
    """Prints each line as soon as it is known. Returns what went wrong."""
    heading = ("tensor", "type", "shape", *dtypes)
    labels = [(entry.name, entry.type_name, shape_text(entry.shape)) for entry, *_ in tensors]
    columns = Columns("<<>" + "<" * len(dtypes), [heading, *((*label, *dtypes) for label in labels)])
    print(columns.line(heading))
    failed = []
    for stored, label in zip(tensors, labels, strict=True):
        entry = stored.entry
        if entry.is_known:
            counts = _count_mismatches(stored, dtypes)
            results = [f"MISMATCH in {counted(count, 'value')}" if count else "ok" for count in counts]
            if any(counts):
                failed.append(f"{entry.name!r} ({entry.type_name}): a mismatch with the CPU reference")
        else:
            results = ["UNSUPPORTED"] * len(dtypes)
            failed.append(f"{entry.name!r}: {entry.misfit or f'unknown ggml type id {entry.type_id}'}")
        print(columns.line((*label, *results)), flush=True)
    return failed


def _count_mismatches(stored: Stored, dtypes: Sequence[str]) -> list[int]:
    format, counts = stored.entry.format, [0] * len(dtypes)
    for data in stored.slices():
        expected = reference.dequantize(data, format)
        for column, dtype in enumerate(dtypes):
            found = get_backend().memory.download(dequantize(data, format.qtype, dtype=dtype))
            counts[column] += reference.count_mismatches(found, expected)
    return counts
