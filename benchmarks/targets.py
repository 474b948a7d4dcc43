"""Sets the suites' figures beside what they must reach, and what they aim for."""

import operator
import statistics
from collections.abc import Callable, Iterable

from benchmarks.cases import ROWS
from benchmarks.record import Row
from benchmarks.report import TARGETS, Cell, Table, ratio

_BATCHES = (16, 32, 64)
_TIMES_CUBLAS = {128: (1.1, 1.5), 512: (0.75, 0.9), 4096: (0.85, 1.0)}  # the must and the aim
_INT8_PEERS = {1024: {"cuBLAS": (1.0, 1.3)}, 4096: {"cuBLAS": (1.1, 1.5)}}
_INT8_MMA_PEERS = {rows: {"float16": (1.4, 1.8), "ggml": (1.5, 2.5)} for rows in (512, 1024, 4096)}
_INT8_PROMPTS = {
    ("llama-8b", 4096): {"auto": (42_000.0, 55_000.0)},
    ("llama-8b", 32768): {"auto over float16": (1.15, 1.4)},
    ("qwen3-30b-a3b", 4096): {"auto": (56_000.0, 75_000.0)},
}


def of_linear(products: list[Row], calls: list[Row]) -> Table:
    one_row = {(row["weight"], row["type"]): row["qdequant"] for row in _having(products, 1)}
    targets = []
    for count in ROWS:
        rows = _having(products, count)
        ggml, cublas = _speeds(rows, "ggml"), _speeds(rows, "cuBLAS")
        targets += [
            at_least(count, "times ggml", _mean(ggml), 1.4 if count == 1 else None),
            at_least(count, "times ggml, worst case", _least(ggml)),
            at_least(count, "times cuBLAS", _mean(cublas), *_TIMES_CUBLAS.get(count, ())),
            at_least(count, "times cuBLAS, worst case", _least(cublas)),
        ]
        if count == 1:
            types = {row["type"] for row in rows}
            by_type = [_mean(_speeds((row for row in rows if row["type"] == type), "ggml")) for type in types]
            floor = _mean([100 * speed for speed in _speeds(rows, "read floor")])
            targets += [
                at_least(count, "times ggml, worst type", _least(list(filter(None, by_type))), 1.0),
                at_least(count, "% of read floor", floor, aim=80.0),
            ]
        if count in _BATCHES:
            faster = [min(row["ggml"], row["cuBLAS"]) / row["qdequant"] for row in rows if row["ggml"]]
            growth = [row["qdequant"] / one_row[row["weight"], row["type"]] for row in rows]
            targets += [
                at_least(count, "times the faster peer", _mean(faster), 1.5),
                at_least(count, "times the faster peer, worst case", _least(faster), 1.0),
                at_most(count, "time over one row's", _mean(growth), aim=1.3),
            ]
        bfloat16 = max(_speeds(rows, "with bfloat16"))
        targets.append(at_most(count, "bfloat16's time over float16's, worst case", bfloat16, 1.15))
    targets += [at_most(row["rows"], "host time, µs", row["host"], 20.0) for row in calls]
    return target_table(targets)


def of_mma(products: list[Row]) -> Table:
    return target_table(_beside_ggml(products, "times ggml", 1.0))


def of_int8(products: list[Row], mma: list[Row], prompts: list[Row]) -> Table:
    targets = []
    for cases, prefix, peers in (products, "", _INT8_PEERS), (mma, "mma: ", _INT8_MMA_PEERS):
        for count in sorted({row["rows"] for row in cases}):
            for peer, limits in peers[count].items():
                speeds = [speed for row in _having(cases, count) if (speed := row.get(f"x {peer}"))]
                targets += [
                    at_least(count, f"{prefix}times {peer}", _mean(speeds), *limits),
                    at_least(count, f"{prefix}times {peer}, worst case", _least(speeds)),
                ]
    for row in prompts:
        for column, limits in _INT8_PROMPTS.get((row["model"], row["tokens"]), {}).items():
            targets.append(at_least(row["tokens"], f"{row['model']}: {column}", row[column], *limits))
    return target_table(targets)


def of_shapes(models: list[Row], narrow: list[Row]) -> Table:
    return target_table(
        _beside_ggml(models, "models: times ggml", 0.95) + _beside_ggml(narrow, "narrow: times ggml", 1.0)
    )


def of_experts(products: list[Row]) -> Table:
    return target_table(
        [at_least(row["rows"], f"{row['type']}: times ggml", row["x ggml"], 1.3, 2.5) for row in products]
    )


