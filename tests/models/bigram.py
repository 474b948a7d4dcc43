"""A model whose logits are a table's row for the last token, so that a test knows every reply in advance."""

import contextlib
from unittest import mock

import numpy as np
from gguf import TokenType

import qdequant
from qdequant.models.layers.decoder import Decoder
from tests.models import samples
from tests.support import ON_GPU

START, END, TURN_END = range(3)
_CONTROLS = ["<s>", "</s>", "<|im_end|>"]
_PIECES = ["<0xC3>", "<0xA9>", "▁", "ab", *"abcdefghijklmnopqrstuvwxyz", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ", *"01234"]
TEXTS = _CONTROLS + _PIECES
SIZE = len(TEXTS)
CONTEXT = 2**17
"""So long that a reply without a limit outlasts any test."""

VOCABULARY = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": TEXTS,
    "tokenizer.ggml.token_type": [int(TokenType.CONTROL if t in _CONTROLS else TokenType.NORMAL) for t in TEXTS],
    "tokenizer.ggml.bos_token_id": START,
    "tokenizer.ggml.eos_token_id": END,
    "tokenizer.ggml.add_space_prefix": False,
}


def ids(text):
    """Each character's own token."""
    return [TEXTS.index(character) for character in text]


def _table():
    """The likeliest tokens spell "cdéfg" and the end, "xyz" and the turn's end, or repeat "ABC" or "Q" for ever."""
    table = np.random.default_rng(0).permuted(np.tile(np.arange(SIZE) / 16 - 2, (SIZE, 1)), axis=1)
    accent = [TEXTS.index("<0xC3>"), TEXTS.index("<0xA9>")]
    for chain in [*ids("cd"), *accent, *ids("fg"), END, *ids("xyz"), TURN_END, *ids("A")], ids("ABCA"), ids("PQQ"):
        table[chain[:-1], chain[1:]] = 2.5
    return table


TABLE = _table()
"""Float16 holds its values exactly, and no row has a tie."""


def generated(model, prompts, **options):
    found = [[] for _ in prompts]
    for index, token in model.generate(prompts, **options):
        found[index].append(token)
    return found


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def open_bigram(path, metadata=VOCABULARY, table=TABLE, spoiled=(), **options):
    """The logits after a spoiled token are NaN. The layers add nothing, so the emulator is spared them."""
    tensors = {name: 0 * values for name, values in samples.SAMPLES["llama"].tensors().items() if "blk." in name}
    tensors |= {"token_embd.weight": np.eye(SIZE), "output_norm.weight": np.ones(SIZE), "output.weight": table.T / 8}
    tensors["token_embd.weight"][list(spoiled)] = np.nan
    settings = {"llama.context_length": CONTEXT, "llama.attention.layer_norm_rms_epsilon": 1e-12}
    tensors = {name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()}
    samples.write("llama", path, metadata=settings | metadata, tensors=tensors)
    without_layers = mock.patch("qdequant.models.arch.llama.Decoder", lambda loader, blocks: Decoder(loader, []))
    with contextlib.nullcontext() if ON_GPU else without_layers:
        return qdequant.Model(path, **{"capacity": CONTEXT, "k_bits": 16, "v_bits": 16} | options)
