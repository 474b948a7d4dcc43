"""`qdequant convert`."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from qdequant.cli.terminal import counted, printable
from qdequant.files.export import export
from qdequant.files.model import read_model


def convert(path: str, target: Path, dtype: str | None) -> None:
    model = read_model(path)
    with _unwinding_on_termination():
        export(model, target, dtype, progress=sys.stderr.isatty())
    written = f"{counted(len(model.tensors), 'tensor')}, {counted(target.stat().st_size, 'byte')}"
    print(f"{printable(str(target))}: {written}")


@contextlib.contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """By default `kill` ends Python at once, which would leave gigabytes of partial output behind."""
    if threading.current_thread() is not threading.main_thread():  # the only one that may handle signals
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
