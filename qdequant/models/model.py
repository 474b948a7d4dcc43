"""The `Model` class: checks every call, and turns it into requests for the engine's thread."""

import contextlib
import functools
import os
import queue
import weakref
import zlib
from collections.abc import Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, NoReturn, Self, Unpack

import numpy as np
import numpy.typing as npt

from qdequant.arguments import check_choice, flag, integer
from qdequant.device import AMPERE, Array, get_backend
from qdequant.dtypes import FLOAT32
from qdequant.files import GGUFFile
from qdequant.files.gguf_file import model_of
from qdequant.files.progress import progress_bar
from qdequant.models.building import read_config
from qdequant.models.checkpoint.sampling_defaults import suppressed_tokens, with_file_defaults
from qdequant.models.completion import Completion
from qdequant.models.engine.request import Call, EngineRequest, Output, SamplingParams, token_array
from qdequant.models.engine.stats import EngineStats
from qdequant.models.engine.worker import Listener, Worker
from qdequant.models.layers.precision import PROMPT_PRECISIONS, PromptPrecision
from qdequant.models.loader import Setup, load_engine
from qdequant.models.options import (
    AdapterOption,
    ChatOptions,
    ChatPromptOptions,
    Options,
    check_names,
    checked_adapter,
    checked_ids,
    checked_params,
    checked_stops,
)
from qdequant.models.prompts import Prompt, Prompts, Tokens, named
from qdequant.models.reply import Reply
from qdequant.models.request import Request
from qdequant.models.sizing import MAX_CAPACITY, Limits
from qdequant.models.speculation import Speculate, Speculation, checked_kind
from qdequant.models.text import Text
from qdequant.models.text.reply_grammar import reply_grammar
from qdequant.models.text.reply_parser import ReplyFormat, ReplyParser

_MAX_SEQUENCES = 2**14
_SCORING = SamplingParams(logprobs=0)
_SECONDS_TO_END = 5
"""How long a dropped model waits for its engine. The collector may run in a thread that the engine is waiting for."""

Messages = Sequence[Mapping[str, Any]]


