"""`qdequant run`."""

import contextlib
import functools
import io
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from qdequant.cli.prompts import checked, line_editor, read_prompt, stdin_is_terminal
from qdequant.cli.terminal import counted, printable, warn
from qdequant.files import GGUFFile
from qdequant.files.gguf_file import model_of
from qdequant.models.building import read_config
from qdequant.models.checkpoint.sampling_defaults import with_file_defaults
from qdequant.models.completion import Completion
from qdequant.models.engine.stats import EngineStats
from qdequant.models.layers.precision import PromptPrecision
from qdequant.models.model import Model
from qdequant.models.request import Request
from qdequant.models.speculation import Speculate
from qdequant.models.text import Text

Messages = list[dict[str, str]]

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""The control characters, but for the tab and the line feed."""


def run(
    path: str,
    *,
    prompt: str | None,
    chat: bool,
    system: str | None,
    thinking: bool | None,
    capacity: int | None,
    k_bits: int,
    v_bits: int,
    prefix_cache: bool,
    speculate: Speculate | None,
    draft: str | None,
    expert_cache: int | None,
    prompt_precision: PromptPrecision,
    adapter: tuple[str, float] | None,
    chat_template: str | None = None,
    **sampling: Any,
) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # the locale's might lack some of the reply's characters
    is_conversation = prompt is None and stdin_is_terminal()
    chat = chat or system is not None or thinking is not None
    history = [] if system is None else [{"role": "system", "content": checked(system, "the system message")}]
    with contextlib.ExitStack() as terminal:
        with GGUFFile(path) as file:
            config, stored = read_config(model_of(file))
            text = Text(stored.metadata, chat_template)
            context = min(capacity or config.default_capacity, config.context_length)
            sampling = with_file_defaults(sampling, stored.metadata)
            _check_text(text, chat or chat_template is not None, is_conversation)
            if is_conversation:
                typed = terminal.enter_context(line_editor())
            else:
                prompt = read_prompt(prompt, most_characters=context * text.longest_token)
            with ThreadPoolExecutor() as pool:
                pool.submit(text.encode, " ")  # the first use takes up to a second, which passes while the weights load
                model = Model(
                    file,
                    capacity=context,
                    max_sequences=1,
                    k_bits=k_bits,
                    v_bits=v_bits,
                    prefix_cache=prefix_cache,
                    chat_template=chat_template,
                    speculate=speculate,
                    draft=draft,
                    expert_cache=expert_cache,
                    prompt_precision=prompt_precision,
                    adapter=adapter,
                    progress=sys.stderr.isatty(),
                )
        speaker = _Speaker(functools.partial(model.submit, **sampling), lambda: model.stats, context)
        chat_prompt = functools.partial(text.chat_prompt, thinking=thinking)
        if prompt is None:
            _converse(speaker, chat_prompt, history, typed)
        else:
            ids = chat_prompt([*history, {"role": "user", "content": prompt}]) if chat else text.encode(prompt)
            speaker.check_room(ids, "the prompt")
            speaker.reply(ids, in_conversation=False)


def _check_text(text: Text, chat: bool, is_conversation: bool) -> None:
    """Tells what is wrong with the vocabulary or the template, before the weights take their time to load."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as doubts:
        text.check(chat=chat)
    for doubt in doubts:
        warn(str(doubt.message))
    if is_conversation:
        if not text.has_chat_template:
            raise ValueError("the file has no chat template, so give it a text to continue with -p")
        text.check(chat=True)


@dataclass(frozen=True)
class _Speaker:
    submit: Callable[[list[int]], Request]
    stats: Callable[[], EngineStats]
    context: int

    def check_room(self, ids: list[int], name: str) -> None:
        if len(ids) >= self.context:
            raise ValueError(f"{name} has {len(ids):,} tokens, so no reply fits in the context of {self.context:,}")

    def reply(self, ids: list[int], *, in_conversation: bool) -> str:
        """Prints the text as it comes, and then the speeds. In a conversation, Ctrl-C ends only the reply."""
        before = self.stats()
        start, arrivals, pieces = time.perf_counter(), list[float](), list[str]()
        request = self.submit(ids)
        try:
            with contextlib.suppress(KeyboardInterrupt) if in_conversation else contextlib.nullcontext():
                for delta in request:
                    arrivals += [time.perf_counter() - start] * len(delta.tokens)
                    pieces.append(delta.text or "")
                    _show(pieces[-1])
        finally:
            request.cancel()
            if in_conversation or sys.stdout.isatty():
                _show("\n")
        seconds = time.perf_counter() - start
        if len(ids) + len(arrivals) == self.context:
            _note(f"qdequant: the reply ends here, since the context of {self.context:,} tokens is full")
        _note(_speeds(request.result(), arrivals, seconds) + _hit_rate(before, self.stats()))
        return "".join(pieces)


def _converse(
    speaker: _Speaker, chat_prompt: Callable[[Messages], list[int]], history: Messages, typed: Iterator[str]
) -> None:
    _note("Ctrl-C ends a reply, and Ctrl-D the chat.")
    for line in typed:
        try:
            messages = [*history, {"role": "user", "content": checked(line, "a message")}]
            ids = chat_prompt(messages)
            speaker.check_room(ids, "with this message the chat")
        except ValueError as error:
            _note(f"qdequant: {error}. The message was not sent, and the earlier ones are kept")
            continue
        history = [*messages, {"role": "assistant", "content": speaker.reply(ids, in_conversation=True)}]


def _speeds(completion: Completion, arrivals: list[float], seconds: float) -> str:
    """The first token comes with the end of the prompt, so decoding is timed from there."""
    computed = completion.prompt_tokens - completion.cached_tokens
    line = f"prompt: {counted(computed, 'token')}"
    if completion.cached_tokens:
        line += f" after {completion.cached_tokens:,} cached"
    line += f", {computed / (arrivals[0] if arrivals else seconds):,.1f} tokens/s; "
    line += f"decoding: {counted(len(arrivals), 'token')}"
    if arrivals and arrivals[-1] > arrivals[0]:
        line += f", {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):,.1f} tokens/s"
    if completion.drafted_tokens:
        line += f"; {completion.accepted_tokens:,} of {counted(completion.drafted_tokens, 'draft')} accepted"
    return line


def _hit_rate(before: EngineStats, after: EngineStats) -> str:
    hits, misses = after.expert_hits - before.expert_hits, after.expert_misses - before.expert_misses
    return f"; {hits / (hits + misses):.1%} of the experts were in the GPU's cache" if hits + misses else ""


def _show(piece: str) -> None:
    """A terminal would obey control characters, so it gets them as escapes."""
    print(_CONTROLS.sub(lambda found: printable(found[0]), piece) if sys.stdout.isatty() else piece, end="", flush=True)


def _note(line: str) -> None:
    print(printable(line), file=sys.stderr)
