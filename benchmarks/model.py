"""A model on real text: its perplexity, and what each cache setting costs in accuracy."""

import functools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import qdequant
from benchmarks.report import Options, Table
from qdequant import GGUFFile
from qdequant.device import Array, get_backend
from qdequant.files.gguf_file import model_of
from qdequant.models.decoder import Decoder
from qdequant.models.jobs import Job
from qdequant.models.runner import Runner
from qdequant.models.seats import PAGE_SIZE, Seats
from qdequant.models.settings import Settings
from qdequant.models.spellings import respell
from qdequant.models.steps import Share
from qdequant.models.text import Text

xp = qdequant.array_module()

STEP = 32
"""Positions that a sequence gains in a step. They share the ring's boundary, which makes the KL a little high."""
TEXT_CHUNKS, TEXT_CHUNK_LENGTH = 2, 2048


class Setting(NamedTuple):
    k_bits: int
    v_bits: int
    recent: int = 128
    rotate: bool = True
    center: bool | None = None


class Scorer:
    """The parts of a `Model`, since that takes only a cache's widths, and lets a prompt see its own rows exactly."""

    def __init__(self, file: GGUFFile) -> None:
        metadata, stored = respell(model_of(file))
        self._backend, self.settings = get_backend(), Settings(metadata)
        self._decoder = Decoder(self._backend, self.settings, stored, progress=False)

    def logits(self, setting: Setting, chunks: list[list[int]]) -> Array:
        length, seats = len(chunks[0]), self._seats(setting, sum(map(len, chunks)), len(chunks))
        runner = Runner(self._backend, self._decoder, seats, has_exact_prompts=False)
        logits = xp.empty((len(chunks), length, self._decoder.vocabulary), xp.float32)
        seated = {Job(chunk, logits=own): seats.take() for chunk, own in zip(chunks, logits, strict=True)}
        for start in range(0, length, STEP):
            runner.run([Share(job, seat, start, STEP, draws=False) for job, seat in seated.items()])
        return logits

    def sizes(self, setting: Setting) -> tuple[int, int]:
        """The bytes of a position in all layers, and those of a sequence's rings and openings."""
        one, two = (self._seats(setting, pages * PAGE_SIZE, 1).nbytes for pages in (1, 2))
        return (two - one) // PAGE_SIZE, 2 * one - two

    def _seats(self, setting: Setting, capacity: int, count: int) -> Seats:
        return Seats(self._backend, self.settings, capacity, count, **setting._asdict())


REFERENCE = Setting(16, 16)
SETTINGS = (
    REFERENCE,
    *(Setting(bits, bits) for bits in (8, 6, 5, 4, 3, 2)),
    Setting(8, 4),
    Setting(4, 8),
    *(Setting(bits, bits, center=False) for bits in (4, 3, 2)),
    Setting(4, 4, recent=0),
    Setting(4, 4, rotate=False),
    Setting(4, 4, recent=0, rotate=False),
)


def run(options: Options) -> list[Table]:
    assert options.model is not None
    file = qdequant.open(options.model)
    text = _read_tokens(options, file)
    chunks: list[list[int]] = text["chunks"]
    lengths = {len(chunk) for chunk in chunks}
    if len(lengths) != 1 or (length := min(lengths)) % STEP or not length:
        raise ValueError(f"chunks must have one length, a multiple of {STEP}, found {sorted(lengths)}")
    model = Scorer(file)
    if length > model.settings.context:
        raise ValueError(f"chunks must fit the model's context of {model.settings.context}, found {length}")
    with ThreadPoolExecutor(len(SETTINGS)) as threads:  # NVRTC takes seconds for each cache, and releases the GIL
        list(threads.map(functools.partial(model.logits, chunks=[chunk[:STEP] for chunk in chunks]), SETTINGS))

    reference = log_probabilities(model, REFERENCE, chunks)
    ours, theirs = perplexity(reference, chunks), text.get("perplexity_f16_cache")
    comparison = Table(
        "perplexity",
        f"Perplexity of {options.model.name} with a 16-bit cache, over the second halves of {len(chunks)} chunks of "
        f"{length:,} tokens.",
        [
            {
                "qdequant": f"{ours:.3f}",
                "llama.cpp": theirs and f"{theirs:.3f}",
                "% difference": theirs and 100 * (ours / theirs - 1),
            }
        ],
    )
    settings = Table(
        "settings",
        f"Each cache setting, fed {STEP} positions a step: mean KL divergence from the 16-bit cache, in nats.",
    )
    their_kl = text.get("mean_kl_against_f16_cache", {})
    for setting in SETTINGS:
        found = reference if setting == REFERENCE else log_probabilities(model, setting, chunks)
        position_bytes, slot_bytes = model.sizes(setting)
        settings.rows.append(
            {
                **setting._asdict(),
                "center": "default" if setting.center is None else setting.center,
                "bytes per position": position_bytes,
                "KB per sequence": slot_bytes / 1e3,
                "perplexity": perplexity(found, chunks),
                "KL": mean_kl(reference, found),
                "llama.cpp KL": their_kl.get(f"q{setting.k_bits}_0") if setting.k_bits == setting.v_bits else None,
            }
        )
    return [comparison, settings]


def _read_tokens(options: Options, file: GGUFFile) -> dict[str, Any]:
    if options.tokens is not None:
        return dict(json.loads(options.tokens.read_text(encoding="utf-8")))
    assert options.text is not None
    return {"chunks": cut_text(Text(file.metadata), options.text.read_text(encoding="utf-8"))}


def cut_text(tokenizer: Text, text: str, length: int = TEXT_CHUNK_LENGTH) -> list[list[int]]:
    """The first chunks. Where the model has a start token, it takes the place of each one's first."""
    ids, start = tokenizer.encode(text), tokenizer.encode("")
    if len(ids) < TEXT_CHUNKS * length:
        raise ValueError(f"the text must have at least {TEXT_CHUNKS * length} tokens, found {len(ids)}")
    return [start + ids[i * length + len(start) : (i + 1) * length] for i in range(TEXT_CHUNKS)]


def log_probabilities(model: Scorer, setting: Setting, chunks: list[list[int]]) -> Array:
    """(chunks, scored, vocabulary). As in llama-perplexity, the first half of a chunk is only context."""
    scored = xp.ascontiguousarray(model.logits(setting, chunks)[:, len(chunks[0]) // 2 : -1])
    scored -= scored.max(axis=-1, keepdims=True)
    return scored - xp.log(xp.exp(scored).sum(axis=-1, keepdims=True))


def perplexity(predictions: Array, chunks: list[list[int]]) -> float:
    following = xp.asarray(chunks)[:, -predictions.shape[1] :, None]
    return math.exp(-float(xp.take_along_axis(predictions, following, axis=-1).mean()))


def mean_kl(reference: Array, found: Array) -> float:
    return float((xp.exp(reference) * (reference - found)).sum(axis=-1).mean())
