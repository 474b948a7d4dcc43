"""Sets the server's figures beside what they must reach, and what they aim for."""

from benchmarks.record import Row
from benchmarks.report import Table
from benchmarks.serve_work import MEDIAN, SPEED, TAIL
from benchmarks.targets import at_least, at_most, target_table

_TIMES_LLAMA_SERVER = {1: (1.5, 1.8), 8: (1.6, 2.5), 32: (2.2, 4.0), 64: (2.2, 4.0)}  # the must and the aim
_FLAT_PERCENT = 2.0


def of_serve(ours: list[Row], theirs: list[Row], library: list[Row], schema: list[Row]) -> Table:
    plain, targets = {row["clients"]: row for row in ours}, []
    for peer in theirs:
        own, clients = plain[peer["clients"]], peer["clients"]
        limits = _TIMES_LLAMA_SERVER.get(clients, ())
        targets.append(at_least(clients, "times llama-server", own[SPEED] / peer[SPEED], *limits))
        for wait in MEDIAN, TAIL:
            targets.append(at_most(clients, f"{wait} over llama-server's", own[wait] / peer[wait], 1.0, 0.333))
    for row in library:
        share = plain[row["clients"]][SPEED] / row[SPEED]
        targets.append(at_least(row["clients"], "times Model.complete", share, 0.85, 0.97))
    for row in schema:
        share = row[SPEED] / plain[row["clients"]][SPEED]
        targets.append(at_least(row["clients"], "with a schema, times without", share, 0.85, 0.97))
    return target_table(targets)


def of_endurance(stages: list[Row]) -> Table:
    """Memory is compared with the second stage's, since caches and pools fill in the first."""
    _, settled, *later = stages
    clients, requests = settled["clients"], stages[-1]["requests"]
    host = 100 * (max(row["host MiB"] for row in later) / settled["host MiB"] - 1)
    gpu = settled["free GPU MiB"] - min(row["free GPU MiB"] for row in later)
    targets = [
        at_least(clients, "requests", requests, 20_000),
        at_least(clients, "% dropped", 100 * sum(row["dropped"] for row in stages) / requests, 9.0),
        at_most(clients, "errors", sum(row["errors"] for row in stages), 0),
        at_most(clients, "sequences left", max(row["sequences left"] for row in stages), 0),
        at_most(clients, "growth of host memory, %", host, _FLAT_PERCENT),
        at_most(clients, "growth of GPU memory, MiB", gpu, 0),
    ]
    return target_table(targets)
