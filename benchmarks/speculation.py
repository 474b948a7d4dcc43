"""What speculation costs on shaped models, and gains on a trained one. Needs 22 GB in the temporary folder."""

import dataclasses
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks import floor, generate, shaped_models, speculation_peer, speculation_rewrite, speculation_targets
from benchmarks.cases import Case, shape_text
from benchmarks.llama_cpp import Case as DecodingCase
from benchmarks.products import rotated_weights
from benchmarks.record import Row
from benchmarks.report import Options, Table, ratio
from benchmarks.speculation_work import MTP_DRAFTS, MTP_WORK, NGRAM_WORK, Speculate, Timing, Work, named_drafts

IQ_TYPES, IQ_SHAPE = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), (5120, 17408)
STEP_ROWS = (1, 2, 4, 8)
AUTO_SEQUENCES, AUTO_PROMPT_TOKENS = (1, 8, 32, 64), 64
_DEFAULT_SHAPES = ("llama-8b", *shaped_models.MTP_SHAPES)
_AUTO_SHAPES = ("llama-8b", "qwen3.5-27b")
"""On the first, "auto" takes n-grams, and on the second its MTP block."""


def run(options: Options) -> Iterator[Table]:
    products = Table("products", f"One row by a {shape_text(IQ_SHAPE)} weight, in µs.")
    rewrite = Table("rewrite", "Tokens a second while a trained model copies a text with a small change.")
    steps = Table("steps", "A step of a few rows: one sequence's token and its drafts, or one row for each sequence.")
    cycles = Table("cycles", f"A cycle of {MTP_DRAFTS} MTP drafts and their check, for one sequence.")
    rejected = Table("rejected", "Tokens a second over all sequences, where no draft is accepted.")
    _add(products, {}, map(_product, IQ_TYPES))
    if options.model:
        _add(rewrite, {"model": options.model.name}, [speculation_rewrite.measure(options.model)])
    for name, path in _shaped_files(options):
        own, has_mtp = {"model": name}, shaped_models.SHAPES[name].has_mtp
        if has_mtp:
            _add(cycles, own, [_cycle(path, options.ggml)])
        else:
            _add(steps, own, _steps_of_one_sequence(path))
            _add(steps, own, _steps_of_several_sequences(path, options.ggml))
        if name in _AUTO_SHAPES:
            _add(rejected, own, _auto_beside_none(path, MTP_WORK if has_mtp else NGRAM_WORK))
    tables = products, rewrite, steps, cycles, rejected
    yield from (table for table in tables if table.rows)
    yield speculation_targets.of_speculation(*(table.rows for table in tables))


def _add(table: Table, cells: Row, rows: Iterable[Row]) -> None:
    """Also prints the rows, so that a check that fails later does not lose them."""
    for row in rows:
        table.rows.append(cells | row)
        print(f"{table.name}: {table.rows[-1]}", flush=True)


def _shaped_files(options: Options) -> Iterator[tuple[str, Path]]:
    """Each is deleted before the next is written. llama-server, which is the peer for MTP, needs a vocabulary."""
    if not options.vectors:
        return
    for name in options.shapes or _DEFAULT_SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            path, has_mtp = Path(folder, "model.gguf"), shaped_models.SHAPES[name].has_mtp
            yield name, shaped_models.write(name, path, options.vectors, has_vocabulary=has_mtp)


def _product(type: str) -> Row:
    with rotated_weights(type, IQ_SHAPE, None) as weights:
        ours, least = weights.linear_us(Case(type, IQ_SHAPE, rows=1)), floor.read_us(weights.ours[0].nbytes)
    return {"type": type, "qdequant": ours, "read floor": least, "% of floor": 100 * least / ours}


def _steps_of_one_sequence(path: Path) -> Iterator[Row]:
    """The drafts are n-grams, which cost the GPU next to nothing."""
    with NGRAM_WORK.load(path, None) as model:
        step_ms = {1: NGRAM_WORK.time_cycles(model, drafts=0).cycle_ms}
    with NGRAM_WORK.load(path, "ngram") as model:
        for rows in STEP_ROWS[1:]:
            with named_drafts(rows - 1):
                step_ms[rows] = NGRAM_WORK.time_cycles(model, drafts=rows - 1).cycle_ms
    for rows, ms in step_ms.items():
        yield {"rows": rows, "of": "one sequence", "ms": ms, "over one row": ms / step_ms[1]}


def _steps_of_several_sequences(path: Path, peer: Path | None) -> Iterator[Row]:
    cases = [DecodingCase(NGRAM_WORK.prompt_tokens, generate.DECODED_STEPS, rows) for rows in STEP_ROWS]
    speeds = {row["sequences"]: row for row in generate.compare(path, cases, peer)}
    step_ms = {rows: 1e3 * rows / speed["qdequant"] for rows, speed in speeds.items()}
    for rows, ms in step_ms.items():
        beside_peer = {column: speeds[rows][column] for column in ("x llama.cpp", "its setting")}
        yield {"rows": rows, "of": "several sequences", "ms": ms, "over one row": ms / step_ms[1]} | beside_peer


def _cycle(path: Path, peer: Path | None) -> Row:
    with MTP_WORK.load(path, None) as model:
        step_ms = MTP_WORK.time_cycles(model, drafts=0).cycle_ms
    with MTP_WORK.load(path, "mtp") as model:
        cycle_ms = MTP_WORK.time_cycles(model, MTP_DRAFTS).cycle_ms
    theirs, setting = speculation_peer.time_cycles(peer, path, MTP_WORK) if peer else (None, None)
    peer_ms = theirs.cycle_ms if theirs else None
    return {
        "plain step, ms": step_ms,
        "cycle, ms": cycle_ms,
        "over a plain step": cycle_ms / step_ms,
        "llama.cpp's cycle, ms": peer_ms,
        "x llama.cpp": ratio(peer_ms, cycle_ms),
        "its setting": setting,
    }


def _auto_beside_none(path: Path, work: Work) -> Iterator[Row]:
    work = dataclasses.replace(work, prompt_tokens=AUTO_PROMPT_TOKENS)  # or prefills would hide what decoding loses

    def timings(speculate: Speculate) -> list[Timing]:
        with work.load(path, speculate, max(AUTO_SEQUENCES)) as model:
            return [work.time_calls(model, sequences) for sequences in AUTO_SEQUENCES]

    for sequences, plain, auto in zip(AUTO_SEQUENCES, timings(None), timings("auto"), strict=True):
        speeds = {"None": plain.speed, "auto": auto.speed, "x None": auto.speed / plain.speed}
        yield {"sequences": sequences, **speeds, "drafted": auto.drafted, "accepted": auto.accepted}