class Model:
    """A language model from a GGUF file, on the current GPU. Any number of threads may use it at once.

    Args:
        path: A GGUF file, any shard of a split model, or an open `GGUFFile`.
        capacity: Positions over all sequences. By default the model's context length, but at most 32,768.
            "auto" takes the GPU's free memory, but for room for a desktop.
        max_sequences: How many sequences may run together. By default 32, or 16 where more would cost much memory.
            "auto" is up to 128, as the free memory allows, and is the default beside an "auto" capacity.
        k_bits, v_bits: The widths of the K/V cache: 2 to 8, or 16.
        prefix_cache: Whether a prompt may start from what earlier requests computed. If not, the same call gives the
            same bits.
        chat_template: A template's text, in place of the file's.
        speculate: What drafts tokens for the model to verify, which changes none of them: "draft", "mtp" for the file's
            block for multi-token prediction, "ngram" for a request's own text, or None. "auto" takes the first of those
            that there is, and drafts only while that pays.
        draft: A smaller model with the same vocabulary, or this one's MTP block in a file of its own.
        expert_cache: The bytes of GPU memory that cache a sparse model's experts, which then stay on the host. By
            default they do so only if the model would not fit, and the cache gets the memory that is left.
        prompt_precision: What multiplies the rows of long prompts: "int8", "float16", or "auto" for 8 bits only where
            they were measured to do no harm. `logits` and `score` take 8 bits only if those are named.
        adapter: A LoRA in llama.cpp's GGUF form, or a pair of that and its scale, which is otherwise 1.
        progress: Whether to show progress bars on stderr while the weights load and the kernels compile.

    Raises:
        NotImplementedError: The file has an architecture, a tensor or a setting that would be computed wrongly.
        MemoryError: The weights and the cache do not fit.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | GGUFFile,
        *,
        capacity: int | Literal["auto"] | None = None,
        max_sequences: int | Literal["auto"] | None = None,
        k_bits: npt.ArrayLike = 8,
        v_bits: npt.ArrayLike = 8,
        prefix_cache: bool = True,
        chat_template: str | None = None,
        speculate: Speculate | None = "auto",
        draft: str | os.PathLike[str] | GGUFFile | None = None,
        expert_cache: int | None = None,
        prompt_precision: PromptPrecision = "auto",
        adapter: AdapterOption | None = None,
        progress: bool = False,
    ) -> None:
        check_choice(prompt_precision, "prompt_precision", PROMPT_PRECISIONS)
        expert_cache = None if expert_cache is None else integer(expert_cache, "expert_cache", 0)
        kind = checked_kind(speculate, has_draft=draft is not None)
        (config, stored), progress = read_config(as_written := model_of(path)), flag(progress, "progress")
        lora = checked_adapter(adapter, as_written)
        self._context_length = config.context_length
        limits = Limits(
            _size(config.default_capacity if capacity is None else capacity, "capacity", MAX_CAPACITY),
            None if max_sequences is None else _size(max_sequences, "max_sequences", _MAX_SEQUENCES),
            flag(prefix_cache, "prefix_cache"),
        )
        self._metadata, self._text = stored.metadata, Text(stored.metadata, chat_template)
        if chat_template is not None:
            self._text.check(chat=True)
        self._backend = backend = get_backend()
        backend.driver.properties().require(AMPERE, "Model")
        with backend.driver.scope(None):
            self._refuse_capture()
            self._anchor: Array = backend.memory.allocate((1,), np.uint8)  # tells a call's scope the model's GPU
            stream = backend.driver.new_stream()
            cache_bits = {"k_bits": k_bits, "v_bits": v_bits}
            setup = Setup(
                backend, config, stored, limits, cache_bits, stream, progress, prompt_precision, expert_cache, lora
            )
            stored_draft = model_of(draft) if kind and draft is not None else None
            engine, self._vocab_size, self._sizes = load_engine(setup, Speculation(kind, stored_draft))
            self._suppressed = suppressed_tokens(stored.metadata, self._vocab_size)
            stored.metadata.detach()
            self._worker = Worker(backend, engine, stream)
        self._prompts = Prompts(self._text, self._vocab_size, self._context_length, self.capacity)
        self._grammars = self._text.grammars(self._vocab_size)
        weakref.finalize(self, self._worker.close, _SECONDS_TO_END)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Model cannot be copied or pickled; make another from its file")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels all requests and frees the GPU's memory. Only the calls for text work afterwards."""
        self._worker.close()
        self._anchor = None

    @property
    def context_length(self) -> int:
        return self._context_length

    @property
    def capacity(self) -> int:
        return self._sizes.capacity

    @property
    def max_sequences(self) -> int:
        return self._sizes.num_slots

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    @property
    def stop_tokens(self) -> frozenset[int]:
        """The ids at which a reply ends by default: the file's ends of text and of turn."""
        return self._text.stop_tokens

    @property
    def stats(self) -> EngineStats:
        """The engine's counts of requests and pages, as of its last step."""
        return self._worker.stats

    @property
    def failure(self) -> Future[BaseException]:
        """Gets the error as its result if the GPU fails for good. A model that is closed never sets it."""
        return self._worker.failure

    def prepare_text(self) -> None:
        """Builds now the tables that the first text and the first grammar would wait for, and hold others up with."""
        self._text.encode(" ")
        self._grammars.prepare()

    def submit(self, prompt: Prompt, **options: Unpack[Options]) -> Request:
        """Starts a reply to a text or a list of ids, and returns at once. docs/models.md lists the options."""
        check_names(options, Options)
        (request,) = self._submit({"prompt": prompt}, options)
        return request

    def submit_all(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Request]:
        """Starts a reply to each prompt, and returns at once. Under one seed, each draws differently."""
        check_names(options, Options)
        return self._submit(named(prompts), options)

    def complete(
        self, prompts: Iterable[Prompt], *, progress: bool = False, **options: Unpack[Options]
    ) -> list[Completion]:
        """The replies to all the prompts, in their order. It takes the options of `submit`."""
        progress, completions = flag(progress, "progress"), []
        requests = self.submit_all(prompts, **options)
        try:
            with progress_bar("complete", len(requests), progress, unit="prompt") as advance:
                for request in requests:
                    completions.append(request.result())
                    advance(1)
        finally:
            for request in reversed(requests):  # the waiting ones first, or they would start in the others' place
                request.cancel()
        return completions

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Completion:
        """The assistant's next turn, as reasoning, answer and calls. docs/chat.md lists the options."""
        request = self.submit_chat(messages, **options)
        try:
            return request.result()
        finally:
            request.cancel()

    def submit_chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Request:
        """As `chat`, but returns at once. The deltas also have `reasoning` and `tool_calls`."""
        (request,) = self.submit_chat_choices(messages, 1, **options)
        return request

    def submit_chat_choices(self, messages: Messages, n: int, **options: Unpack[ChatOptions]) -> list[Request]:
        """As `submit_chat`, for `n` replies that draw differently."""
        check_names(options, ChatOptions)
        n = integer(n, "n", 1, _MAX_SEQUENCES)
        self._check_open()
        ids, reply_format = self._text.chat.turn(messages, options, self._prompts.refuse_hopeless)
        return self._submit({"prompt": ids} if n == 1 else named([ids] * n), options, reply_format)

    def generate(
        self,
        prompts: Iterable[Prompt],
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
            seed: Makes the samples repeatable.
            stop: Ids that end a sequence and are not given. By default `stop_tokens`.
        """
        by_name = named(prompts)
        self._check_open()
        stops = self.stop_tokens if stop is None else frozenset(checked_ids(stop, "stop", self._vocab_size))
        options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        params = checked_params(options, stops, self._vocab_size, self._suppressed)
        return self._generate(self._prompts.sampling_requests(by_name, params, max_tokens))

    def score(self, pairs: Iterable[tuple[Prompt, Prompt]]) -> list[npt.NDArray[np.float32]]:
        """For each (context, continuation), the log-probability of each of the continuation's tokens.

        Two texts are encoded as one, and a token that spans both counts as the continuation's.
        """
        if isinstance(pairs, str | bytes) or not isinstance(pairs, Iterable):
            raise TypeError(f"pairs must be a list of (context, continuation), found {type(pairs).__name__}")
        self._check_open()
        call = Call()
        requests = [self._prompts.scoring_request(pair, _SCORING, index, call) for index, pair in enumerate(pairs)]
        logprobs: list[list[float | None]] = [[] for _ in requests]
        with contextlib.closing(self._outputs(requests)) as outputs:
            for output in outputs:
                logprobs[output.request.prompt_index].append(output.logprob)
        return [np.array(own, np.float32) for own in logprobs]

    def submit_score(self, context: Prompt, continuation: Prompt, *, logprobs: int = 0) -> Request:
        """As `score` for one pair, but returns at once. The reply is the continuation, with its log-probabilities."""
        self._check_open()
        params = checked_params({"logprobs": integer(logprobs, "logprobs")}, frozenset(), self._vocab_size)
        (request,) = self._start([self._prompts.scoring_request((context, continuation), params, 0, Call())])
        return request

    def logits(self, tokens: Tokens) -> Array:
        """What follows each of one fresh sequence's tokens: (len(tokens), vocab_size) in float32, on the device."""
        ids, driver = checked_ids(tokens, "tokens", self._vocab_size), self._backend.driver
        self._prompts.check_length(len(ids), "tokens", spare=0)
        self._check_open()
        with driver.scope(None, self._anchor):
            self._refuse_capture()
            logits = self._backend.memory.allocate((len(ids), self._vocab_size), FLOAT32)
            driver.synchronize()  # work on the caller's stream may still use that memory
        request = EngineRequest(token_array(ids), _SCORING, 0, len(ids), Call(), logits=logits)
        list(self._outputs([request]))
        return logits

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = True) -> list[int]:
        """A text's ids.

        Args:
            add_special: Whether to add the start and end tokens that the file asks for.
            parse_special: Whether special tokens that are written out become their ids.
        """
        add_special, parse_special = flag(add_special, "add_special"), flag(parse_special, "parse_special")
        return self._text.encode(text, add_special=add_special, parse_special=parse_special)

    def decode(self, tokens: Iterable[int]) -> str:
        return self._text.decode(tokens)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a reply's text, which may be only a part of a character."""
        return self._text.token_bytes(token)

    def chat_prompt(self, messages: Messages, **options: Unpack[ChatPromptOptions]) -> list[int]:
        """The prompt that `chat` would give the model. Special tokens in a message or a tool stay text."""
        check_names(options, ChatPromptOptions)
        return self._text.chat_prompt(messages, **options)

    def _submit(
        self, prompts: Mapping[str, Prompt], options: Options, reply_format: ReplyFormat | None = None
    ) -> list[Request]:
        stop_ids, stop_texts = checked_stops(options.get("stop"), self.stop_tokens, self._vocab_size)
        if stop_texts:
            self._text.check(chat=False)
        params = checked_params(
            with_file_defaults(options, self._metadata), stop_ids, self._vocab_size, self._suppressed
        )
        self._check_open()
        requests = self._prompts.sampling_requests(prompts, params, options.get("max_tokens"))
        rules = reply_format or ReplyFormat(), options.get("schema"), options.get("grammar")
        if grammar := reply_grammar(self._grammars, *rules):
            for request in requests:
                request.constraint = grammar.constraint(stop_ids)
        return self._start(requests, stop_texts, reply_format)

    def _start(
        self, requests: list[EngineRequest], stop_texts: Sequence[str] = (), reply_format: ReplyFormat | None = None
    ) -> list[Request]:
        has_text, listeners, started = self._text.is_readable, dict[EngineRequest, Listener](), []
        for request in requests:
            parser = ReplyParser(reply_format, _id_seed(request)) if reply_format else None
            detokenizer = self._text.detokenizer() if has_text else None
            reply = Reply(detokenizer, stop_texts, request.params.logprobs is not None, parser)
            started.append(Request(reply, functools.partial(self._cancel, request), request.num_prompt_tokens))
            if request.end > request.first_output_row:
                listeners[request] = reply
            else:
                reply(Output(request, finish_reason="length"))
        self._worker.submit(listeners)
        return started

    def _cancel(self, request: EngineRequest) -> None:
        """As a method, it also keeps the model alive for as long as a `Request` has it."""
        self._worker.cancel([request])

    def _generate(self, requests: list[EngineRequest]) -> Generator[tuple[int, int], None, None]:
        with contextlib.closing(self._outputs(requests)) as outputs:
            for request, token, *_ in outputs:
                if token is not None:
                    request.call.is_awaited = False
                    yield request.prompt_index, token
                    request.call.is_awaited = True

    def _outputs(self, requests: list[EngineRequest]) -> Generator[Output, None, None]:
        """Runs the requests that have anything to give, and cancels them if it is closed before they end."""
        requests = [request for request in requests if request.end > request.first_output_row]
        inbox, unfinished = queue.SimpleQueue[Output](), len(requests)
        try:
            self._worker.submit(dict.fromkeys(requests, inbox.put))
            while unfinished:
                if (output := inbox.get()).error:
                    raise output.error
                if output.finish_reason == "cancelled":
                    raise ValueError("the model was closed before this call had ended")
                unfinished -= output.is_last
                yield output
        finally:
            if unfinished:
                self._worker.cancel(requests)

    def _check_open(self) -> None:
        if self._worker.is_closed:
            raise ValueError("the model is closed")

    def _refuse_capture(self) -> None:
        if self._backend.driver.is_capturing():
            raise RuntimeError("a Model cannot be captured in a CUDA graph: it makes its own")


def _size(value: object, name: str, most: int) -> int | Literal["auto"]:
    return "auto" if isinstance(value, str) and value == "auto" else integer(value, name, 1, most)


def _id_seed(request: EngineRequest) -> str:
    """Under one seed the same call gets the same ids for its tool calls, and any other call gets others."""
    return f"{request.params.seed} {request.prompt_index} {zlib.crc32(request.tokens)}"
