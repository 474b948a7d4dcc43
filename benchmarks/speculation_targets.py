"""Sets the figures of speculation beside what they must reach, and what they aim for."""

from collections.abc import Iterator

from benchmarks.record import Row
from benchmarks.report import Table
from benchmarks.speculation_rewrite import COPIED, LEAST_COPIED, SAME
from benchmarks.speculation_work import MTP_DRAFTS
from benchmarks.targets import at_least, at_most, target_table

_OVER_ONE_ROW = {4: (1.10, 1.03), 8: (1.15, 1.08)}  # the must and the aim
_OVER_A_PLAIN_STEP = dict.fromkeys(("qwen3.5-27b", "qwen3.5-27b-iq3"), (1.45, 1.25))


def of_speculation(
    products: list[Row], rewrite: list[Row], steps: list[Row], cycles: list[Row], rejected: list[Row]
) -> Table:
    targets = [*_of_cycles(cycles), *_of_steps(steps)]
    targets += [at_least(1, f"{row['type']}: % of read floor", row["% of floor"], 65.0, 80.0) for row in products]
    for row in rewrite:
        targets += [
            at_least(1, "rewriting: auto, times None", row["x None"], 1.8, 3.0),
            at_least(1, f"rewriting: {SAME}", row[SAME], 100.0),
            at_least(1, f"rewriting: {COPIED}", row[COPIED], LEAST_COPIED),
        ]
    for row in rejected:
        figure = f"{row['model']}: auto with nothing accepted, times None"
        targets.append(at_least(row["sequences"], figure, row["x None"], 0.97, 0.99))
    return target_table(targets)


def _of_cycles(cycles: list[Row]) -> Iterator[Row]:
    for row in cycles:
        model, rows = row["model"], 1 + MTP_DRAFTS
        limits = _OVER_A_PLAIN_STEP.get(model, ())
        yield at_most(rows, f"{model}: a cycle's time over a plain step's", row["over a plain step"], *limits)
        yield at_least(rows, f"{model}: cycles, times llama.cpp", row["x llama.cpp"], 1.6, 2.2)


def _of_steps(steps: list[Row]) -> Iterator[Row]:
    for row in (row for row in steps if row["model"] == "llama-8b"):
        if limits := _OVER_ONE_ROW.get(row["rows"]):
            figure = f"llama-8b: rows of {row['of']}, time over one row's"
            yield at_most(row["rows"], figure, row["over one row"], *limits)
        if (row["rows"], row["of"]) == (8, "several sequences"):
            yield at_least(8, "llama-8b: several sequences, times llama.cpp", row["x llama.cpp"], 1.7, 2.0)
