"""`qdequant convert`."""

import sys
from pathlib import Path

from qdequant.cli.signals import unwinding_on_signals
from qdequant.cli.terminal import counted, printable
from qdequant.files.export import export
from qdequant.files.model import read_model


def convert(path: str, target: str, dtype: str | None) -> None:
    model = read_model(path)
    with unwinding_on_signals():
        export(model, target, dtype, progress=sys.stderr.isatty())
    written = f"{counted(len(model.tensors), 'tensor')}, {counted(Path(target).stat().st_size, 'byte')}"
    print(f"{printable(target)}: {written}")
