"""The flags of the commands that put a text through a model."""

import argparse

from qdequant.byte_counts import parse_size
from qdequant.cli.model_flags import CACHE_WIDTHS, integer_flag, number_flag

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
    add("--base", metavar="FILE", help="a model to compare with, which runs with a 16-bit cache and float16 products")
    add_chunk_flags(command)
    for flag, side in ("--k-bits", "keys"), ("--v-bits", "values"):
        summary = f"the width of the cached {side}: 2 to 8, or 16; default: 16"
        add(flag, metavar="B", type=int, choices=CACHE_WIDTHS, default=16, help=summary)
    add(
        "--prompt-precision",
        metavar="P",
        choices=("auto", "int8", "float16"),
        default="float16",
        help="multiply every token as a long prompt's would be: auto, int8 or float16; default: float16",
    )
    add(
        "--expert-cache",
        metavar="SIZE",
        type=number_flag(parse_size),
        help="keep each model's experts on the host, and cache so much of them on the GPU, as in 4GB; "
        "default: only if a model would not fit",
    )
    add("--json", dest="as_json", action="store_true", help="print JSON")
