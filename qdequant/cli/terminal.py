"""Tables and text that are safe to print, whatever a file holds."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence

_WIDEST_COLUMN = 72


def printable(text: str) -> str:
    """`text` on one line, with control and other invisible characters as escapes."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def warn(text: str) -> None:
    print(f"qdequant: warning: {printable(text)}", file=sys.stderr)


@contextlib.contextmanager
def warnings_on_one_line() -> Iterator[None]:
    with warnings.catch_warnings(action="default", category=UserWarning):
        warnings.showwarning = lambda message, *_: warn(str(message))
        yield


class Columns:
    """Lays out lines to fit some rows. `alignments` has a `<` or a `>` for each column."""

    def __init__(self, alignments: str, rows: Sequence[Sequence[str]]) -> None:
        widths = (max(len(printable(cell)) for cell in column) for column in zip(*rows, strict=True))
        self._specs = [f"{side}{min(width, _WIDEST_COLUMN)}" for side, width in zip(alignments, widths, strict=True)]

    def line(self, row: Sequence[str]) -> str:
        return "  ".join(format(printable(cell), spec) for cell, spec in zip(row, self._specs, strict=True)).rstrip()


def table(alignments: str, rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(map(Columns(alignments, rows).line, rows))


def shape_text(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
