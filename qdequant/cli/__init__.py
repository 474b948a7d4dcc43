"""The `qdequant` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from qdequant import __version__
from qdequant._interrupt import INTERRUPTED
from qdequant.cli.convert import convert
from qdequant.cli.inspect import inspect
from qdequant.cli.terminal import printable
from qdequant.cli.verify import verify
from qdequant.dtypes import FLOAT_NAMES
from qdequant.errors import Error, UnsupportedTypeError
from qdequant.formats import Format, find_format
from qdequant.ops.dequantize.kernel import PTX

__all__ = ["main"]

_PIPE_CLOSED = 141  # what a shell reports for a process that SIGPIPE ends
_FILE_HELP = "a GGUF file, or any shard of a split model"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, or 1 for a mismatch or a bad file. Bad usage exits with 2."""
    arguments = vars(_parser().parse_args(argv))
    command = arguments.pop("command")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model's text need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush fails again
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return INTERRUPTED
    except (Error, OSError, MemoryError, ValueError) as error:
        print(f"qdequant: {printable(_describe(error))}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="qdequant",
        description="Look into GGUF files, and dequantize them on the GPU.",
        epilog="Exits with 0 on success, 1 on a mismatch or a bad file, and 2 on bad usage.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, function: object, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(command=function)
        return command

    command = add("verify", verify, "compare dequantized bits with the CPU reference; uses the emulator without a GPU")
    command.add_argument("path", metavar="FILE", nargs="?", help=f"{_FILE_HELP}; default: a sample of every type")

    command = add("inspect", inspect, "show the metadata, the tensors and each type's share")
    command.add_argument("path", metavar="FILE", help=_FILE_HELP)
    command.add_argument("--json", dest="as_json", action="store_true", help="print JSON, with arrays in full")

    command = add("convert", convert, "dequantize every tensor into one safetensors file")
    command.add_argument("path", metavar="FILE", help=_FILE_HELP)
    command.add_argument("target", metavar="OUT.safetensors", help="appears whole or not at all")
    command.add_argument(
        "--dtype", choices=FLOAT_NAMES, help="of all but integer tensors; default: float32, and F64 stays as it is"
    )

    command = add("ptx", _print_ptx, "print the PTX module that dequantizes a type")
    command.add_argument("format", metavar="TYPE", type=_parse_format, help="a ggml type's name or id, such as Q4_K")
    return parser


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
