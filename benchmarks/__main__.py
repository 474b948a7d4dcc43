"""Runs benchmarks on the current GPU, prints their tables and saves them as JSON."""

import argparse
import dataclasses
import importlib
import json
import platform
import re
from pathlib import Path

from benchmarks import chart
from benchmarks.report import Options
from qdequant import array_module
from qdequant.device import get_backend

SUITES = ("dequantize", "linear", "kvcache", "attend", "files", "model")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--ggml", type=Path, help="folder of libggml-base.so and libggml-cuda.so, to time ggml too")
    parser.add_argument("--model", type=Path, help="a Llama-architecture GGUF, for the model suite")
    scored = parser.add_mutually_exclusive_group()
    scored.add_argument("--text", type=Path, help="the text that the model suite scores")
    scored.add_argument("--tokens", type=Path, help='or its token ids: JSON whose "chunks" are lists of them')
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help="folder for JSON and the chart; default: results"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    has_model = arguments.model and (arguments.tokens or arguments.text)
    if "model" in arguments.suites and not has_model:
        parser.error("the model suite needs --model, and --text or --tokens")

    options = Options(arguments.ggml, arguments.model, arguments.tokens, arguments.text)
    cupy = array_module()
    if cupy.__name__ != "cupy":
        parser.error("the benchmarks need a GPU, and the emulator is selected")
    machine = {
        "gpu": get_backend().driver.properties().name,
        "cpu": _cpu_name(),
        "cupy": cupy.__version__,
        "cuda": cupy.cuda.runtime.runtimeGetVersion(),
    }
    print(machine)
    arguments.out.mkdir(parents=True, exist_ok=True)
    suites = arguments.suites or [suite for suite in SUITES if suite != "model" or has_model]
    for suite in suites:
        tables = importlib.import_module(f"benchmarks.{suite}").run(options)
        for table in tables:
            print(f"\n{table.markdown()}", flush=True)
        results = {**machine, "tables": [dataclasses.asdict(table) for table in tables]}
        (arguments.out / f"{suite}.json").write_text(json.dumps(results, indent=1) + "\n")
        cupy.get_default_memory_pool().free_all_blocks()
    if set(chart.SUITES) <= set(suites):
        chart.draw(arguments.out)


def _cpu_name() -> str:
    """Host times depend on it."""
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


if __name__ == "__main__":
    main()
