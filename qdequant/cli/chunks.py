"""A text file as the chunks of tokens that llama-perplexity and llama-imatrix cut from it."""

import array
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from qdequant.cli.prompts import checked
from qdequant.device import starting_cuda
from qdequant.files.model import StoredModel
from qdequant.models.building import read_config
from qdequant.models.layerwise.steps import Chunks
from qdequant.models.text.tokenizer import Tokenizer

_FEWEST_CHUNKS = 2
"""llama.cpp's tools refuse a text with fewer, however few they are asked for."""
_BLOCK, _MARGIN = 2**16, 2**8
"""In characters: what is encoded at a time, and how far to either side of a cut its tokens are checked."""
_CUT = re.compile(r"(?<=\w)\W|(?<=\n)\S")
"""The end of a word or a number, or the start of a line. Within a run, tokens may depend on where it began."""
_LONGEST_PIECE = 2**20


def chunks_for(models: Sequence[StoredModel], path: str, context: int, limit: int | None) -> Chunks:
    """Checks that those models can run such chunks, and reads them with the first one's vocabulary."""
    for model in models:
        if context > (longest := read_config(model)[0].context_length):
            raise ValueError(f"the context must be at most the {longest} tokens of {model.path}, found {context}")
    with starting_cuda():
        return read_chunks(path, Tokenizer(models[0].metadata), context, limit)


def read_chunks(path: str, tokenizer: Tokenizer, context: int, limit: int | None = None) -> Chunks:
    """The text's whole chunks, as (chunks, context). With a `limit`, no more of the file is read than those take.

    If the model wants a start token, that replaces each chunk's first. Control tokens that the text spells out stay
    text.
    """

    def encode(text: str) -> list[int]:
        return tokenizer.encode_bare(tokenizer.specials.split(text, finds_controls=False))

    tokens, needed = array.array("i", tokenizer.start), _FEWEST_CHUNKS * context
    for ids in _encode_in_pieces(_read_blocks(path), encode, path):
        tokens.extend(ids)
        if limit and len(tokens) >= max(limit * context, needed):
            break
    if len(tokens) < needed:
        raise ValueError(f"{path} must have at least {needed} tokens for a context of {context}, found {len(tokens)}")
    count = len(tokens) // context
    chunks = np.frombuffer(tokens, np.int32, count * context).reshape(count, context)[:limit]
    chunks[:, : len(tokenizer.start)] = tokenizer.start
    return chunks


def _read_blocks(path: str) -> Iterator[str]:
    """The text with "\\n" for every kind of line end, and like llama.cpp without the one that ends the file."""
    line, held_back = 1, ""
    with Path(path).open(encoding="utf-8-sig", errors="surrogateescape") as text:
        while block := text.read(_BLOCK):
            _check_block(block, path, line)
            yield held_back + block.removesuffix("\n")
            line, held_back = line + block.count("\n"), "\n" * block.endswith("\n")


def _check_block(block: str, path: str, line: int) -> None:
    if (at := block.find("\0")) >= 0:
        line += block.count("\n", 0, at)
        raise ValueError(
            f"{path} must be text, found a zero byte in line {line}: if it is UTF-16 or UTF-32, save it as UTF-8"
        )
    checked(block, path, line)


def _encode_in_pieces(blocks: Iterable[str], encode: Callable[[str], list[int]], path: str) -> Iterator[list[int]]:
    """The ids that the whole text would get, since encoding it at once takes hundreds of bytes for each token.

    A piece is encoded behind the end of the one before, or it would count as the start of a text.
    """
    pending, num_given = "", 0
    for block in blocks:
        searched, pending = max(len(pending) - _MARGIN, _MARGIN), pending + block
        ends = [end.start() for end in _CUT.finditer(pending, searched, len(pending) - _MARGIN)]
        for cut in reversed(ends):
            before = encode(pending[cut - _MARGIN : cut])
            if encode(pending[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before:  # no token spans the cut
                yield encode(pending[:cut])[num_given:]
                pending, num_given = pending[cut - _MARGIN :], len(before)
                break
        if len(pending) > _LONGEST_PIECE:
            raise ValueError(
                f"{path} must have a break between words, numbers or lines every {_LONGEST_PIECE:,} characters, "
                f"found none in {len(pending):,}"
            )
    yield encode(pending)[num_given:]
