"""`qdequant run`."""

import contextlib
import functools
import io
import re
import signal
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Event
from typing import Any

from qdequant.cli.prompts import checked, line_editor, read_prompt, stdin_is_terminal
from qdequant.cli.terminal import counted, printable, warn
from qdequant.files import GGUFFile
from qdequant.files.gguf_file import model_of
from qdequant.models.model import Model
from qdequant.models.sampling_defaults import sampling_defaults
from qdequant.models.settings import Settings
from qdequant.models.spellings import respell
from qdequant.models.text import Text

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""The control characters, but for the tab and the line feed."""


def run(
    path: str, prompt: str | None, chat: bool, capacity: int | None, k_bits: int, v_bits: int, **generation: Any
) -> None:
    if sys.stdout is None:
        raise ValueError("stdout is closed, so the reply has nowhere to go")
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # the locale's might lack some of the reply's characters
    is_conversation = prompt is None and stdin_is_terminal()
    with contextlib.redirect_stderr(sys.stderr or io.StringIO()), contextlib.ExitStack() as terminal:
        with GGUFFile(path) as file:
            metadata = model_of(file).metadata
            settings, text = Settings(respell(model_of(file))[0]), Text(metadata)
            context = min(capacity or settings.usual_capacity, settings.context)
            if generation["temperature"] > 0:
                defaults = sampling_defaults(metadata)
                generation |= {"top_k": defaults.top_k, "top_p": defaults.top_p}
            _check_text(text, chat, is_conversation)
            if is_conversation:
                typed = terminal.enter_context(line_editor())
            else:
                prompt = read_prompt(prompt, most_characters=context * text.longest_token)
            with ThreadPoolExecutor() as pool:
                pool.submit(text.encode, " ")  # the first use takes up to a second, which passes while the weights load
                model = Model(
                    file, capacity=context, max_sequences=1, k_bits=k_bits, v_bits=v_bits, progress=sys.stderr.isatty()
                )
        speaker = _Speaker(functools.partial(model.generate, **generation), text, context)
        if prompt is None:
            _converse(speaker, text, typed)
        else:
            ids = text.chat_prompt([{"role": "user", "content": prompt}]) if chat else text.encode(prompt)
            speaker.check_room(ids, "the prompt")
            speaker.reply(ids, ends_line=sys.stdout.isatty())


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
    generate: Callable[[list[list[int]]], Generator[tuple[int, int], None, None]]
    text: Text
    context: int

    def check_room(self, ids: list[int], name: str) -> None:
        if len(ids) >= self.context:
            raise ValueError(f"{name} has {len(ids):,} tokens, so no reply fits in the context of {self.context:,}")

    def reply(self, ids: list[int], *, ends_line: bool, interrupted: Event | None = None) -> str:
        """Prints the text as it comes, and then the speeds."""
        start, arrivals, pieces = time.perf_counter(), [], []

        def tokens() -> Iterator[int]:
            with contextlib.closing(self.generate([ids])) as generated:
                for _, token in generated:
                    arrivals.append(time.perf_counter() - start)
                    yield token
                    if interrupted and interrupted.is_set():
                        return

        try:
            for piece in filter(None, map(self.text.detokenizer().add, tokens())):
                pieces.append(piece)
                _show(piece)
        finally:
            if ends_line:
                _show("\n")
        if len(ids) + len(arrivals) == self.context:
            _note(f"qdequant: the reply ends here, since the context of {self.context:,} tokens is full")
        _note(_speeds(len(ids), arrivals, time.perf_counter() - start))
        return "".join(pieces)


def _converse(speaker: _Speaker, text: Text, typed: Iterator[str]) -> None:
    _note("Ctrl-C ends a reply, and Ctrl-D the chat.")
    history: list[dict[str, str]] = []
    for line in typed:
        try:
            messages = [*history, {"role": "user", "content": checked(line, "a message")}]
            ids = text.chat_prompt(messages)
            speaker.check_room(ids, "with this message the chat")
        except ValueError as error:
            _note(f"qdequant: {error}. The message was not sent, and the earlier ones are kept")
            continue
        with _noticing_ctrl_c() as interrupted:
            reply = speaker.reply(ids, ends_line=True, interrupted=interrupted)
        history = [*messages, {"role": "assistant", "content": reply}]


@contextlib.contextmanager
def _noticing_ctrl_c() -> Iterator[Event]:
    """The first Ctrl-C only sets the event, so that no step is cut short. A second one acts as usual."""
    interrupted, usual = Event(), signal.getsignal(signal.SIGINT)

    def notice(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, usual)
        interrupted.set()

    signal.signal(signal.SIGINT, notice)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, usual)


def _speeds(prompt_length: int, arrivals: list[float], seconds: float) -> str:
    """The first token comes with the end of the prompt, so decoding is timed from there."""
    prompt_speed = prompt_length / (arrivals[0] if arrivals else seconds)
    line = f"prompt: {counted(prompt_length, 'token')}, {prompt_speed:,.1f} tokens/s; "
    line += f"decoding: {counted(len(arrivals), 'token')}"
    if len(arrivals) > 1:
        line += f", {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):,.1f} tokens/s"
    return line


def _show(piece: str) -> None:
    """A terminal would obey control characters, so it gets them as escapes."""
    print(_CONTROLS.sub(lambda found: printable(found[0]), piece) if sys.stdout.isatty() else piece, end="", flush=True)


def _note(line: str) -> None:
    print(printable(line), file=sys.stderr)
