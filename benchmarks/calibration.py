"""`imatrix`, `eval`, files of a given size and adapters, beside llama.cpp. Needs 32 GB in the temporary folder."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import qdequant
from benchmarks import generate, shaped_models, targets
from benchmarks.commands import mean_kl, run_command
from benchmarks.llama_cpp import Case
from benchmarks.made_up_vocabulary import fresh_text
from benchmarks.record import Row
from benchmarks.report import Options, Table, ratio

SHAPE, TIMED_MIX, TIMED_SIZE, CONTEXT, TIMED_CHUNKS = "llama-8b", "Q4_K_M", "3.5bpw", 512, 100
SCORED_MIXES, CALIBRATION_CHUNKS, SCORED_CHUNKS = ("IQ2_M", "IQ3_M", "Q4_K_M"), 100, 20
RANK, _RUNS = 16, 5
ADAPTER_CASES = Case(512, generate.DECODED_STEPS, 1), Case(512, generate.DECODED_STEPS, 8), Case(4096, 1, 1)

_Command = tuple[object, ...]

_OURS = sys.executable, "-m", "qdequant"
_ON_GPU = "--gpu-layers", 999, "--device", "CUDA0", "--flash-attn", "on", "--batch-size", 2048, "--ubatch-size", 2048


def run(options: Options) -> Iterator[Table]:
    assert options.vectors
    peer, scores = options.ggml and options.ggml.resolve(), Table("quality", "")
    with tempfile.TemporaryDirectory() as folder:
        source, text = Path(folder, "source.gguf"), Path(folder, "text.txt")
        shaped_models.write_bfloat16(shape := shaped_models.SHAPES[SHAPE], source, has_vocabulary=True)
        text.write_text(fresh_text(shape.vocabulary, TIMED_CHUNKS * CONTEXT), "utf-8")
        yield (times := command_times(source, text, peer))
    with tempfile.TemporaryDirectory() as folder:
        yield (adapted := adapter_speeds(shaped_models.write(SHAPE, Path(folder, "model.gguf"), options.vectors)))
    if peer and options.source and options.text and options.scored_text:
        with tempfile.TemporaryDirectory() as folder:
            yield (scores := quality(options.source, options.text, options.scored_text, peer, Path(folder)))
    yield targets.of_calibration(times.rows, scores.rows, adapted.rows)


def command_times(source: Path, text: Path, peer: Path | None) -> Table:
    out, quantized, logits = (source.with_name(name) for name in ("out.gguf", "quantized.gguf", "logits"))
    run_command(*_OURS, "quantize", source, quantized, TIMED_MIX)
    score, with_logits = ("llama-perplexity", "-m"), ("--kl-divergence-base", logits)
    commands: dict[str, tuple[_Command, list[_Command]]] = {
        "imatrix of BF16": (("imatrix", source, out), [("llama-imatrix", "-m", source, "-o", out, "--no-ppl")]),
        "eval of BF16": (("eval", source), [(*score, source)]),
        f"eval of {TIMED_MIX}": (("eval", quantized), [(*score, quantized)]),
        f"eval of {TIMED_MIX} against BF16": (
            ("eval", quantized, "--base", source),
            [(*score, source, *with_logits), (*score, quantized, *with_logits, "--kl-divergence")],
        ),
        f"quantize of BF16 to {TIMED_SIZE}": (("quantize", source, out, TIMED_SIZE), []),
    }
    rows, peer_flags = list[Row](), ("-f", text, "--ctx-size", CONTEXT, *_ON_GPU)
    for name, (ours, theirs) in commands.items():
        first, seconds = (run_command(*_OURS, *ours, "--text", text).seconds for _ in range(2))
        peer_seconds = None
        if peer and theirs:
            peer_seconds = sum(run_command(peer / str(program), *own, *peer_flags).seconds for program, *own in theirs)
        figures = {"llama.cpp": peer_seconds, "x llama.cpp": ratio(peer_seconds, seconds)}
        rows.append({"command": name, "qdequant": seconds, "first run": first, **figures})
    caption = f"Seconds for whole processes, on {SHAPE} and {TIMED_CHUNKS} chunks of {CONTEXT} tokens."
    return Table("times", caption, rows)


def adapter_speeds(model: Path) -> Table:
    def speeds(adapter: Path | None) -> list[float]:
        with qdequant.Model(model, capacity=16384, max_sequences=8, speculate=None, adapter=adapter) as loaded:
            return [generate.median_speed(loaded, case, _RUNS) for case in ADAPTER_CASES]

    plain, adapted = speeds(None), speeds(write_adapter(model, model.with_name("adapter.gguf")))
    rows: list[Row] = [
        {"work": "prompt" if case.generated == 1 else "decode", "positions": case.prompt, "sequences": case.sequences}
        | {"none": none, "adapter": own, "x none": own / none}
        for case, none, own in zip(ADAPTER_CASES, plain, adapted, strict=True)
    ]
    return Table("adapter", f"Tokens a second on {SHAPE}, with a LoRA of rank {RANK} on every layer's matrices.", rows)


def write_adapter(model: Path, path: Path) -> Path:
    """It is random, and small beside the weights."""
    random, factors = np.random.default_rng(0), {}
    with qdequant.open(model) as file:
        keys = {"general.architecture": file.metadata["general.architecture"], "general.type": "adapter"}
        shapes = {name: own.shape for name, own in file.items() if name.startswith("blk.") and len(own.shape) == 2}
    for name, (rows, columns) in shapes.items():
        factors[f"{name}.lora_a"] = random.normal(0, columns**-0.5, (RANK, columns)).astype(np.float16)
        factors[f"{name}.lora_b"] = random.normal(0, 0.02 * RANK**-0.5, (rows, RANK)).astype(np.float16)
    qdequant.save(path, factors, keys | {"adapter.type": "lora", "adapter.lora.alpha": float(RANK)})
    return path


def quality(source: Path, text: Path, scored_text: Path, peer: Path, folder: Path) -> Table:
    """Both programs calibrate on `text`, and ours is given the size of the peer's file."""
    imatrix, logits, target = (folder / name for name in ("imatrix.gguf", "logits", "quantized.gguf"))
    scoring = "--ctx-size", CONTEXT, "--chunks", SCORED_CHUNKS
    calibrating = "-m", source, "-f", text, "-o", imatrix, "--ctx-size", CONTEXT, "--chunks", CALIBRATION_CHUNKS
    run_command(peer / "llama-imatrix", *calibrating)
    run_command(peer / "llama-perplexity", "-m", source, "-f", scored_text, "--kl-divergence-base", logits, *scoring)

    def measure(name: str, *command: object) -> Row:
        run_command(*command)
        kl, error = mean_kl(peer / "llama-perplexity", target, logits, *scoring)
        return {name: kl, f"{name} ±": error, f"{name} bytes": target.stat().st_size}

    table = Table("quality", f"Mean KL from {source.name} by llama-perplexity, over {SCORED_CHUNKS} chunks.")
    for mix in SCORED_MIXES:
        theirs = measure("llama-quantize", peer / "llama-quantize", "--imatrix", imatrix, source, target, mix)
        size, flags = f"{theirs['llama-quantize bytes']}B", ("--text", text, "--chunks", CALIBRATION_CHUNKS)
        ours = measure("qdequant", *_OURS, "quantize", source, target, size, *flags)
        flags = "--text", scored_text, "--chunks", SCORED_CHUNKS
        log = run_command(*_OURS, "eval", target, "--base", source, "--json", *flags).log
        by_eval = json.loads(log[log.rindex("{") :])
        share = ours["qdequant"] / theirs["llama-quantize"]
        table.rows.append({"size of": mix, **ours, "by eval": by_eval["kl"], **theirs, "ours / its": share})
    return table
