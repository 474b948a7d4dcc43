"""Draws tokens on the device."""

import secrets
from typing import NamedTuple

import numpy as np

from qdequant.arguments import integer, real
from qdequant.device import Array, Backend
from qdequant.models.kernels import ModelKernel, Source
from qdequant.ptx import LANES
from qdequant.sizes import ceil_div, round_up
from qdequant.structs import Struct, pointer

NOT_FINITE = -1
"""What is drawn from logits that hold a NaN, or whose largest is infinite."""
NO_SEAT = -1

# How to draw from one row of logits. The first four are a `Sampling`.
DRAW = Struct(
    "Draw",
    seed=np.uint64,
    sharpness=np.float32,
    top_k=np.uint32,
    top_p=np.float32,
    prompt=np.uint32,
    position=np.uint32,
    seat=np.int32,
)
_INTEGERS = pointer("int")
_SAMPLE = Struct(
    "SampleParameters", logits=pointer("const float"), draws=pointer("const Draw"), drawn=_INTEGERS, latest=_INTEGERS
)
_FILL = Struct("FillParameters", tokens=_INTEGERS, latest=_INTEGERS, rows=np.uint32)

_MOST_THREADS, _LEAST_THREAD_LOGITS = 1024, 4
_COLDEST, _HOTTEST = 1e-30, 1e30
_ALL_TOKENS = 2**32 - 1


class Sampling(NamedTuple):
    seed: int = 0
    sharpness: float = 0
    """1 / temperature, or 0 for the likeliest token."""
    top_k: int = _ALL_TOKENS
    top_p: float = 1

    @classmethod
    def checked(cls, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> "Sampling":
        temperature = real(temperature, "temperature", 0, _HOTTEST)
        return cls(
            secrets.randbits(64) if seed is None else integer(seed, "seed", 0, 2**64 - 1),
            1 / temperature if temperature >= _COLDEST else 0,
            _ALL_TOKENS if top_k is None else min(integer(top_k, "top_k", 1), _ALL_TOKENS),
            1 if top_p is None else real(top_p, "top_p", 0, 1),
        )


class Sampler:
    """Keeps each seat's latest token on the device, so that the next step need not wait for the host to see it."""

    def __init__(self, backend: Backend, vocabulary: int, seats: int) -> None:
        self._threads = min(round_up(ceil_div(vocabulary, _LEAST_THREAD_LOGITS), LANES), _MOST_THREADS)
        constants = {"VOCABULARY": vocabulary, "THREADS": self._threads, "NOT_FINITE": NOT_FINITE}
        source = Source(backend, "sample.cu", constants, DRAW, _SAMPLE, _FILL)
        self._sample = ModelKernel(source, "sample", _SAMPLE, self._threads)
        self._fill = ModelKernel(source, "fill_in_tokens", _FILL, self._threads)
        self._latest = backend.memory.allocate((seats,), np.int32)

    def draw(self, logits: Array, draws: Array, out: Array) -> None:
        self._sample((len(logits), 1, 1), logits=logits, draws=draws, drawn=out, latest=self._latest)

    def fill_in(self, tokens: Array) -> None:
        """Replaces each `latest_of(seat)`."""
        self._fill((ceil_div(len(tokens), self._threads), 1, 1), tokens=tokens, latest=self._latest, rows=len(tokens))


def latest_of(seat: int) -> int:
    return ~seat
