"""The `qdequant` command."""

import argparse
import contextlib
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from qdequant import __version__
from qdequant._interrupt import INTERRUPTED
from qdequant.cli.convert import convert
from qdequant.cli.eval_flags import add_chunk_flags, add_eval_flags
from qdequant.cli.inspect import inspect
from qdequant.cli.model_flags import add_run_flags, add_serve_flags
from qdequant.cli.terminal import printable
from qdequant.cli.verify import verify
from qdequant.dtypes import FLOAT_NAMES
from qdequant.errors import Error, UnsupportedTypeError
from qdequant.formats import Format, find_format
from qdequant.ops.dequantize.kernel import PTX

__all__ = ["main"]

_PIPE_CLOSED = 141  # what a shell reports for a process that SIGPIPE ends
_FILE_HELP = "a GGUF file, any shard of a split model, or hf.co/OWNER/REPO[:QUANT]"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, or 1 for a mismatch or a bad file. Bad usage exits with 2."""
    arguments = vars(_parser().parse_args(argv))
    command = arguments.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    with contextlib.redirect_stderr(sys.stderr or io.StringIO()):  # if it is closed, `print` would take stdout
        return _exit_status(command, arguments)


def _exit_status(command: Callable[..., None], arguments: dict[str, Any]) -> int:
    try:
        if sys.stdout is None:
            raise ValueError("stdout is closed, so the output has nowhere to go")
        command(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails again
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except (Error, OSError, MemoryError, ValueError, NotImplementedError, ImportError, FloatingPointError) as error:
        print(f"qdequant: {printable(_describe(error))}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qdequant",
        description="Run and serve GGUF models on the GPU, look into their files, quantize, score and dequantize them.",
        epilog="Exits with 0 on success, 1 on a mismatch or a bad file, and 2 on bad usage.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, function: object, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=function)
        return command

    command = add(
        "run", _late("run", "run"), "continue a prompt, or chat; streams the text to stdout and the speeds to stderr"
    )
    command.add_argument("path", metavar="FILE", help=_FILE_HELP)
    add_run_flags(command)

    command = add("serve", _late("serve", "serve"), "answer over HTTP, in OpenAI's and Anthropic's APIs")
    command.add_argument("path", metavar="FILE", help=_FILE_HELP)
    add_serve_flags(command)

    command = add("verify", verify, "compare dequantized bits with the CPU reference; uses the emulator without a GPU")
    command.add_argument("path", metavar="FILE", nargs="?", help=f"{_FILE_HELP}; default: a sample of every type")

    command = add("inspect", inspect, "show the metadata and the tensors, and whether the model runs")
    command.add_argument("path", metavar="FILE", help=_FILE_HELP)
    command.add_argument("--json", dest="as_json", action="store_true", help="print JSON, with arrays in full")

    command = add("convert", convert, "dequantize every tensor into one safetensors file")
    command.add_argument("path", metavar="FILE", help=_FILE_HELP)
    command.add_argument("target", metavar="OUT.safetensors", help="appears whole or not at all")
    command.add_argument(
        "--dtype", choices=FLOAT_NAMES, help="of all but integer tensors; default: float32, and F64 stays as it is"
    )

    command = add("quantize", _late("quantize", "quantize"), "write a model in a type, a llama.cpp mix or a size")
    _add_quantize_arguments(command)

    command = add("imatrix", _late("calibration", "imatrix"), "gather an importance matrix on a text")
    command.add_argument("path", metavar="FILE", help=_FILE_HELP)
    command.add_argument("target", metavar="OUT.gguf", help="appears whole or not at all")
    command.add_argument("--text", metavar="TEXT", required=True, help="a text file of at least two chunks")
    add_chunk_flags(command)

    command = add("eval", _late("evaluate", "evaluate"), "score a model on a text: perplexity, and KL from a base")
    command.add_argument("path", metavar="FILE", help=_FILE_HELP)
    add_eval_flags(command)

    command = add("ptx", _print_ptx, "print the PTX module that dequantizes a type")
    command.add_argument("format", metavar="TYPE", type=_parse_format, help="a ggml type's name or id, such as Q4_K")
    return parser


def _add_quantize_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("path", metavar="FILE", help=_FILE_HELP)
    add("target", metavar="OUT.gguf", help="appears whole or not at all")
    add(
        "goal",
        metavar="TYPE",
        type=_late("quantize", "parse_goal"),
        help="a mix of llama-quantize, such as Q4_K_M, IQ4_XS or Q8_0; a ggml type, such as Q4_K; "
        "or a size to fit, such as 4.2GB, 11GiB or 3.5bpw",
    )
    calibration = command.add_mutually_exclusive_group().add_argument
    calibration("--text", metavar="TEXT", help="a text file to calibrate on, which gives the best result")
    calibration("--imatrix", metavar="FILE", help="an importance matrix, from imatrix or llama-imatrix")
    add_chunk_flags(command)
    add(
        "--dry-run", dest="is_dry_run", action="store_true", help="print each tensor's type and the size; write nothing"
    )
    add(
        "--tensor-type",
        dest="overrides",
        metavar="PATTERN=TYPE",
        type=_late("quantize", "parse_override"),
        action="append",
        help="the ggml type of the tensors in whose names this regular expression is found; the first given counts",
    )


def _late(module: str, function: str) -> Callable[..., Any]:
    """Imports it when it is called: the models and the quantizer would slow the start of every other command."""

    def call(*arguments: Any, **options: Any) -> Any:
        return getattr(importlib.import_module(f"{__name__}.{module}"), function)(*arguments, **options)

    return call


def _parse_format(text: str) -> Format:
    try:
        return find_format(int(text) if text.isdecimal() else text)
    except UnsupportedTypeError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _print_ptx(format: Format) -> None:
    sys.stdout.write(PTX[format.name])


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__
