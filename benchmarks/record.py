"""One run of a suite, as it is kept in JSON."""

import datetime
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.report import Cell, Table

SUITES = (
    "dequantize",
    "linear",
    "mma",
    "shapes",
    "experts",
    "int8",
    "kvcache",
    "attend",
    "files",
    "model",
    "generate",
    "families",
    "expert_cache",
    "waits",
    "speculation",
    "pytorch",
    "quantize",
    "whole_files",
    "calibration",
)

Row = dict[str, Any]


@dataclass(frozen=True)
class Record:
    date: str
    hardware: dict[str, str]
    versions: dict[str, str]
    tables: list[Table]

    @classmethod
    def of_today(cls, hardware: dict[str, str], versions: dict[str, str], *tables: Table) -> "Record":
        return cls(datetime.datetime.now(datetime.UTC).date().isoformat(), hardware, versions, list(tables))

    @classmethod
    def load(cls, path: Path) -> "Record":
        fields = json.loads(path.read_text(encoding="utf-8"))
        return cls(**{**fields, "tables": [Table(**table) for table in fields["tables"]]})

    def save(self, path: Path) -> None:
        """With a line to a row, so that a diff can be read."""
        setup = _members(date=self.date, hardware=self.hardware, versions=self.versions)
        tables = ",\n".join(map(_table_json, self.tables))
        path.write_text(f'{{{setup}, "tables": [\n{tables}\n]}}\n', encoding="utf-8")

    def rows(self, table: str, **cells: Cell) -> list[Row]:
        """Those of the table's rows that have these cells: at least one."""
        rows = [row for found in self.tables if found.name == table for row in found.rows]
        if not (rows := [row for row in rows if cells.items() <= row.items()]):
            raise LookupError(f"table {table!r} has no row with {cells}")
        return rows

    def row(self, table: str, **cells: Cell) -> Row:
        first, *others = self.rows(table, **cells)
        if others:
            raise LookupError(f"table {table!r} has several rows with {cells}")
        return first


def load_suites(folder: Path) -> dict[str, Record]:
    return {suite: Record.load(folder / f"{suite}.json") for suite in SUITES}


def _table_json(table: Table) -> str:
    rows = ",\n".join(f"  {{{_members(**row)}}}" for row in table.rows)
    return f' {{{_members(name=table.name, caption=table.caption)}, "rows": [\n{rows}\n ]}}'


def _members(**members: object) -> str:
    """A JSON object without its braces. No measurement is good to more than five digits."""
    rounded = {key: float(f"{value:.5g}") if isinstance(value, float) else value for key, value in members.items()}
    return json.dumps(rounded, ensure_ascii=False)[1:-1]
