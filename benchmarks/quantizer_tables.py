"""The tables of docs/benchmarks.md that are about making and scoring files."""

from collections.abc import Mapping
from statistics import geometric_mean

from benchmarks.record import Record, Row
from benchmarks.report import Table


def quantize(results: Mapping[str, Record]) -> Table:
    def line(family: str, mark: str) -> Row:
        times = [row["weighted"] for row in results["quantize"].rows("times") if mark in row["type"]]
        errors = [row for row in results["quantize"].rows("errors") if mark in row["type"]]
        return {
            "Types": family,
            "ms, slowest type": f"{max(times):.2g}",
            "Error over ggml's": f"{geometric_mean(row['ours / its'] for row in errors):.2f}",
            "Worst matrix": f"{max(row['worst'] for row in errors):.2f}",
        }

    families = {"K-quants": "_K", "IQ2": "IQ2", "IQ3": "IQ3", "IQ4": "IQ4", "All that search": ""}
    caption = "The time for 14336 x 4096 values, and the weighted squared error, without and with importance."
    return Table("Quantizing", caption, [line(family, mark) for family, mark in families.items()])


def file_time(results: Mapping[str, Record]) -> Table:
    rows: list[Row] = [
        {
            "Program": row["program"],
            "Seconds": f"{row['seconds']:.1f}",
            "Host memory, GB": f"{row['host MB'] / 1000:.1f}" if "host MB" in row else None,
        }
        for row in results["whole_files"].rows("time")
    ]
    caption = "A Llama 8B from bfloat16 to Q4_K_M. llama-quantize's memory includes the source's pages that it maps."
    return Table("Quantizing a file", caption, rows)


def file_quality(results: Mapping[str, Record]) -> Table:
    rows: list[Row] = [
        {"Mix": row["mix"], "Importance matrix": row["imatrix"]}
        | {program: _divergence(row, program) for program in ("qdequant", "llama-quantize")}
        for row in results["file_quality"].rows("quality")
    ]
    caption = "Mean KL from the float16 model, in nats. Both programs' files have one size."
    return Table("The quality of quantized files", caption, rows)


def sized_files(results: Mapping[str, Record]) -> Table:
    rows: list[Row] = [
        {"Size of": row["size of"], "MB": f"{row['llama-quantize bytes'] / 1e6:.0f}"}
        | {program: _divergence(row, program) for program in ("qdequant", "llama-quantize")}
        | {"Ours over its": f"{row['ours / its']:.2f}"}
        for row in results["calibration"].rows("quality")
    ]
    caption = (
        "Mean KL from SmolLM2-135M, widened to rows of 768, on another kind of text than both programs calibrated on. "
        "Ours fits the size of llama-quantize's mix."
    )
    return Table("Files of a given size", caption, rows)


def calibration_times(results: Mapping[str, Record]) -> Table:
    def peer(row: Row) -> Row:
        if row["command"].startswith("quantize"):
            return {}
        return {"llama.cpp": f"{row['llama.cpp']:.1f}", "Times llama.cpp": f"{row['x llama.cpp']:.1f}"}

    rows: list[Row] = [
        {"Command": row["command"], "qdequant": f"{row['qdequant']:.1f}"} | peer(row)
        for row in results["calibration"].rows("times")
    ]
    caption = "Seconds for whole commands, on a Llama 8B and a text of 100 chunks of 512 tokens."
    return Table("Calibrating and scoring", caption, rows)


def _divergence(row: Row, program: str) -> str:
    spread = row[f"{program} ±"]
    return f"{row[program]:.3g}" + (f" ± {spread:.2g}" if spread else "")


TABLES = quantize, file_time, file_quality, sized_files, calibration_times
