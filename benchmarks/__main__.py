"""Runs benchmarks on the current GPU, prints their tables and saves them as JSON."""

import argparse
import dataclasses
import importlib.util
import os
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.record import SUITES, Record
from benchmarks.report import Options
from benchmarks.shaped_models import SHAPES
from qdequant import NoDeviceError, array_module

_CARD = "card"
"""This suite runs only if it is named, as by `make bench` alone, and the manual does not show it."""


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.suites) - {*SUITES, _CARD}:
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    lacking = _lacking_inputs(arguments)
    for suite in lacking.keys() & arguments.suites:
        parser.error(f"the {suite} suite needs {lacking[suite]}")
    # The driver reads this when it starts. Its cache must hold every kernel that a suite compiles ahead.
    os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(2**32 - 1))
    try:
        cupy = array_module()
    except NoDeviceError as error:
        parser.error(f"the benchmarks need a GPU: {error}")
    if cupy.__name__ != "cupy":
        parser.error("the benchmarks need a GPU, and the emulator is selected")

    options = Options(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)})
    arguments.out.mkdir(parents=True, exist_ok=True)
    for suite in arguments.suites or [suite for suite in SUITES if suite not in lacking]:
        start = time.perf_counter()
        _run(suite, options).save(path := arguments.out / f"{suite}.json")
        print(f"\nWrote {path} after {time.perf_counter() - start:.0f} s\n", flush=True)
        cupy.get_default_memory_pool().free_all_blocks()


def _lacking_inputs(arguments: argparse.Namespace) -> dict[str, str]:
    """By suite."""
    on_shaped_files = "generate", "families", "expert_cache", "waits", "int8", "calibration"
    lacking = {} if arguments.vectors else dict.fromkeys(on_shaped_files, "--vectors")
    if arguments.shapes and not arguments.vectors:
        lacking["speculation"] = "--vectors for its --shapes"
    if not (arguments.model and (arguments.tokens or arguments.text)):
        lacking["model"] = "--model, and --text or --tokens"
    if not importlib.util.find_spec("diffusers"):
        lacking["pytorch"] = "PyTorch and diffusers, which make test-torch installs"
    return lacking


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"any of {', '.join(SUITES)}, by default all; or {_CARD}",
    )
    parser.add_argument(
        "--ggml", type=Path, help="folder of ggml's libraries and llama.cpp's programs, to time them too"
    )
    parser.add_argument("--model", type=Path, help="a trained GGUF, for the model and speculation suites")
    scored = parser.add_mutually_exclusive_group()
    scored.add_argument("--text", type=Path, help="the text that the model suite scores")
    scored.add_argument("--tokens", type=Path, help='or its token ids: JSON whose "chunks" are lists of them')
    parser.add_argument("--scored-text", type=Path, help="a text of another kind, for the calibration suite")
    parser.add_argument("--source", type=Path, help="a 16-bit GGUF, for the suites that quantize")
    parser.add_argument("--imatrix", type=Path, help="its importance matrix, for the quantize suite")
    parser.add_argument("--vectors", type=Path, help="a GGUF with a tensor of each type, to make the shaped models")
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=(), help="the shaped models to time; default: each suite's own"
    )
    parser.add_argument("--out", type=Path, default=Path("results"), help="folder for the JSON; default: results")
    return parser


def _run(suite: str, options: Options) -> Record:
    from benchmarks import machine  # here, like the suite, since both import CuPy

    record = machine.new_record(options)
    print(f"{suite}: {record.hardware | record.versions}", flush=True)
    for table in importlib.import_module(f"benchmarks.{suite}").run(options):
        print(f"\n{table.markdown()}", flush=True)
        record.tables.append(table)
    return record


if __name__ == "__main__":
    main()
