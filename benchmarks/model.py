"""The example's model on real text: perplexity, what each cache setting costs in accuracy, and decoding speed."""

import itertools
import json
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent / "docs" / "examples"))

import qdequant
from benchmarks.report import Options, Table
from generate import Tokenizer
from llama import Array, Graph, Llama, generate, plan, xp
from qdequant import GGUFFile, KVCache

STEP = 32
"""Positions that a sequence gains in a step. They share the ring's boundary, which makes the KL a little high."""
DECODED_TOKENS = 128
PAGE_SIZE = 256
TEXT_CHUNKS, TEXT_CHUNK_LENGTH = 2, 2048


class Setting(NamedTuple):
    k_bits: int
    v_bits: int
    recent: int = 128
    rotate: bool = True
    center: bool | None = None

    def cache(self, model: Llama, length: int, sequences: int = 1) -> KVCache:
        return model.new_cache(
            capacity=sequences * math.ceil(length / PAGE_SIZE) * PAGE_SIZE,
            max_sequences=sequences,
            page_size=PAGE_SIZE,
            **self._asdict(),
        )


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
    model = Llama(file)
    if length > model.context_length:
        raise ValueError(f"chunks must fit the model's context of {model.context_length}, found {length}")
    with ThreadPoolExecutor(len(SETTINGS)) as threads:
        list(threads.map(_compile, itertools.repeat(model), SETTINGS))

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
        f"Each cache setting, fed {STEP} positions a step: mean KL divergence from the 16-bit cache, in nats, and "
        f"greedy decoding of one sequence after {length // 2:,} positions.",
    )
    their_kl = text.get("mean_kl_against_f16_cache", {})
    for setting in SETTINGS:
        found = reference if setting == REFERENCE else log_probabilities(model, setting, chunks)
        position_bytes, slot_bytes = _sizes(model, setting)
        settings.rows.append(
            {
                **setting._asdict(),
                "center": "default" if setting.center is None else setting.center,
                "bytes per position": position_bytes,
                "KB per sequence": slot_bytes / 1e3,
                "perplexity": perplexity(found, chunks),
                "KL": mean_kl(reference, found),
                "llama.cpp KL": their_kl.get(f"q{setting.k_bits}_0") if setting.k_bits == setting.v_bits else None,
                "tokens/s": _tokens_per_second(model, setting, chunks[0][: length // 2]),
            }
        )
    return [comparison, settings]


def _read_tokens(options: Options, file: GGUFFile) -> dict[str, Any]:
    if options.tokens is not None:
        return dict(json.loads(options.tokens.read_text(encoding="utf-8")))
    assert options.text is not None
    return {"chunks": cut_text(Tokenizer(file.metadata), options.text.read_text(encoding="utf-8"))}


def cut_text(tokenizer: Tokenizer, text: str, length: int = TEXT_CHUNK_LENGTH) -> list[list[int]]:
    """The first chunks. Where the model has a start token, it takes the place of each one's first."""
    ids, start = tokenizer.encode(text), tokenizer.start
    if len(ids) < TEXT_CHUNKS * length:
        raise ValueError(f"the text must have at least {TEXT_CHUNKS * length} tokens, found {len(ids)}")
    return [start + ids[i * length + len(start) : (i + 1) * length] for i in range(TEXT_CHUNKS)]


def _compile(model: Llama, setting: Setting) -> None:
    """Uses the kernels for prompts and for decoding once. NVRTC takes seconds for each, and releases the GIL."""
    cache = setting.cache(model, STEP, sequences=2)
    cache.plan({cache.new_sequence(): STEP, cache.new_sequence(): 1})
    q, kv = (xp.zeros((STEP + 1, heads, model.head_dim), xp.float32) for heads in (model.num_heads, model.num_kv_heads))
    cache.append(0, kv, kv)
    cache.attend(0, q)


def log_probabilities(model: Llama, setting: Setting, chunks: list[list[int]]) -> Array:
    """(chunks, scored, vocabulary). As in llama-perplexity, the first half of a chunk is only context."""
    length = len(chunks[0])
    cache = setting.cache(model, length, len(chunks))
    texts = {cache.new_sequence(): chunk for chunk in chunks}
    graph = Graph(model, cache)
    logits = xp.empty((len(chunks), length, model.output.shape[0]), xp.float32)
    for start in range(0, length, STEP):
        inputs = plan(cache, {seq: chunk[start : start + STEP] for seq, chunk in texts.items()})
        logits[:, start : start + STEP] = graph.forward(inputs).reshape(len(chunks), STEP, -1)
    scored = xp.ascontiguousarray(logits[:, length // 2 : -1])
    scored -= scored.max(axis=-1, keepdims=True)
    return scored - xp.log(xp.exp(scored).sum(axis=-1, keepdims=True))


def perplexity(predictions: Array, chunks: list[list[int]]) -> float:
    following = xp.asarray(chunks)[:, -predictions.shape[1] :, None]
    return math.exp(-float(xp.take_along_axis(predictions, following, axis=-1).mean()))


def mean_kl(reference: Array, found: Array) -> float:
    return float((xp.exp(reference) * (reference - found)).sum(axis=-1).mean())


def _sizes(model: Llama, setting: Setting) -> tuple[int, int]:
    """The bytes of a position in all layers, and those of a sequence's rings and openings."""
    one, two = (setting.cache(model, pages * PAGE_SIZE).nbytes for pages in (1, 2))
    return (two - one) // PAGE_SIZE, 2 * one - two


def _tokens_per_second(model: Llama, setting: Setting, prompt: list[int]) -> float:
    """By the host's clock, with each step's plan, upload and choice of a token."""
    tokens = generate(Graph(model, setting.cache(model, len(prompt) + DECODED_TOKENS)), prompt)
    next(tokens)  # reads the prompt and captures the graph
    start = time.perf_counter()
    for _ in range(DECODED_TOKENS):
        next(tokens)
    return DECODED_TOKENS / (time.perf_counter() - start)
