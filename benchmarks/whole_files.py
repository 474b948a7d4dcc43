"""`qdequant quantize` beside llama-quantize: its time and memory on an 8B, and its files' quality on `--source`.

Needs 22 GB in the temporary folder, and as much again in the page cache.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import qdequant
from benchmarks import shaped_models
from benchmarks.commands import Run, mean_kl, run_command
from benchmarks.report import Cell, Options, Table, ratio

TIMED_MIX = "Q4_K_M"
SCORED_MIXES = ("Q4_K_M", "IQ4_XS", "IQ3_M")
PEER_THREADS = 16
CONTEXT, CHUNKS = 512, 12
_RUNS = 3
_OURS = (sys.executable, "-m", "qdequant", "quantize")


def run(options: Options) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        source = shaped_models.write_bfloat16(shaped_models.SHAPES["llama-8b"], Path(folder, "source.gguf"))
        yield timing(source, Path(folder, "timed.gguf"), options.ggml)
    if options.ggml and options.source and options.text:
        with tempfile.TemporaryDirectory() as folder:
            yield quality(options.source, options.text, options.ggml.resolve(), Path(folder))


def timing(source: Path, target: Path, peer: Path | None) -> Table:
    def ours() -> Run:
        target.unlink(missing_ok=True)
        return run_command(*_OURS, source, target, TIMED_MIX)

    first, *later = (ours() for _ in range(1 + _RUNS))
    seconds, nbytes = statistics.median(each.seconds for each in later), target.stat().st_size
    rows: list[dict[str, Cell]] = [
        {"program": "qdequant", "seconds": seconds, "host MB": max(each.peak_bytes for each in later) / 1e6},
        {"program": "qdequant, first run", "seconds": first.seconds, "host MB": first.peak_bytes / 1e6},
        {"program": "only writing as many bytes to the disk", "seconds": _writing_seconds(target, nbytes)},
    ]
    if peer:
        threads = min(PEER_THREADS, len(os.sched_getaffinity(0)))
        theirs = run_command(peer.resolve() / "llama-quantize", source, target, TIMED_MIX, threads)
        program = f"llama-quantize, {threads} threads"
        rows.append({"program": program, "seconds": theirs.seconds, "host MB": theirs.peak_bytes / 1e6})
        rows[0]["speed-up"] = theirs.seconds / seconds
    caption = (
        f"From {source.stat().st_size / 1e9:.1f} GB of bfloat16 in the page cache to {nbytes / 1e9:.1f} GB of "
        f"{TIMED_MIX}, from the start of a process to its end. Host memory is the peak of the resident set, "
        "which for llama-quantize includes the pages of the source that it maps. It runs once, and ours is a median."
    )
    return Table("time", caption, rows)


def quality(model: Path, text: Path, peer: Path, folder: Path) -> Table:
    """The importance matrix comes from the text's first half, and the scores from its second."""
    if lossy := {tensor.qtype.name for tensor in qdequant.open(model).values()} - {"F32", "F16", "BF16"}:
        raise ValueError(f"{model} must be in 16 or 32 bits, found {', '.join(sorted(lossy))}")
    whole, imatrix, logits, target = text.read_text("utf-8"), *(folder / name for name in ("i.gguf", "kl", "q.gguf"))
    (calibration := folder / "first.txt").write_text(whole[: len(whole) // 2], "utf-8")
    (scored := folder / "second.txt").write_text(whole[len(whole) // 2 :], "utf-8")
    sizes = "--ctx-size", CONTEXT, "--chunks", CHUNKS
    run_command(peer / "llama-imatrix", "-m", model, "-f", calibration, "-o", imatrix, *sizes)
    run_command(peer / "llama-perplexity", "--kl-divergence-base", logits, *sizes, "-m", model, "-f", scored)

    def measure(name: str, *command: object) -> dict[str, float]:
        run_command(*command)
        kl, error = mean_kl(peer / "llama-perplexity", target, logits, *sizes)
        return {name: kl, f"{name} ±": error, f"{name} MB": target.stat().st_size / 1e6}

    table = Table("quality", f"Mean KL from {model.name} by llama-perplexity, over {CHUNKS} chunks of {CONTEXT}.")
    for mix in SCORED_MIXES:
        for flags in (), ("--imatrix", imatrix):
            ours = measure("qdequant", *_OURS, *flags, model, target, mix)
            theirs = measure("llama-quantize", peer / "llama-quantize", *flags, model, target, mix)
            share = ratio(ours["qdequant"], theirs["llama-quantize"])
            table.rows.append({"mix": mix, "imatrix": "yes" if flags else "no", **ours, **theirs, "ours / its": share})
    return table


def _writing_seconds(path: Path, nbytes: int) -> float:
    path.unlink()
    piece, start = os.urandom(min(nbytes, 2**24)), time.perf_counter()
    with path.open("wb") as file:
        for done in range(0, nbytes, len(piece)):
            file.write(piece[: nbytes - done])
        file.flush()
        os.fsync(file.fileno())
    seconds = time.perf_counter() - start
    path.unlink()
    return seconds
