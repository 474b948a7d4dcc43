"""The `Model` class: checks every call, and turns it into jobs for the engine."""

import functools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from qdequant.arguments import flag, integer
from qdequant.device import AMPERE, Array, get_backend
from qdequant.dtypes import FLOAT32
from qdequant.files import GGUFFile
from qdequant.files.gguf_file import model_of
from qdequant.models.decoder import Decoder
from qdequant.models.engine import Engine
from qdequant.models.jobs import Job, Order, with_prefixes
from qdequant.models.sampling import NOT_FINITE, Sampling
from qdequant.models.seats import Seats
from qdequant.models.settings import Settings
from qdequant.models.spellings import respell
from qdequant.models.text import Text, stop_tokens

_MAX_CAPACITY, _MAX_SEQUENCES = 2**22, 2**14

Tokens = Sequence[int] | npt.NDArray[np.integer[Any]]


class Model:
    """A language model from a GGUF file, on the current GPU. Use it from one thread at a time.

    Args:
        path: A GGUF file, any shard of a split model, or an open `GGUFFile`.
        capacity: Positions over all sequences. By default the model's context length, but at most 32,768.
        max_sequences: How many sequences may run together.
        k_bits, v_bits: The widths of the K/V cache: 2 to 8, or 16.
        progress: Whether to show a progress bar on stderr while the weights load.

    Raises:
        NotImplementedError: The file has an architecture, a tensor or a setting that would be computed wrongly.
        MemoryError: The weights and the cache do not fit.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | GGUFFile,
        *,
        capacity: int | None = None,
        max_sequences: int = 16,
        k_bits: npt.ArrayLike = 8,
        v_bits: npt.ArrayLike = 8,
        progress: bool = False,
    ) -> None:
        stored, progress = model_of(path), flag(progress, "progress")
        metadata, stored = respell(stored)
        settings = Settings(metadata)
        self._context, seat_count = settings.context, integer(max_sequences, "max_sequences", 1, _MAX_SEQUENCES)
        self._capacity = integer(
            settings.usual_capacity if capacity is None else capacity, "capacity", 1, _MAX_CAPACITY
        )
        self._backend = backend = get_backend()
        backend.driver.properties().require(AMPERE, "Model")
        with backend.driver.scope(None):
            try:  # before the weights, which take far longer to find that they do not fit
                seats = Seats(backend, settings, self._capacity, seat_count, k_bits=k_bits, v_bits=v_bits)
            except MemoryError as error:
                sizes = f"capacity={self._capacity} and max_sequences={seat_count}"
                raise MemoryError(f"{stored.path}: the cache does not fit with {sizes}: {error}") from None
            try:
                decoder = Decoder(backend, settings, stored, progress)
            except MemoryError as error:
                cache = f"{seats.nbytes:,} bytes, which a smaller capacity or max_sequences would lessen"
                raise MemoryError(f"{error}. The cache took {cache}") from None
            self._engine, self._vocabulary = Engine(backend, decoder, seats), decoder.vocabulary
        stored.metadata.detach()
        self._metadata, self._text = stored.metadata, Text(stored.metadata)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Model cannot be copied or pickled; make another from its file")

    def logits(self, tokens: Tokens) -> Array:
        """What follows each of one fresh sequence's tokens: (len(tokens), vocabulary) in float32, on the device."""
        ids = self._checked_ids(tokens, "tokens")
        self._check_length(len(ids), "tokens", spare=0)
        with self._engine.scope():
            logits = self._backend.memory.allocate((len(ids), self._vocabulary), FLOAT32)
        job = Job(ids, logits=logits, is_over=not ids)
        with self._engine.running([job]) as call:
            while not job.is_over:
                self._engine.advance(call)
        return logits

    def generate(
        self,
        prompts: Iterable[str | Tokens],
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Iterable[int] | None = None,
    ) -> Generator[tuple[int, int], None, None]:
        """Gives each new token as it comes, after its prompt's index. Dropping the iterator frees the sequences.

        Args:
            prompts: Texts or lists of token ids. Those that do not fit beside the others wait their turn.
            max_tokens: The most for each prompt. A sequence also ends when it fills the context or the capacity.
            temperature: Divides the logits. At 0 the likeliest token is taken.
            top_k: Keeps so many of the likeliest tokens.
            top_p: Of those, keeps the fewest that have this share of the probability.
            seed: Makes the draws repeatable.
            stop: Ids that end a sequence and are not given. By default the file's ends of text and of turn.
        """
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise TypeError(f"prompts must be a list of texts or of lists of ids, found {type(prompts).__name__}")
        most = self._context if max_tokens is None else integer(max_tokens, "max_tokens", 0)
        ends = self._usual_stops if stop is None else frozenset(self._checked_ids(stop, "stop"))
        order, jobs = Order(Sampling.checked(temperature, top_k, top_p, seed), ends), []
        for index, prompt in enumerate(prompts):
            ids = self._checked_ids(self.encode(prompt) if isinstance(prompt, str) else prompt, f"prompt {index}")
            if not ids:
                raise ValueError(f"prompt {index} must have a token, found none")
            self._check_length(len(ids), f"prompt {index}", spare=1)
            jobs.append(Job(ids, order, index, len(ids), longest=min(len(ids) + most, self._context, self._capacity)))
        return self._generate(with_prefixes(jobs if most else []))

    def encode(self, text: str) -> list[int]:
        """With a start token if the file asks for one. Special tokens that are written out become their ids."""
        return self._text.encode(text)

    def decode(self, tokens: Iterable[int]) -> str:
        return self._text.decode(tokens)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The prompt for the assistant's next turn, by the file's template. Special tokens in a message stay text."""
        return self._text.chat_prompt(messages)

    @functools.cached_property
    def _usual_stops(self) -> frozenset[int]:
        """Finding them takes a pass over the vocabulary."""
        return stop_tokens(self._metadata)

    def _generate(self, jobs: list[Job]) -> Generator[tuple[int, int], None, None]:
        with self._engine.running(jobs) as call:
            for job in jobs:
                while call.news or not job.is_over:
                    if call.news:
                        yield from _new_tokens(call.news.popleft())
                    else:
                        self._engine.advance(call)

    def _checked_ids(self, tokens: Any, name: str) -> list[int]:
        tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
            raise TypeError(f"{name} must be a list of token ids, found {type(tokens).__name__}")
        ids = list(tokens)
        if set(map(type, ids)) - {int} or min(ids, default=0) < 0 or max(ids, default=0) >= self._vocabulary:
            return [integer(token, f"a token id of {name}", 0, self._vocabulary - 1) for token in ids]
        return ids

    def _check_length(self, length: int, name: str, spare: int) -> None:
        for limit, what in (self._context, "context length"), (self._capacity, "capacity"):
            if length + spare > limit:
                raise ValueError(
                    f"{name} must have at most {limit - spare} tokens for the model's {what} of {limit}, found {length}"
                )


def _new_tokens(job: Job) -> Iterator[tuple[int, int]]:
    for token in job.tokens[job.given : job.given + 1]:
        if token == NOT_FINITE:
            raise FloatingPointError(
                f"the logits of prompt {job.index} are not finite: the file has such weights, "
                "or its queries, keys or values pass float16's range"
            )
        job.given += 1
        yield job.index, token
