"""Each slot's tokens on the device, so that a step need not wait for the host to see those of the step before."""

import numpy as np

from qdequant.device import Array
from qdequant.kvcache.model_cache import MAX_DRAFTS
from qdequant.models.engine.request import TokenArray
from qdequant.models.layers.delta_rule import ENTRY, Entries
from qdequant.models.layers.kernels import KernelFile, Kernels
from qdequant.sizes import ceil_div
from qdequant.structs import Struct, pointer

PENDING = -1
"""What stands among a step's tokens for one that only the device knows, until `fill_in` replaces it."""
MAX_UNSEEN = 2 * MAX_DRAFTS + 1
"""The most tokens before a row that the host does not know: those of the step before, and this one's drafts."""
SMALLEST_SIZE = 32

HISTORY = Struct(
    "History",
    tokens=pointer("int"),  # a ring for each slot, in which drafts follow the latest token
    positions=pointer("int"),  # of each slot's latest token
    size=np.int32,  # of a ring, a power of two
)
_PARAMETERS = Struct(
    "FillParameters",
    history=HISTORY,
    entries=pointer("Entry"),
    tokens=pointer("int"),
    decodes=np.uint32,
    vocab_size=np.uint32,
)
_THREADS = 128


class History:
    def __init__(self, kernels: Kernels, vocab_size: int, num_slots: int, size: int = SMALLEST_SIZE) -> None:
        self._memory, self._vocab_size = kernels.backend.memory, vocab_size
        self.num_slots, self.size = num_slots, size
        self._tokens = self._memory.allocate((num_slots, size), np.int32)
        self.fields = self._tokens, self._memory.allocate((num_slots,), np.int32), size
        """Those of `HISTORY`."""
        file = KernelFile("sample/fill_in.cu", {"THREADS": _THREADS, "PENDING": PENDING}, (HISTORY, ENTRY, _PARAMETERS))
        self._fill_in = kernels.kernel(file, "fill_in_tokens", _THREADS)

    def write(self, slot: int, tokens: TokenArray) -> None:
        """Gives the slot as many of a sequence's last tokens as it holds.

        The smallest ring keeps nothing of other sequences, which would stand for drafts to come and sway the rounding.
        """
        last = np.frombuffer(tokens[-self.size :], np.int32)
        ring = np.zeros(max(len(last), SMALLEST_SIZE), np.int32)
        ring[: len(last)] = np.roll(last, len(tokens)) if len(tokens) > self.size else last
        self._memory.write(self._tokens[slot, : len(ring)], ring)

    def fill_in(self, tokens: Array, entries: Entries) -> None:
        """Gives the decoding entries their drafts, and those that begin with `PENDING` that token and their start."""
        if decodes := entries.num_decodes:
            arrays = {"history": self.fields, "entries": entries.table, "tokens": tokens}
            self._fill_in((ceil_div(decodes, _THREADS), 1, 1), **arrays, decodes=decodes, vocab_size=self._vocab_size)
