"""The flags of the commands that put a text through a model."""

import argparse

from qdequant.cli.model_flags import add_computing_flags, integer_flag

DEFAULT_CONTEXT = 512
_SHORTEST_CONTEXT = 5
"""It leaves two tokens of a chunk to score, without which there is no standard error."""


def add_chunk_flags(command: argparse.ArgumentParser) -> None:
    """How the text is cut: the arguments of `read_chunks`."""
    add = command.add_argument
    summary = f"the tokens in a chunk; default: {DEFAULT_CONTEXT}"
    add(
        "--context",
        metavar="TOKENS",
        type=integer_flag("TOKENS", _SHORTEST_CONTEXT),
        default=DEFAULT_CONTEXT,
        help=summary,
    )
    add(
        "--chunks",
        dest="limit",
        metavar="N",
        type=integer_flag("N", 1),
        help="take only the first so many; default: all",
    )


def add_eval_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--text", metavar="TEXT", required=True, help="a text file of at least two chunks")
    add("--base", metavar="FILE", help="a model to compare with, run with a 16-bit cache, in float16 and unadapted")
    add_chunk_flags(command)
    summary = "multiply every token as a long prompt's would be: auto, int8 or float16; default: float16"
    add_computing_flags(command, 16, "float16", summary)
    add("--json", dest="as_json", action="store_true", help="print JSON")
