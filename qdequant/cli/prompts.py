"""Where `qdequant run` gets its text: from `-p` and a pipe, or line by line from a terminal."""

import contextlib
import errno
import io
import sys
from collections.abc import Iterator

from qdequant.cli.signals import unwinding_on_signals
from qdequant.extras import require

_BYTE_ORDER_MARK = "\ufeff"


def stdin_is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def read_prompt(given: str | None, most_characters: int) -> str:
    """What is piped in and then what `-p` gives, with a space between them as in ollama."""
    piped = "" if stdin_is_terminal() else _read_stdin(most_characters)
    if piped is None and given is None:
        raise ValueError("stdin is closed, so give a prompt with -p")
    if not (prompt := " ".join(filter(None, [checked(piped or "", "stdin"), checked(given or "", "the prompt")]))):
        raise ValueError("the prompt is empty: give one with -p or on stdin")
    return prompt


def checked(text: str, name: str, first_line: int = 1) -> str:
    """A text without its byte-order mark. Python reads each byte that is not UTF-8 as a surrogate, which raises."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        byte, line = ord(text[error.start]) & 0xFF, text.count("\n", 0, error.start) + first_line
        raise ValueError(f"{name} must be UTF-8 text, found the byte {byte:#04x} in line {line}") from None
    return text.removeprefix(_BYTE_ORDER_MARK)


def _read_stdin(most_characters: int) -> str | None:
    """All of stdin, or None if it is closed."""
    if sys.stdin is None:
        return None
    if isinstance(sys.stdin, io.TextIOWrapper):
        with contextlib.suppress(io.UnsupportedOperation):  # a caller of `main` has read from it already
            sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        text = sys.stdin.read(most_characters + 1)
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves it open for writing only
            return None
        raise
    if len(text) > most_characters:
        raise ValueError(f"stdin has more than {most_characters:,} characters, which cannot fit in the context")
    return text


@contextlib.contextmanager
def line_editor() -> Iterator[Iterator[str]]:
    """The messages that the user types, until Ctrl-D. A pasted text is one message, however many lines it has."""
    toolkit = require("prompt_toolkit")
    output = require("prompt_toolkit.output").create_output(sys.stderr)  # stdout is for the replies alone
    # Completing and validating would start two tasks for each key, which slows a long paste.
    session = toolkit.PromptSession(
        "> ", output=output, enable_suspend=True, complete_while_typing=False, validate_while_typing=False
    )

    def messages() -> Iterator[str]:
        with contextlib.suppress(EOFError):
            while True:
                print(file=sys.stderr, flush=True)
                if (message := session.prompt()).strip():
                    yield message

    with unwinding_on_signals(), _without_line_buffer():
        yield messages()


@contextlib.contextmanager
def _without_line_buffer() -> Iterator[None]:
    """Turns off the terminal's buffer, which cuts at 4,095 bytes a line pasted while the model loads or replies."""
    if sys.platform == "win32":
        yield
        return
    import termios

    usual, unbuffered = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    unbuffered[3] &= ~termios.ICANON
    termios.tcsetattr(sys.stdin, termios.TCSANOW, unbuffered)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal may have hung up
            termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)
