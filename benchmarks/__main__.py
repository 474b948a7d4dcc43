"""Runs benchmarks on the current GPU, prints their tables and saves them as JSON."""

import argparse
import dataclasses
import importlib
import json
from pathlib import Path

import cupy

from benchmarks import chart
from benchmarks.report import Options
from qdequant.device import get_backend

SUITES = ("dequantize", "linear", "kvcache", "attend", "files", "model")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; default: all")
    parser.add_argument("--ggml", type=Path, help="folder of libggml-base.so and libggml-cuda.so, to time ggml too")
    parser.add_argument("--model", type=Path, help="a Llama-architecture GGUF, for the model suite")
    parser.add_argument("--tokens", type=Path, help='JSON whose "chunks" are lists of token ids, for the model suite')
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help="folder for JSON and the chart; default: results"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    has_model = arguments.model and arguments.tokens
    if "model" in arguments.suites and not has_model:
        parser.error("the model suite needs --model and --tokens")

    options = Options(arguments.ggml, arguments.model, arguments.tokens)
    machine = {
        "gpu": get_backend().properties().name,
        "cupy": cupy.__version__,
        "cuda": cupy.cuda.runtime.runtimeGetVersion(),
    }
    print(machine)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for suite in arguments.suites or [suite for suite in SUITES if suite != "model" or has_model]:
        tables = importlib.import_module(f"benchmarks.{suite}").run(options)
        for table in tables:
            print(f"\n{table.markdown()}", flush=True)
        results = {**machine, "tables": [dataclasses.asdict(table) for table in tables]}
        (arguments.out / f"{suite}.json").write_text(json.dumps(results, indent=1) + "\n")
        cupy.get_default_memory_pool().free_all_blocks()
    if all((arguments.out / f"{suite}.json").exists() for suite in chart.SUITES):
        chart.draw(arguments.out)


if __name__ == "__main__":
    main()