def of_generate(speeds: list[Row]) -> Table:
    targets = []
    for row in speeds:
        case = f"{row['model']}: {row['work']} at {row['positions']:,}"
        rows = row["positions"] if row["work"] == "prompt" else row["sequences"]
        targets.append(at_least(rows, f"{case}, times llama.cpp", row["x llama.cpp"], *_times_llama_cpp(row)))
        if (row["model"], row["positions"], rows) == ("llama-8b", 512, 1):
            targets.append(at_least(rows, f"{case}, tokens a second", row["qdequant"], aim=470.0))
    return target_table(targets)


def of_families(speeds: list[Row]) -> Table:
    targets = []
    for row in speeds:
        is_prompt = row["work"] == "prompt"
        rows = row["positions"] if is_prompt else row["sequences"]
        limits = ((2.0 if rows > 64 else 1.5), 4.0) if is_prompt else (1.4, 2.0) if rows == 1 else (1.5, 3.0)
        figure = f"{row['model']}: {row['work']} at {row['positions']:,}, times llama.cpp"
        targets.append(at_least(rows, figure, row["x llama.cpp"], *limits))
    return target_table(targets)


def of_expert_cache(speeds: list[Row], shares: tuple[float, float]) -> Table:
    targets = []
    for row in speeds:
        is_prompt, case = row["work"] == "prompt", f"{row['model']}, {row['cached']:.0%} cached: {row['work']}"
        rows = row["positions"] if is_prompt else row["sequences"]
        if row["cached"] not in shares:
            targets.append(at_least(rows, f"{case}, times resident", row["x resident"], 0.9, 0.97))
            continue
        is_easier = rows == 4096 if is_prompt else row["cached"] == shares[0]
        limits = (1.1, 1.5) if is_easier else (1.5, 3.0) if is_prompt else (1.3, 2.0 if rows == 1 else 2.5)
        targets.append(at_least(rows, f"{case}, times llama.cpp", row["x llama.cpp"], *limits))
        if not is_prompt:
            figure = "time over resident and bus"
            targets.append(at_most(rows, f"{case}, {figure}", row[figure], 1.15, 0.9))
    return target_table(targets)


def of_calibration(times: list[Row], scores: list[Row], adapter: list[Row]) -> Table:
    *tools, quantize = times
    targets = [at_least(1, f"{row['command']}, times llama.cpp", row["x llama.cpp"], 3.0, 10.0) for row in tools]
    targets.append(at_most(1, f"{quantize['command']}, seconds", quantize["qdequant"], 180.0, 30.0))
    for row in scores:
        limits = (0.85, 0.7) if row["size of"] == "Q4_K_M" else (0.6, 0.4)
        targets.append(at_most(1, f"KL over llama-quantize's {row['size of']}", row["ours / its"], *limits))
    for row in (row for row in adapter if row["work"] == "decode"):
        targets.append(at_least(row["sequences"], "decoding with an adapter, times none", row["x none"], 0.8, 0.95))
    return target_table(targets)


def of_waits(starts: list[Row], turns: list[Row], prompts: list[Row], gaps: list[Row], sampling: list[Row]) -> Table:
    def of_8b(rows: list[Row]) -> list[Row]:
        return [row for row in rows if row["model"] == "llama-8b"]

    targets = []
    for row in of_8b(starts):
        case, start = f"{row['caches']} caches", (10.0, 4.0) if row["caches"] == "empty" else (2.3, 1.2)
        targets += [
            at_most(1, f"{case}: seconds to the first token", row["first token"], *start),
            at_most(1, f"{case}: seconds of a chat's waits", row["chat's waits"], 1.5, 0.9),
            *(at_least(16, f"{case}: {run}", row[run], 2800.0, 3500.0) for run in ("first traffic", "second traffic")),
        ]
    targets += [at_most(200, "ms to an appended turn", row["appended"], 30.0, 15.0) for row in of_8b(turns)]
    for row in (row for row in turns if row["model"] in ("qwen3.5-9b", "gemma3-12b")):
        targets.append(at_most(200, f"{row['model']}: ms to a rewritten turn", row["rewritten"], 60.0, 25.0))
    for model in dict.fromkeys(row["model"] for row in prompts):
        worst = min((row for row in prompts if row["model"] == model), key=lambda row: row["x llama.cpp"] or 0)
        figure = f"{model}: prompts, times llama.cpp, worst case"
        targets.append(at_least(worst["tokens"], figure, worst["x llama.cpp"], 1.5, 3.0))
    for row in of_8b(gaps):
        gap, share = "longest gap, ms", "% of the prefill's speed alone"
        targets += [at_most(1, gap, row[gap], 80.0, 40.0), at_least(16384, share, row[share], 85.0)]
    for row in of_8b(sampling):
        targets.append(at_least(row["sequences"], "every option, times greedy", row["x greedy"], 0.93, 0.98))
    return target_table(targets)


