"""What a benchmark takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

Cell = str | int | float | None
"""None stands for a peer that was absent, or that cannot do the case."""

TARGETS = "targets"
"""The name of the table that sums a suite up against its targets."""


@dataclass(frozen=True)
class Options:
    ggml: Path | None = None
    """The folder of ggml's CUDA libraries, and of llama.cpp's programs."""
    model: Path | None = None
    tokens: Path | None = None
    text: Path | None = None
    scored_text: Path | None = None
    """A text of another kind than `text`, on which files that were calibrated on that one are scored."""
    source: Path | None = None
    """A GGUF in 16 or 32 bits, to quantize."""
    imatrix: Path | None = None
    """llama.cpp's importance matrix for `source`."""
    vectors: Path | None = None
    """A GGUF with a tensor of each type, from whose blocks the shaped models are made."""
    shapes: Sequence[str] = ()
    """The names of the shaped models to time; by default all."""


@dataclass
class Table:
    name: str
    caption: str
    rows: list[dict[str, Cell]] = field(default_factory=list)

    def markdown(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        lines = [columns, ["---"] * len(columns), *([_text(row.get(key)) for key in columns] for row in self.rows)]
        return "\n".join([self.caption, "", *(f"| {' | '.join(line)} |" for line in lines)])


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return None if numerator is None or denominator is None else numerator / denominator


def _text(cell: Cell) -> str:
    if isinstance(cell, float):
        return f"{cell:,.0f}" if abs(cell) >= 1000 else f"{cell:.1f}" if abs(cell) >= 10 else f"{cell:.3g}"
    return "" if cell is None else str(cell)
