"""The flags of the commands that run a model."""

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

from qdequant.arguments import integer, real
from qdequant.byte_counts import parse_size

_CACHE_WIDTHS = (2, 3, 4, 5, 6, 7, 8, 16)


def add_run_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "-p", "--prompt", help="follows any text that is piped in; without either, a terminal gets a chat of many turns"
    )
    add("--chat", action="store_true", help="answer the prompt as a user's message, by the file's chat template")
    add("--system", metavar="TEXT", help="a system message to begin the chat with; implies --chat")
    _add_no_thinking(command, "implies --chat")
    _add_sampling_flags(command, "0, which takes the likeliest token", top_k="all", top_p="1", min_p="0")
    command.set_defaults(temperature=0.0)
    _add_model_flags(command, "the most in a prompt and its reply together; default: the model's context, up to 32,768")


def add_serve_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--host", default="127.0.0.1", help="any but a loopback address needs a key; default: 127.0.0.1")
    add("--port", type=integer_flag("PORT", 0, 65535), default=8080, help="0 takes a free one; default: 8080")
    key = command.add_mutually_exclusive_group().add_argument
    key("--api-key", metavar="KEY", help="what every request but /health must bring; default: QDEQUANT_API_KEY")
    key("--no-api-key", action="store_true", help="let everyone who can reach the address use the server")
    for flag, name, metavar, summary in (
        ("--allow-host", "allowed_hosts", "NAME", "without a key, a further name by which clients may call the server"),
        ("--allow-origin", "allowed_origins", "URL", "a web page that may use the server, as in http://localhost:3000"),
    ):
        add(flag, dest=name, metavar=metavar, action="append", default=[], help=f"{summary}; may be repeated, or '*'")
    add("--alias", metavar="NAME", help="the model's name in /v1/models; default: the file's")
    add(
        "--max-queue",
        metavar="N",
        type=integer_flag("N", 0),
        default=1024,
        help="so many sequences may wait beside those that run, and further requests get 429; default: 1,024",
    )
    add(
        "--drain-timeout",
        metavar="SECONDS",
        type=_real("SECONDS", 1e9),
        default=120,
        help="how long requests may go on after SIGTERM or Ctrl-C; default: 120",
    )
    _add_no_thinking(command, "a request may say otherwise")
    _add_sampling_flags(command, "the file's, or 0.8", top_k="40", top_p="0.95", min_p="0.05")
    _add_model_flags(command, "the cache's size, over all sequences; default: as the free memory allows")
    add(
        "--max-sequences",
        metavar="N",
        type=integer_flag("N", 1),
        help="how many run together; default: as the free memory allows, up to 128",
    )


def _add_no_thinking(command: argparse.ArgumentParser, remark: str) -> None:
    summary = f"ask the chat template for an answer without reasoning; {remark}"
    command.add_argument("--no-thinking", dest="thinking", action="store_const", const=False, help=summary)


def _add_sampling_flags(command: argparse.ArgumentParser, temperature: str, top_k: str, top_p: str, min_p: str) -> None:
    """The arguments word the defaults, for the help."""
    add = command.add_argument
    add(
        "-n",
        "--max-tokens",
        metavar="TOKENS",
        type=integer_flag("TOKENS", 1),
        help="the most in a reply; default: until the model stops or the context is full",
    )
    add(
        "--temp",
        dest="temperature",
        metavar="T",
        type=_real("T", 1e30),
        help=f"the temperature; default: {temperature}",
    )
    add(
        "--top-k",
        metavar="K",
        type=_number(lambda text: integer(int(text), "K", 0) or sys.maxsize),
        help=f"sample from so many of the likeliest tokens, or all with 0; default: the file's, or {top_k}",
    )
    share = _real("P", 1)
    add(
        "--top-p", metavar="P", type=share, help=f"of those, the fewest that make up P; default: the file's, or {top_p}"
    )
    add("--min-p", metavar="P", type=share, help=f"none under P times the likeliest; default: the file's, or {min_p}")
    add("--seed", metavar="S", type=integer_flag("S", 0, 2**64 - 1), help="makes the samples repeatable")


def _add_model_flags(command: argparse.ArgumentParser, capacity_help: str) -> None:
    """Each is stored under the name of its argument of `Model`."""
    add = command.add_argument
    add("--capacity", metavar="TOKENS", type=integer_flag("TOKENS", 1), help=capacity_help)
    add(
        "--no-prefix-cache",
        dest="prefix_cache",
        action="store_false",
        help="compute a chat's whole history again in each turn",
    )
    add("--chat-template", metavar="FILE", type=_text_of_file, help="a Jinja template, in place of the model's own")
    add(
        "--speculate",
        metavar="KIND",
        type=lambda text: None if text == "none" else text,
        choices=("auto", "draft", "mtp", "ngram", None),
        default="auto",
        help="what drafts tokens, which changes none: auto, draft, mtp, ngram or none; default: auto, while it pays",
    )
    add("--draft", metavar="FILE", help="a smaller model with the same vocabulary, or this one's MTP block")
    summary = "what multiplies long prompts: auto, int8 or float16; default: auto, which is int8 where it does no harm"
    add_computing_flags(command, 8, "auto", summary)
    add(
        "--expert-cache",
        metavar="SIZE",
        type=_number(parse_size),
        help="keep the experts on the host, and cache so much of them on the GPU, as in 4GB or 900MiB; "
        "default: only if the model would not fit, with the memory that is left",
    )


def add_computing_flags(command: argparse.ArgumentParser, bits: int, precision: str, precision_help: str) -> None:
    """Those that `eval` shares with `run` and `serve`. `bits` and `precision` are defaults."""
    add = command.add_argument
    for flag, side in ("--k-bits", "keys"), ("--v-bits", "values"):
        summary = f"the width of the cached {side}: 2 to 8, or 16; default: {bits}"
        add(flag, metavar="B", type=int, choices=_CACHE_WIDTHS, default=bits, help=summary)
    add("--prompt-precision", metavar="P", choices=("auto", "int8", "float16"), default=precision, help=precision_help)
    add(
        "--adapter",
        metavar="FILE[:SCALE]",
        type=_file_and_scale,
        action=_StoreOnce,
        help="a LoRA in llama.cpp's GGUF form, and how strongly it applies, as in tuned.gguf:0.5; default scale: 1",
    )


class _StoreOnce(argparse.Action):
    """For a flag that llama.cpp lets people repeat, where argparse would keep only the last."""

    def __call__(self, parser: object, namespace: argparse.Namespace, value: object, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "may be given once, found a second")
        setattr(namespace, self.dest, value)


def _file_and_scale(text: str) -> tuple[str, float]:
    """A colon may also be part of the name, as in one on the hub."""
    file, _, scale = text.rpartition(":")
    with contextlib.suppress(ValueError):
        if file and not Path(text).exists():
            return file, float(scale)
    return text, 1.0


def _text_of_file(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{path} must be text in UTF-8: {error}") from None


def integer_flag(name: str, low: int, high: int | None = None) -> Callable[[str], float]:
    return _number(lambda text: integer(int(text), name, low, high))


def _real(name: str, high: float) -> Callable[[str], float]:
    return _number(lambda text: real(float(text), name, 0, high))


def _number(parse: Callable[[str], float]) -> Callable[[str], float]:
    """argparse would hide the message of a ValueError."""

    def parse_for_argparse(text: str) -> float:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_for_argparse
