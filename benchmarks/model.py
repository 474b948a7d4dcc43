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
from qdequant.models.building import build_decoder, read_config
from qdequant.models.engine.batch import batch_of
from qdequant.models.engine.history import History
from qdequant.models.engine.request import Call, EngineRequest, SamplingParams, ScheduledRequest, token_array
from qdequant.models.engine.runner import Runner
from qdequant.models.engine.sampler import Sampler
from qdequant.models.engine.shapes import Shapes
from qdequant.models.engine.state import PAGE_SIZE, StateStore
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
        self._backend, (self.config, stored) = get_backend(), read_config(model_of(file))
        self._decoder, self._loader = build_decoder(self._backend, self.config, stored)
        self._loader.weights.upload(self._backend, progress=False)

    def logits(self, setting: Setting, chunks: list[list[int]]) -> Array:
        count, length, vocab_size = len(chunks), len(chunks[0]), self._decoder.vocab_size
        state, kernels = self._state(setting, count * length, count), self._loader.kernels
        sampler = Sampler(kernels, vocab_size, History(kernels, vocab_size, count))
        runner = Runner(self._backend, self._decoder, sampler, state, Shapes(count, count * STEP))
        runner.inputs.sees_own_rows = False
        logits, requests = xp.empty((count, length, vocab_size), xp.float32), []
        for slot, chunk in enumerate(chunks):
            requests.append(EngineRequest(token_array(chunk), SamplingParams(), 0, length, Call(), slot=slot))
            state.start(slot)
        for start in range(0, length, STEP):
            hidden = runner.forward(batch_of([ScheduledRequest(request, start, STEP, 0) for request in requests]))
            for slot in range(count):
                runner.write_logits(hidden, slot * STEP, logits[slot, start : start + STEP])
        return logits

    def sizes(self, setting: Setting) -> tuple[int, int]:
        """The bytes of a position in all layers, and those of a sequence's rings and sink tokens."""
        one, two = (self._state(setting, pages * PAGE_SIZE, 1).nbytes for pages in (1, 2))
        return (two - one) // PAGE_SIZE, 2 * one - two

    def _state(self, setting: Setting, capacity: int, num_slots: int) -> StateStore:
        return StateStore(self._backend, self._loader.states, capacity, num_slots, 0, **setting._asdict())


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
    if length > model.config.context_length:
        raise ValueError(f"chunks must fit the model's context of {model.config.context_length}, found {length}")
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