def of_pytorch(blocks: list[Row], calls: list[Row], steps: list[Row]) -> Table:
    most_rows, targets = max(row["rows"] for row in blocks), []
    for row in blocks:
        goals: dict[str, tuple[float | None, ...]] = {"dense": (None, 1.0), "diffusers": (2.0,)}
        if row["rows"] == most_rows:
            goals = {"dense": (0.85, 1.0), "diffusers": (1.0,), "diffusers, compiled": (1.0,)}
        for peer, limits in goals.items():
            targets.append(at_least(row["rows"], f"{row['type']}: times {peer}", row[peer] / row["qdequant"], *limits))
    plain = [row for row in calls if row["mode"] == "plain"]
    targets += [at_most(row["rows"], "host time, µs", row["qdequant"], 45.0, 25.0) for row in plain]
    for row in steps:
        share = row["qdequant"] / row["diffusers"]
        targets.append(at_most(most_rows, f"{row['type']}: memory of a LoRA step over diffusers'", share, 1.0))
    return target_table(targets)


def of_quantize(times: list[Row], errors: list[Row]) -> Table:
    targets = []
    for row in times:
        if row["type"].endswith("_K") or row["type"].startswith(("IQ2", "IQ3")):
            limits = (3.0, 1.0) if row["type"].endswith("_K") else (60.0, 15.0)
            targets.append(at_most(row["rows"], f"{row['type']}: ms", max(row["plain"], row["weighted"]), *limits))
    for row in errors:
        figure = f"{row['type']}, importance {row['importance']}: error over ggml's"
        targets.append(at_most(row["rows"], figure, row["ours / its"], 1.0, 0.95))
    return target_table(targets)


def _times_llama_cpp(row: Row) -> tuple[float, ...]:
    """The must and the aim."""
    is_prompt, is_short = row["work"] == "prompt", row["positions"] == 512
    if row["model"] in ("gemma3-12b", "llama-1b"):
        return ()
    if row["model"] == "qwen3-30b-a3b":
        return 1.3, 2.5
    if row["model"] == "qwen3.5-9b":
        return (1.2, 2.0) if row["sequences"] == 1 and is_prompt != is_short else ()
    if is_prompt or row["sequences"] > 1:
        return 2.0 if is_prompt else 1.8, 3.0
    return (1.4,) if is_short else (1.4, 2.0)


def _beside_ggml(products: list[Row], figure: str, must: float) -> list[Row]:
    targets = []
    for count in sorted({row["rows"] for row in products}):
        speeds = _speeds(_having(products, count), "ggml")
        targets += [
            at_least(count, figure, _mean(speeds)),
            at_least(count, f"{figure}, worst case", _least(speeds), must),
        ]
    return targets


def _having(products: list[Row], count: int) -> list[Row]:
    return [row for row in products if row["rows"] == count]


def _speeds(rows: Iterable[Row], column: str) -> list[float]:
    return [speed for row in rows if (speed := ratio(row.get(column), row["qdequant"]))]


def _mean(values: list[float]) -> float | None:
    return statistics.geometric_mean(values) if values else None


def _least(values: list[float]) -> float | None:
    return min(values, default=None)


def _bound(sign: str, meets: Callable[[float, float], bool]) -> Callable[..., Row]:
    def target(rows: int, figure: str, value: float | None, must: float | None = None, aim: float | None = None) -> Row:
        row: dict[str, Cell] = {"rows": rows, "figure": figure, "measured": value}
        for name, limit in ("must", must), ("aim", aim):
            row[name] = None if limit is None else f"{sign} {limit:g}"
            row[f"{name} met"] = None if limit is None or value is None else "yes" if meets(value, limit) else "no"
        return row

    return target


at_least, at_most = _bound("≥", operator.ge), _bound("≤", operator.le)


def target_table(rows: list[Row]) -> Table:
    caption = 'Figures beside their targets. "Times" compares speeds, as a geometric mean where there are many cases.'
    return Table(TARGETS, caption, rows)
